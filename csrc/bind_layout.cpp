// A layout's indices on the CPU. Every batch needs them, and they would take a dozen torch calls.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <tuple>

#include "pairs.h"

namespace py = pybind11;
using g2n2::Index;

namespace {

using Address = std::uintptr_t;

template <class T = Index>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// The smallest and largest size, the nodes and the pairs. The last two mean something only if the sizes are in range.
auto size_totals(Address sizes, Index graphs) {
  Index smallest = 0, largest = 0;
  std::uint64_t nodes = 0, pairs = 0;
  for (const Index* size = at(sizes); size < at(sizes) + graphs; ++size) {
    smallest = std::min(smallest, *size), largest = std::max(largest, *size);
    nodes += *size, pairs += std::uint64_t(*size) * *size;
  }
  return std::tuple(smallest, largest, nodes, pairs);
}

void fill_layout(Address sizes, Index graphs, Address ptr, Address pair_ptr, Address batch, Address diagonal,
                 Address source) {
  py::gil_scoped_release unlocked;
  Index node = 0, row = 0;
  at(ptr)[0] = at(pair_ptr)[0] = 0;
  for (Index graph = 0; graph < graphs; ++graph) {
    for (Index i = 0, n = at(sizes)[graph]; i < n; ++i, ++node, row += n) {
      at(batch)[node] = graph, at(diagonal)[node] = row + i;
      std::fill_n(at<std::int32_t>(source) + row, n, node);
    }
    at(ptr)[graph + 1] = node, at(pair_ptr)[graph + 1] = row;
  }
}

// Fills `rows`, and returns true, unless an edge lies outside the `nodes` or joins two graphs.
bool edge_rows(Address edge_index, Index edges, Address batch, Address diagonal, Index nodes, Address rows) {
  for (Index edge = 0; edge < edges; ++edge) {
    const Index u = at(edge_index)[edge], v = at(edge_index)[edges + edge];
    if (std::min(u, v) < 0 || std::max(u, v) >= nodes || at(batch)[u] != at(batch)[v]) return false;
    at(rows)[edge] = at(diagonal)[u] + v - u;
  }
  return true;
}

}  // namespace

void bind_layout(py::module_& module) {
  module.def("size_totals", size_totals);
  module.def("fill_layout", fill_layout);
  module.def("edge_rows", edge_rows);
}
