// Each kernel of pairs.h as a Python function of the instruction set and then the kernel's own arguments.
// A pointer is passed as a contiguous CPU tensor of the right dtype, or None, and a struct as a flat tuple.
#include <pthread.h>
#include <pybind11/pybind11.h>

#include <tuple>
#include <type_traits>

#include "pairs.h"

namespace py = pybind11;
using namespace g2n2;

namespace {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;

Index call_method(py::handle tensor, PyObject* name) {
  const auto result = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), name));
  if (!result) throw py::error_already_set();
  return result.cast<Index>();
}

void* address_of(py::handle tensor) {
  static PyObject *data_ptr = PyUnicode_InternFromString("data_ptr"), *numel = PyUnicode_InternFromString("numel");
  if (tensor.is_none()) return nullptr;
  const Index address = call_method(tensor, data_ptr);
  if (!address && call_method(tensor, numel)) throw py::value_error("a tensor's storage has been freed");
  return reinterpret_cast<void*>(address);
}

template <class T>
void read(py::handle value, T*& out) {
  out = static_cast<T*>(address_of(value));
}
template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
void read(py::handle value, T& out) {
  out = value.cast<T>();
}
void read(py::handle value, Reduce& out) { out = Reduce(value.cast<int>()); }

template <class... Fields>
void read_tuple(py::handle tuple, Fields&... fields) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != sizeof...(fields))
    throw py::type_error("a kernel's argument is not a tuple of the right length");
  Py_ssize_t place = 0;
  (read(PyTuple_GET_ITEM(tuple.ptr(), place++), fields), ...);
}

void read(py::handle tuple, Batch& b) {
  read_tuple(tuple, b.ptr, b.pair_ptr, b.diagonal, b.graphs, b.nodes, b.pairs, b.threads);
}
void read(py::handle tuple, UpdateShape& s) {
  read_tuple(tuple, s.channels, s.hidden, s.output, s.lifted, s.node_channels, s.of_pairs, s.has_hadamard,
             s.has_product, s.has_lift);
}
void read(py::handle tuple, G2N2Shape& s) {
  read_tuple(tuple, s.channels, s.hidden, s.output, s.lifted, s.node_channels, s.node_hidden, s.node_output);
}
template <class T, class... Others>
void read(py::handle tuple, UpdateWeightsOf<T>& w, Others&... others) {
  read_tuple(tuple, w.hidden, w.norm_scale, w.norm_shift, w.output, w.hadamard_left, w.hadamard_right, w.product_left,
             w.product_right, w.lift, others...);
}
template <class T>
void read(py::handle tuple, G2N2WeightsOf<T>& w) {
  read(tuple, w.on_pairs, w.mixing, w.node_hidden, w.node_norm_scale, w.node_norm_shift, w.node_output);
}
template <class T>
void read(py::handle tuple, PPGNWeightsOf<T>& w) {
  read_tuple(tuple, w.left.inner_weight, w.left.inner_bias, w.left.outer_weight, w.left.outer_bias,
             w.right.inner_weight, w.right.inner_bias, w.right.outer_weight, w.right.outer_bias, w.skip_weight,
             w.skip_bias);
}
template <class T>
void read(py::handle tuple, TriangleWeightsOf<T>& w) {
  read_tuple(tuple, w.in_scale, w.in_shift, w.in_values, w.in_gates, w.out_scale, w.out_shift, w.out_values,
             w.out_gates);
}
template <class T>
void read(py::handle tuple, AttentionInputsOf<T>& inputs) {
  read_tuple(tuple, inputs.query, inputs.key, inputs.left, inputs.right);
}
void read(py::handle tuple, AttentionShape& s) { read_tuple(tuple, s.channels, s.heads, s.threshold, s.gain); }

template <class T>
T value_of(py::handle given) {
  T value{};
  read(given, value);
  return value;
}

// Whether the offsets describe graphs that lie within the rows. A registered op can be handed any tensors.
bool is_valid(const Batch& batch) {
  if (batch.graphs < 0 || batch.ptr[0] != 0 || batch.pair_ptr[0] != 0) return false;
  for (Index graph = 0; graph < batch.graphs; ++graph) {
    const Index first = batch.ptr[graph], row = batch.pair_ptr[graph];
    if (batch.ptr[graph + 1] < first || batch.ptr[graph + 1] > batch.nodes) return false;
    const Index n = batch.size(graph);
    if (n && n > (batch.pairs - row) / n) return false;
    if (batch.pair_ptr[graph + 1] != row + n * n) return false;
    for (Index i = 0; i < n; ++i)
      if (batch.diagonal[first + i] != row + i * (n + 1)) return false;
  }
  return true;
}

template <class... Arguments>
using Kernel = void (*)(Batch, Arguments...);

template <class>
using Object = py::handle;

template <class... Arguments>
void bind(py::module_& module, const char* name, Kernel<Arguments...> (*kernel_for)(Isa)) {
  module.def(name, [kernel_for](int isa, py::handle layout, Object<Arguments>... given) {
    Batch batch = value_of<Batch>(layout);
    if (!is_valid(batch)) throw py::value_error("the layout's offsets do not describe a batch of graphs");
    if (forked) batch.threads = 1;
    const std::tuple arguments{batch, value_of<Arguments>(given)...};
    py::gil_scoped_release unlocked;
    std::apply(kernel_for(Isa(isa)), arguments);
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
  BIND(g2n2_layer);
  BIND(g2n2_layer_backward);
  BIND(ppgn_layer);
  BIND(ppgn_layer_backward);
  BIND(attention);
  BIND(attention_backward);
  BIND(triangle);
  BIND(triangle_backward);
}
