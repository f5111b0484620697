// The matching distance, from embeddings to distance, one pair of graphs at a time.
#include <stdexcept>

#include "solver.h"
#include "threads.h"

namespace g2n2::G2N2_ISA {
namespace {

template <class T, int P>
class Distances {
 public:
  static constexpr int kNodes = sizeof(Doubles) / sizeof(T);  // to a vector
  typedef T Vector __attribute__((vector_size(sizeof(Doubles)), may_alias));

  static int vectors(int nodes) { return (nodes + kNodes - 1) / kNodes; }

  template <class V>
  G2N2_INLINE static V term(V difference) {
    return P == 2 ? difference * difference : difference < 0 ? -difference : difference;
  }
  G2N2_INLINE static T finish(T sum) { return P == 2 ? std::sqrt(sum) : sum; }

  // ‖a − b‖, or ‖a‖ without `b`.
  G2N2_INLINE static T between(const T* a, const T* b, int width) {
    Vector sums = {};
    int d = 0;
    for (; d + kNodes <= width; d += kNodes) sums += term(b ? at(a + d) - at(b + d) : at(a + d));
    T sum = add_lanes<sizeof(Vector)>(&sums);
    for (; d < width; ++d) sum += term(b ? a[d] - b[d] : a[d]);
    return finish(sum);
  }

  // [size, width] to [vectors, width, kNodes], so that a lane follows one node.
  static void spread(const T* nodes, int size, int64_t width, Vector* lanes) {
    if (size % kNodes) std::fill_n(lanes + size / kNodes * width, width, Vector{});
    for (int i = 0; i < size; ++i) {
      T* lane = reinterpret_cast<T*>(lanes + i / kNodes * width) + i % kNodes;
      for (int d = 0; d < width; ++d) lane[d * kNodes] = nodes[i * width + d];
    }
  }

  // out[j, i] is the distance from node j of `nodes` to node i of `lanes`.
  static void all(const Vector* lanes, int vectors, const T* nodes, int size, int64_t width, Vector* out) {
    constexpr int kRows = 4, kRun = 64;  // sums run over 64 channels at most, which keeps wide embeddings accurate
    for (int k = 0; k < vectors; ++k)
      for (int j = 0; j < size; j += kRows) {
        const T* rows[kRows];
        for (int r = 0; r < kRows; ++r) rows[r] = nodes + std::min(j + r, size - 1) * width;
        Vector sums[kRows] = {};
        for (int64_t first = 0; first < width; first += kRun) {
          Vector run[kRows] = {};
          for (int64_t d = first; d < std::min(first + kRun, width); ++d)
            for (int r = 0; r < kRows; ++r) run[r] += term(lanes[k * width + d] - rows[r][d]);
          for (int r = 0; r < kRows; ++r) sums[r] += run[r];
        }
        for (int r = 0; r < kRows; ++r) out[std::min(j + r, size - 1) * vectors + k] = sums[r];
      }
    T* values = reinterpret_cast<T*>(out);
    for (int64_t k = 0; k < int64_t(size) * vectors * kNodes; ++k) values[k] = finish(values[k]);
  }

 private:
  G2N2_INLINE static Vector at(const T* from) {
    Vector values;
    std::memcpy(&values, from, sizeof values);
    return values;
  }

  template <size_t Bytes>
  G2N2_INLINE static T add_lanes(const void* lanes) {
    typedef T Half __attribute__((vector_size(Bytes / 2)));
    Half low, high;
    std::memcpy(&low, lanes, Bytes / 2), std::memcpy(&high, static_cast<const char*>(lanes) + Bytes / 2, Bytes / 2);
    low += high;
    if constexpr (Bytes == 2 * sizeof(T)) return low[0];
    else return add_lanes<Bytes / 2>(&low);
  }
};

template <class T, int P>
void forward(const Matching& matching, T* out, int threads, Watch& watch) {
  using D = Distances<T, P>;
  using Vector = typename D::Vector;
  const Graphs &left = matching.left, &right = matching.right;
  const int64_t width = matching.width;
  const int longest = std::max(left.max_size, right.max_size), shortest = std::min(left.max_size, right.max_size);
  const size_t lane_vectors = D::vectors(left.max_size) * width;
  const size_t distance_vectors = size_t(D::vectors(left.max_size)) * right.max_size;
  const size_t vectors = lane_vectors + distance_vectors + size_t(shortest + 1) * vectors_for(longest);
  // An item is one left graph against a run of right ones, which share its spread copy.
  const int64_t run = matching.all_pairs && longest <= 64 ? 16 : 1;
  const int64_t runs = matching.all_pairs ? (right.count + run - 1) / run : 1;
  const int64_t effort = run * left.max_size * right.max_size * (1 + width / 32);

  auto work = [&](int64_t item, char* memory, Lookout& lookout) {
    const State state(memory, longest, lookout);
    Vector *lanes = reinterpret_cast<Vector*>(memory + State::bytes(longest)), *distances = lanes + lane_vectors;
    double* norms = reinterpret_cast<double*>(distances + distance_vectors);
    double* cost = norms + vectors_for(longest) * kLanes;
    const int64_t a = item / runs, first = matching.all_pairs ? item % runs * run : a;
    const Span ours = span_of(left, a);
    const T* our_nodes = static_cast<const T*>(left.nodes) + ours.first * width;
    D::spread(our_nodes, ours.size, width, lanes);
    for (int64_t b = first; b < std::min(first + run, right.count); ++b) {
      const Span theirs = span_of(right, b);
      const T* their_nodes = static_cast<const T*>(right.nodes) + theirs.first * width;
      D::all(lanes, D::vectors(ours.size), their_nodes, theirs.size, width, distances);

      // The larger graph's nodes are the columns. Matching one saves the cost of deleting it.
      const bool left_is_larger = ours.size >= theirs.size;
      const int rows = std::min(ours.size, theirs.size), cols = std::max(ours.size, theirs.size);
      const int64_t line = D::vectors(ours.size) * D::kNodes, stride = vectors_for(cols) * kLanes;
      auto distance = [&](int i, int j) -> const T& {
        return reinterpret_cast<const T*>(distances)[left_is_larger ? i * line + j : j * line + i];
      };
      const T* larger = left_is_larger ? our_nodes : their_nodes;
      for (int j = 0; j < cols; ++j) norms[j] = rows < cols ? D::between(larger + j * width, nullptr, width) : 0;
      if (left_is_larger) {  // whole vectors, as rows of distances are padded to them
        for (int i = 0; i < rows; ++i)
          for (int j = 0; j < cols; j += kLanes)
            *reinterpret_cast<Doubles*>(cost + i * stride + j) = load(&distance(i, j)) - load(norms + j);
      } else {
        for (int j = 0; j < cols; ++j)
          for (int i = 0; i < rows; ++i) cost[i * stride + j] = distance(i, j) - norms[j];
      }
      double unused;
      const bool failed = rows && solve(cost, stride, rows, cols, 1, state, unused);
      if (failed || !rows) std::fill_n(state.row_of, cols, -1);

      double sum = failed ? NAN : 0;
      for (int j = 0; j < cols; ++j) sum += state.row_of[j] < 0 ? norms[j] : distance(state.row_of[j], j);
      out[matching.all_pairs ? a * right.count + b : a] = T(sum);
      if (!left.partners || !right.partners) continue;
      const Partners of_left = partners_of(matching, left, ours, right, b);
      const Partners of_right = partners_of(matching, right, theirs, left, a);
      const Partners &of_col = left_is_larger ? of_left : of_right, &of_row = left_is_larger ? of_right : of_left;
      for (int j = 0; j < cols; ++j)
        if (const int i = state.row_of[j]; i >= 0) of_col[j] = i, of_row[i] = j;
    }
  };
  for_each_item(left.count * runs, effort, State::bytes(longest) + vectors * sizeof(Vector), threads, watch, work);
}

template <class T, int P>
void backward(const Matching& matching, const MatchingGradient& gradient, int threads, Watch& watch) {
  const Graphs &left = matching.left, &right = matching.right;
  const int64_t width = matching.width, meetings = matching.all_pairs ? right.count : 1;
  auto gather = [&](int64_t node, int64_t a) {
    T* __restrict out = static_cast<T*>(gradient.nodes) + node * width;
    std::fill_n(out, width, T(0));
    if (a == left.count) return;
    const T* own = static_cast<const T*>(left.nodes) + node * width;
    for (int64_t meeting = 0; meeting < meetings; ++meeting) {
      const int64_t b = matching.all_pairs ? meeting : a;
      const T upstream = static_cast<const T*>(gradient.upstream)[a * gradient.left_stride + b * gradient.right_stride];
      if (upstream == 0) continue;
      const int64_t partner = partner_node(right, b, left.partners[node * meetings + meeting]);
      const T* other = partner < 0 ? nullptr : static_cast<const T*>(right.nodes) + partner * width;
      const T length = P == 2 ? Distances<T, P>::between(own, other, width) : 1;
      const T scale = length == 0 ? 0 : 1 / length;
      if (other)
        for (int d = 0; d < width; ++d) out[d] += upstream * slope<P>(own[d] - other[d], scale);
      else
        for (int d = 0; d < width; ++d) out[d] += upstream * slope<P>(own[d], scale);
    }
  };
  constexpr int64_t kRun = 32;  // nodes that share one search for their graph
  auto work = [&](int64_t item, char*, Lookout&) {
    int64_t a = graph_of(left, item * kRun);
    for (int64_t node = item * kRun; node < std::min((item + 1) * kRun, left.num_nodes); ++node) {
      while (a < left.count && left.ptr[a + 1] <= node) ++a;
      gather(node, a);
    }
  };
  for_each_item((left.num_nodes + kRun - 1) / kRun, kRun * meetings * (1 + width / 8), 0, threads, watch, work);
}

void check_offsets(const Matching& matching) {
  for (const Graphs* side : {&matching.left, &matching.right})
    for (int64_t graph = 0; graph < side->count; ++graph)
      if (!span_of(*side, graph).fits)
        throw std::invalid_argument("ptr decreases, leads outside the embeddings, or exceeds the largest size");
}

}  // namespace

void matching_forward(const Matching& matching, void* distances, int threads, Watch& watch) {
  check_offsets(matching);
  with_norm(matching, [&](auto zero, auto p) {
    using T = decltype(zero);
    forward<T, p>(matching, static_cast<T*>(distances), threads, watch);
  });
}

void matching_backward(const Matching& matching, const MatchingGradient& gradient, int threads, Watch& watch) {
  check_offsets(matching);
  with_norm(matching, [&](auto zero, auto p) { backward<decltype(zero), p>(matching, gradient, threads, watch); });
}

}  // namespace g2n2::G2N2_ISA
