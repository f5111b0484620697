// Bindings of the assignment solver and the matching distance. Tuples mirror the structs of assignment.h.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <memory>
#include <thread>
#include <tuple>
#include <vector>

#include "assignment.h"

namespace py = pybind11;
using namespace g2n2;

namespace {

using Address = uintptr_t;
using BatchFields = std::tuple<Address, int, int64_t, int, int, Address, Address, bool, Address, Address, Address>;
using GraphsFields = std::tuple<Address, Address, int64_t, int64_t, int, Address>;
using MatchingFields = std::tuple<GraphsFields, GraphsFields, int, int, int, bool>;
using GradientFields = std::tuple<Address, int64_t, int64_t, Address>;

AssignmentBatch unpack(const BatchFields& fields) {
  const auto [cost, dtype, count, rows, cols, num_rows, num_cols, maximize, columns, total, status] = fields;
  return {(void*)cost,        Dtype(dtype), count,             rows,         cols,           (int64_t*)num_rows,
          (int64_t*)num_cols, maximize,     (int64_t*)columns, (void*)total, (int32_t*)status};
}

Graphs unpack(const GraphsFields& fields) {
  const auto [nodes, ptr, count, num_nodes, max_size, partners] = fields;
  return {(void*)nodes, (int64_t*)ptr, count, num_nodes, max_size, (int16_t*)partners};
}

Matching unpack(const MatchingFields& fields) {
  const auto [left, right, dtype, width, p, all_pairs] = fields;
  return {unpack(left), unpack(right), Dtype(dtype), width, p, all_pairs};
}

MatchingGradient unpack(const GradientFields& fields) {
  const auto [upstream, left_stride, right_stride, nodes] = fields;
  return {(void*)upstream, left_stride, right_stride, (void*)nodes};
}

// Runs Python's signal handlers now and then during a call, on the thread that made it.
class Signals : public Watch {
 public:
  bool is_interrupted() override {
    using namespace std::chrono;
    if (raised_ || std::this_thread::get_id() != caller_) return raised_;
    const auto now = steady_clock::now();
    if (last_ == steady_clock::time_point()) last_ = now;  // so that a short call never waits for the GIL
    if (now - last_ < milliseconds(100)) return false;
    last_ = now;
    const py::gil_scoped_acquire locked;
    return raised_ = PyErr_CheckSignals() != 0;
  }

  // Calls run(watch) without the GIL, and then raises what a handler raised.
  template <class Run>
  static void watch(Run run) {
    Signals signals;
    {
      const py::gil_scoped_release unlocked;
      run(signals);
    }
    if (signals.raised_) throw py::error_already_set();
  }

 private:
  const std::thread::id caller_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point last_;
  std::atomic<bool> raised_ = false;
};

template <class T>
bool holds(py::handle object) {
  return py::isinstance<py::array_t<T, py::array::c_style>>(object);
}

// The entries, with the limit in place of any that is worse. NaN stays, for the solver to refuse.
template <class T>
void copy_limited(const T* from, int64_t count, double limit, bool maximize, double* to) {
  if (maximize) std::transform(from, from + count, to, [=](double entry) { return entry < limit ? limit : entry; });
  else std::transform(from, from + count, to, [=](double entry) { return entry > limit ? limit : entry; });
}

// SciPy's result for one NumPy matrix, or the status if it fails. None unless the solver can read it as it is.
// A small problem takes less time than a few lines of Python, which is why the checks are here.
// `limit` is a cost limit, which needs floats, or NaN for none.
py::object solve_array(py::handle object, bool maximize, int isa, double limit) {
  const bool is_limited = !std::isnan(limit);
  Dtype dtype;
  if (holds<double>(object)) dtype = kFloat64;
  else if (holds<float>(object)) dtype = kFloat32;
  else if (is_limited) return py::none();
  else if (holds<int64_t>(object)) dtype = kInt64;
  else if (holds<uint64_t>(object)) dtype = kUInt64;
  else return py::none();
  const auto cost = py::reinterpret_borrow<py::array>(object);
  const bool aligned = Address(cost.data()) % (dtype == kFloat32 ? 4 : 8) == 0;
  if (!aligned || cost.ndim() != 2) return py::none();
  if (std::max(cost.shape(0), cost.shape(1)) > kLongestCpuSide || cost.size() > kMostCpuEntries) return py::none();

  const int rows = cost.shape(0), cols = cost.shape(1);
  std::vector<int64_t> columns(rows);
  int64_t total;
  int32_t status;
  const int64_t entries = cost.size();
  const void* data = cost.data();
  const std::unique_ptr<double[]> limited(is_limited ? new double[entries] : nullptr);
  Signals::watch([&](Watch& watch) {
    if (is_limited) {
      if (dtype == kFloat32) copy_limited(static_cast<const float*>(data), entries, limit, maximize, limited.get());
      else copy_limited(static_cast<const double*>(data), entries, limit, maximize, limited.get());
      data = limited.get(), dtype = kFloat64;
    }
    G2N2_FOR_ISA(Isa(isa), solve_assignments)(
        {data, dtype, 1, rows, cols, nullptr, nullptr, maximize, columns.data(), &total, &status}, 1, watch);
  });
  if (status) return py::int_(status);
  int matches = std::min(rows, cols);
  for (int64_t i = 0; is_limited && i < rows; ++i)  // a match at the limit stands for none
    if (columns[i] >= 0 && limited[i * cols + columns[i]] == limit) columns[i] = -1, --matches;
  py::array_t<int64_t> matched_rows(matches), matched_cols(matches);
  int64_t *row = matched_rows.mutable_data(), *column = matched_cols.mutable_data();
  for (int i = 0; i < rows; ++i)
    if (columns[i] >= 0) *row++ = i, *column++ = columns[i];
  return py::make_tuple(matched_rows, matched_cols);
}

}  // namespace

void bind_assignment(py::module_& module) {
  module.attr("longest_assignment_side") = kLongestSide;
  module.attr("cpu_assignment_limits") = py::make_tuple(kLongestCpuSide, kMostCpuEntries);
  module.def("solve_array",
             [](py::handle cost, bool maximize, int isa) { return solve_array(cost, maximize, isa, NAN); });
  module.def("solve_limited_array", solve_array);
  module.def("solve_assignments", [](const BatchFields& batch, int isa, int threads) {
    bool failed = false;
    Signals::watch([&](Watch& watch) {
      failed = G2N2_FOR_ISA(Isa(isa), solve_assignments)(unpack(batch), threads, watch);
    });
    return failed;
  });
  module.def("matching_forward", [](const MatchingFields& matching, Address distances, int isa, int threads) {
    Signals::watch([&](Watch& watch) {
      G2N2_FOR_ISA(Isa(isa), matching_forward)(unpack(matching), (void*)distances, threads, watch);
    });
  });
  module.def("matching_backward", [](const MatchingFields& matching, const GradientFields& grad, int isa, int threads) {
    Signals::watch([&](Watch& watch) {
      G2N2_FOR_ISA(Isa(isa), matching_backward)(unpack(matching), unpack(grad), threads, watch);
    });
  });

#ifdef G2N2_CUDA
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("cuda_obstacle", cuda::obstacle);
  module.def("cuda_needs_workspace", [](const BatchFields& batch) { return cuda::needs_workspace(unpack(batch)); });
  module.def(
      "cuda_solve_assignments",
      [](const BatchFields& batch, Address workspace, bool wait, int patience, Address stream) {
        return cuda::solve_assignments(unpack(batch), (void*)workspace, wait, patience, stream);
      },
      unlocked);
  module.def("cuda_matching_workspace",
             [](const MatchingFields& matching) { return cuda::matching_workspace(unpack(matching)); });
  module.def(
      "cuda_matching_forward",
      [](const MatchingFields& matching, Address distances, Address workspace, Address stream) {
        cuda::matching_forward(unpack(matching), (void*)distances, (double*)workspace, stream);
      },
      unlocked);
  module.def(
      "cuda_matching_backward",
      [](const MatchingFields& matching, const GradientFields& gradient, Address stream) {
        cuda::matching_backward(unpack(matching), unpack(gradient), stream);
      },
      unlocked);
#endif
}
