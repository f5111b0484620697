// Each kernel of pairs.h as a Python function: the instruction set, then its arguments as integers and tuples.
#include <pthread.h>
#include <pybind11/pybind11.h>

#include <tuple>

#include "pairs.h"

namespace py = pybind11;
using namespace g2n2;

namespace {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;

// How Python passes a T.
template <class T>
struct Passed {
  using Type = T;
  static T read(T value) { return value; }
};

template <class T>
struct Passed<T*> {
  using Type = std::uintptr_t;
  static T* read(Type address) { return reinterpret_cast<T*>(address); }
};

template <class Struct, class... Fields>
struct PassedAsTuple {
  using Type = std::tuple<typename Passed<Fields>::Type...>;
  static Struct read(const Type& tuple) {
    return std::apply([](auto... fields) { return Struct{Passed<Fields>::read(fields)...}; }, tuple);
  }
};

template <>
struct Passed<Reduce> {
  using Type = int;
  static Reduce read(int value) { return Reduce(value); }
};
template <>
struct Passed<Batch> : PassedAsTuple<Batch, Index*, Index*, Index*, Index, Index, Index, Index> {};
template <>
struct Passed<UpdateShape> : PassedAsTuple<UpdateShape, Index, Index, Index, Index, Index, bool, bool, bool, bool> {};
template <class T>
struct Passed<SavedOf<T>> : PassedAsTuple<SavedOf<T>, T*, T*, T*, bool> {};
template <class T>
struct Passed<UpdateWeightsOf<T>> : PassedAsTuple<UpdateWeightsOf<T>, T*, T*, T*, T*, T*, T*, T*, T*, T*> {};

template <class... Arguments>
using Kernel = void (*)(Batch, Arguments...);

template <class... Arguments>
void bind(py::module_& module, const char* name, Kernel<Arguments...> (*kernel_for)(Isa)) {
  module.def(name, [kernel_for](int isa, Passed<Batch>::Type fields, typename Passed<Arguments>::Type... arguments) {
    Batch batch = Passed<Batch>::read(fields);
    if (forked) batch.threads = 1;
    py::gil_scoped_release unlocked;
    kernel_for(Isa(isa))(batch, Passed<Arguments>::read(arguments)...);
  });
}

}  // namespace

#define BIND(name)                                                          \
  bind(float32, #name, +[](Isa isa) { return &G2N2_FOR_ISA(isa, f32::name); }); \
  bind(float64, #name, +[](Isa isa) { return &G2N2_FOR_ISA(isa, f64::name); })

void bind_pairs(py::module_& module) {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  py::module_ float32 = module.def_submodule("float32"), float64 = module.def_submodule("float64");
  BIND(matmul);
  BIND(matvec);
  BIND(matvec_grad_pairs);
  BIND(matvec_grad_x);
  BIND(swap_axes);
  BIND(transpose_pairs);
  BIND(distances);
  BIND(distances_backward);
  BIND(activate);
  BIND(pool);
  BIND(pool_backward);
  BIND(update);
  BIND(update_backward);
  BIND(aggregate);
  BIND(aggregate_backward);
  BIND(linear);
  BIND(linear_backward);
}
