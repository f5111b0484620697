// Bindings of the assignment solver and the matching distance. Tuples mirror the structs of assignment.h.
#include <pybind11/pybind11.h>

#include <tuple>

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

// One contiguous NumPy matrix, with no tensor in between. Fills `columns` (int64, one per row) and returns the status.
int solve_array(int isa, const py::buffer& cost, int dtype, bool maximize, const py::buffer& columns) {
  const py::buffer_info matrix = cost.request(), out = columns.request(true);
  int64_t total;
  int32_t status;
  const AssignmentBatch batch{matrix.ptr, Dtype(dtype), 1,        int(matrix.shape[0]), int(matrix.shape[1]),
                              nullptr,    nullptr,      maximize, (int64_t*)out.ptr,    &total,
                              &status};
  const py::gil_scoped_release unlocked;
  G2N2_FOR_ISA(Isa(isa), solve_assignments)(batch, 1);
  return status;
}

}  // namespace

void bind_assignment(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("solve_array", solve_array);
  module.def(
      "solve_assignments",
      [](const BatchFields& batch, int isa, int threads) {
        return G2N2_FOR_ISA(Isa(isa), solve_assignments)(unpack(batch), threads);
      },
      unlocked);
  module.def(
      "matching_forward",
      [](const MatchingFields& matching, Address distances, int isa, int threads) {
        G2N2_FOR_ISA(Isa(isa), matching_forward)(unpack(matching), (void*)distances, threads);
      },
      unlocked);
  module.def(
      "matching_backward",
      [](const MatchingFields& matching, const GradientFields& gradient, int isa, int threads) {
        G2N2_FOR_ISA(Isa(isa), matching_backward)(unpack(matching), unpack(gradient), threads);
      },
      unlocked);

#ifdef G2N2_CUDA
  module.def("cuda_obstacle", cuda::obstacle);
  module.def("cuda_needs_workspace", [](const BatchFields& batch) { return cuda::needs_workspace(unpack(batch)); });
  module.def(
      "cuda_solve_assignments",
      [](const BatchFields& batch, Address workspace, bool wait, Address stream) {
        return cuda::solve_assignments(unpack(batch), (void*)workspace, wait, stream);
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
