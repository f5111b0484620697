// What the CPU and CUDA assignment kernels share: their arguments, and the rules that keep float64 arithmetic exact.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "isa.h"

#ifdef __CUDACC__
#define G2N2_ANYWHERE __host__ __device__ inline
#else
#define G2N2_ANYWHERE inline __attribute__((always_inline))  // so that no copy crosses instruction sets
#endif

namespace g2n2 {

// Only the CUDA solver gives up, and only for a caller that then hands the problem to the CPU.
enum Status { kSolved, kInvalid, kInfeasible, kIntegerRange, kBadSize, kGaveUp };
enum Dtype { kFloat32, kFloat64, kInt64, kUInt64 };

constexpr int kLongestSide = 16384;  // of a matching or a problem on a GPU, so that int16 holds an index
constexpr int64_t kLongestCpuSide = 1 << 24, kMostCpuEntries = int64_t(1) << 31;
constexpr double kInf = std::numeric_limits<double>::infinity();
// Path sums and prices outgrow the entries, so a matrix with a finite entry past kHuge is scaled, which is exact.
constexpr double kHuge = 0x1p960, kShrink = 0x1p-64;

struct AssignmentBatch {
  const void* cost;  // [count, rows, cols]
  Dtype dtype;
  int64_t count;
  int rows, cols;
  const int64_t *num_rows, *num_cols;  // [count] or null
  bool maximize;
  int64_t* columns;  // [count, rows]
  void* total;       // [count], float64 for floats and int64 for integers
  int32_t* status;   // [count]
};

// One problem of a batch, turned so that the solver's rows are its shorter side.
struct Shape {
  int rows, cols;
  bool transposed, fits;
};

G2N2_ANYWHERE Shape shape_of(const AssignmentBatch& batch, int64_t problem) {
  const int64_t rows = batch.num_rows ? batch.num_rows[problem] : batch.rows;
  const int64_t cols = batch.num_cols ? batch.num_cols[problem] : batch.cols;
  if (rows < 0 || rows > batch.rows || cols < 0 || cols > batch.cols) return {0, 0, false, false};
  return rows > cols ? Shape{int(cols), int(rows), true, true} : Shape{int(rows), int(cols), false, true};
}

// Integers are solved as offsets from the smallest entry. This is whether float64 holds every path sum of those.
G2N2_ANYWHERE bool span_is_exact(uint64_t span, int rows) { return span <= (uint64_t(1) << 51) / rows; }

// Turns the sum of the chosen offsets into the total. False if that does not fit int64.
template <class T>
G2N2_ANYWHERE bool integer_total(T smallest, int rows, double offsets, int64_t* total) {
  const __int128 sum = __int128(smallest) * rows + int64_t(offsets);
  if (sum != int64_t(sum)) return false;
  *total = int64_t(sum);
  return true;
}

// One side of a matching distance: node embeddings, graph after graph.
struct Graphs {
  const void* nodes;   // [num_nodes, width]
  const int64_t* ptr;  // [count + 1]
  int64_t count, num_nodes;
  int max_size;
  // [num_nodes, graphs that each graph meets] or null: the node's match, counted within the other graph.
  // It starts as -1, which stands for a deleted node.
  int16_t* partners;
};

// A graph's nodes. A range that does not fit is empty, so that no `ptr` leads out of bounds. The CPU kernels then
// throw, and the CUDA kernels give the graph's distances as NaN.
struct Span {
  int64_t first;
  int size;
  bool fits;
};

G2N2_ANYWHERE Span span_of(const Graphs& graphs, int64_t graph) {
  const int64_t first = graphs.ptr[graph], end = graphs.ptr[graph + 1];
  const bool fits = 0 <= first && first <= end && end <= graphs.num_nodes && end - first <= graphs.max_size;
  return fits ? Span{first, int(end - first), true} : Span{0, 0, false};
}

struct Matching {
  Graphs left, right;
  Dtype dtype;  // kFloat32 or kFloat64
  int width, p;
  bool all_pairs;  // else graph b meets graph b alone
};

G2N2_ANYWHERE int64_t pair_count(const Matching& matching) {
  return matching.left.count * (matching.all_pairs ? matching.right.count : 1);
}

// The graph that holds a node, or `count` for a spare node.
G2N2_ANYWHERE int64_t graph_of(const Graphs& graphs, int64_t node) {
  int64_t low = 0, high = graphs.count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (graphs.ptr[middle + 1] <= node) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The entries of `partners` for one graph's nodes in one pair.
struct Partners {
  int16_t* first;
  int64_t stride;
  G2N2_ANYWHERE int16_t& operator[](int node) const { return first[node * stride]; }
};

G2N2_ANYWHERE Partners partners_of(const Matching& matching, const Graphs& side, Span span, const Graphs& others,
                                   int64_t other) {
  if (!matching.all_pairs) return {side.partners + span.first, 1};
  return {side.partners + span.first * others.count + other, others.count};
}

// The row of `graphs.nodes` that an entry of `partners` names, or -1.
G2N2_ANYWHERE int64_t partner_node(const Graphs& graphs, int64_t graph, int partner) {
  const Span span = span_of(graphs, graph);
  return 0 <= partner && partner < span.size ? span.first + partner : -1;
}

// The derivative of a distance by one channel's difference. `scale` is 1 / distance, or 0 where that is 0.
template <int P, class T>
G2N2_ANYWHERE T slope(T difference, T scale) {
  return P == 2 ? difference * scale : difference > 0 ? T(1) : difference < 0 ? T(-1) : difference;
}

// Calls run(a zero of the matching's dtype, its p as a constant).
template <class Run>
void with_norm(const Matching& matching, Run run) {
  constexpr std::integral_constant<int, 1> one;
  constexpr std::integral_constant<int, 2> two;
  if (matching.dtype == kFloat32) matching.p == 1 ? run(0.0f, one) : run(0.0f, two);
  else matching.p == 1 ? run(0.0, one) : run(0.0, two);
}

// The gradient with respect to the left side's nodes. Swapping the sides and the strides gives the right side's.
struct MatchingGradient {
  const void* upstream;  // one value per pair of graphs
  int64_t left_stride, right_stride;
  void* nodes;  // [left.num_nodes, width]
};

// Tells any thread of a CPU call whether the call should end. Its results are then left unfinished.
struct Watch {
  virtual bool is_interrupted() = 0;
};

G2N2_DECLARE_PER_ISA(
    // Returns whether any problem failed.
    bool solve_assignments(const AssignmentBatch& batch, int threads, Watch& watch);
    // One square problem: each column's row, and prices at which that row finds it cheapest. False if infeasible.
    bool solve_with_prices(const double* cost, int size, int* row_of, double* prices);
    void matching_forward(const Matching& matching, void* distances, int threads, Watch& watch);
    void matching_backward(const Matching& matching, const MatchingGradient& gradient, int threads, Watch& watch);)

namespace cuda {

// Why the current device cannot run this build's kernels, or null.
const char* obstacle();
bool needs_workspace(const AssignmentBatch& batch);
// `workspace` is as large as the costs, where it is needed. With `wait`, returns whether any problem failed.
// A problem of over 32 columns gives up if it is on course to take more than `patience` steps, unless that is 0.
bool solve_assignments(const AssignmentBatch& batch, void* workspace, bool wait, int patience, uintptr_t stream);
// `workspace` holds `matching_workspace` float64 values.
int64_t matching_workspace(const Matching& matching);
void matching_forward(const Matching& matching, void* distances, double* workspace, uintptr_t stream);
void matching_backward(const Matching& matching, const MatchingGradient& gradient, uintptr_t stream);

}  // namespace cuda
}  // namespace g2n2
