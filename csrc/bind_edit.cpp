// The binding of the exact edit-distance search. Tuples mirror the structs of edit.h.
#include <pybind11/pybind11.h>

#include <tuple>

#include "edit.h"

namespace py = pybind11;
using namespace g2n2;

namespace {

using Address = uintptr_t;
using ProblemFields = std::tuple<int, int, Address, Address, Address, Address, double, double, bool>;
using LimitsFields = std::tuple<double, double, double, double, double, Address>;

double search(const ProblemFields& problem, const LimitsFields& limits, int isa, Address permutation) {
  const auto [size, labels, node, g_edges, h_edges, relabel, insert, remove, directed] = problem;
  const auto [enough, ceiling, seconds, work, memory, stop] = limits;
  return search_edits(
      {size, labels, (double*)node, (int64_t*)g_edges, (int64_t*)h_edges, (double*)relabel, insert, remove, directed},
      {enough, ceiling, seconds, work, memory, (uint8_t*)stop}, Isa(isa), (int64_t*)permutation);
}

}  // namespace

void bind_edit(py::module_& module) { module.def("search_edits", search, py::call_guard<py::gil_scoped_release>()); }
