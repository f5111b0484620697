// The matching distance, from embeddings to distance. Rows of embeddings are whole, aligned vectors of 16 bytes.
//
// The larger graph's nodes are the columns. Matching one saves the cost of deleting it, which is its norm.
#include "launch.cuh"

namespace g2n2::cuda {
namespace {

template <class T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

template <class T, int P>
class Pair {
 public:
  static constexpr int kRows = 32 / sizeof(T);  // that share one pass over a column's embedding

  __device__ Pair(const Matching& matching, int64_t index) : vectors_(matching.width / Vector<T>::kSize) {
    const Graphs &left = matching.left, &right = matching.right;
    const int64_t a = matching.all_pairs ? index / right.count : index, b = matching.all_pairs ? index % right.count : a;
    const Span ours = span_of(left, a), theirs = span_of(right, b);
    const Vector<T>* our_nodes = static_cast<const Vector<T>*>(left.nodes) + ours.first * vectors_;
    const Vector<T>* their_nodes = static_cast<const Vector<T>*>(right.nodes) + theirs.first * vectors_;
    fits = ours.fits && theirs.fits;
    const bool left_is_larger = ours.size >= theirs.size;
    rows = min(ours.size, theirs.size), cols = max(ours.size, theirs.size);
    column_nodes_ = left_is_larger ? our_nodes : their_nodes, row_nodes_ = left_is_larger ? their_nodes : our_nodes;
    if (!left.partners || !right.partners) return;
    const Partners of_left = partners_of(matching, left, ours, right, b);
    const Partners of_right = partners_of(matching, right, theirs, left, a);
    of_column_ = left_is_larger ? of_left : of_right, of_row_ = left_is_larger ? of_right : of_left;
  }

  // Calls visit(i, the distance from column j to row i) for first ≤ i < end.
  template <int Rows = kRows, class Visit>
  __device__ void distances(int j, int first, int end, Visit visit) const {
    for (; first < end; first += Rows) {
      const Vector<T>* others[Rows];
#pragma unroll
      for (int r = 0; r < Rows; ++r) others[r] = row_nodes_ + min(first + r, end - 1) * vectors_;
      T sums[Rows] = {};
      for (int v = 0; v < int(vectors_); ++v) {
        const Vector<T> own = column_nodes_[j * vectors_ + v];
#pragma unroll
        for (int r = 0; r < Rows; ++r) sums[r] += terms(own, others[r][v]);
      }
#pragma unroll
      for (int r = 0; r < Rows; ++r)
        if (first + r < end) visit(first + r, finish(sums[r]));
    }
  }

  __device__ T deletion(int j) const {
    T sum = 0;
    if (rows < cols)
      for (int v = 0; v < int(vectors_); ++v) sum += terms(column_nodes_[j * vectors_ + v], {});
    return finish(sum);
  }

  __device__ void match(int i, int j) const {
    if (i >= 0 && of_row_.first) of_column_[j] = i, of_row_[i] = j;
  }

  __device__ static T terms(Vector<T> a, Vector<T> b) {
    T sum = 0;
#pragma unroll
    for (int d = 0; d < Vector<T>::kSize; ++d) {
      const T difference = a.values[d] - b.values[d];
      sum += P == 2 ? difference * difference : fabs(difference);
    }
    return sum;
  }
  __device__ static T finish(T sum) { return P == 2 ? sqrt(sum) : sum; }

  int rows, cols;
  bool fits;

 private:
  const int64_t vectors_;
  const Vector<T> *column_nodes_, *row_nodes_;
  Partners of_column_ = {}, of_row_ = {};
};

template <class T, int P>
__global__ void match_by_warps(const Matching matching, T* out) {
  if (warp_task() >= pair_count(matching)) return;
  const Pair<T, P> pair(matching, warp_task());
  const int lane = lane_index(), shortest = min(matching.left.max_size, matching.right.max_size);
  T* column = reinterpret_cast<T*>(shared_memory) + threadIdx.x / kWarp * shortest * kWarp + lane;
  double share = 0;
  if (pair.cols) {
    const int j = min(lane, pair.cols - 1);
    const double deletion = pair.deletion(j);
    pair.distances(j, 0, pair.rows, [&](int i, T distance) { column[i * kWarp] = distance; });
    auto entry = [&](int i) { return column[i * kWarp] - deletion; };
    int row = -1;
    double unused;
    const bool failed = pair.rows && solve_in_warp(entry, pair.rows, pair.cols, 1, row, unused);
    share = failed ? NAN : row >= 0 ? column[row * kWarp] : lane < pair.cols ? deletion : 0;
    pair.match(row, lane);
  }
  share = warp_sum(share);
  if (lane == 0) out[warp_task()] = pair.fits ? T(share) : T(NAN);
}

// Calls run(the pair). Choosing here, not at launch, keeps one copy of the block solver for each K.
template <class Run>
__device__ void with_pair(const Matching& matching, int64_t index, Run run) {
  if (matching.dtype == kFloat32)
    matching.p == 1 ? run(Pair<float, 1>(matching, index)) : run(Pair<float, 2>(matching, index));
  else
    matching.p == 1 ? run(Pair<double, 1>(matching, index)) : run(Pair<double, 2>(matching, index));
}

// Each block has room for one cost matrix, and takes pair after pair.
template <int K>
__global__ void __launch_bounds__(kMostThreads, 1)
    match_by_blocks(const Matching matching, double* workspace, void* out) {
  const BlockState state(max(matching.left.max_size, matching.right.max_size));
  double* cost = workspace + int64_t(blockIdx.x) * matching.left.max_size * matching.right.max_size;
  for (int64_t index = blockIdx.x; index < pair_count(matching); index += gridDim.x) {
    int rows, cols;
    with_pair(matching, index, [&](const auto& pair) {
      rows = pair.rows, cols = pair.cols;
      for (int j = threadIdx.x; j < cols; j += blockDim.x) {
        const double deletion = pair.deletion(j);
        pair.distances(j, 0, rows, [&](int i, double distance) { cost[i * cols + j] = distance - deletion; });
      }
    });
    __syncthreads();
    double unused, share = 0;
    const bool failed = rows && BlockSolver<double, K>(cost, cols, rows, cols, 1, state).solve(unused);
    with_pair(matching, index, [&](const auto& pair) {
      for (int j = threadIdx.x; j < cols && !failed; j += blockDim.x) {
        const int i = rows ? state.links[j].row : -1;
        if (i < 0) share += pair.deletion(j);
        else pair.template distances<1>(j, i, i + 1, [&](int, double distance) { share += distance; });
        pair.match(i, j);
      }
      if (!pair.fits) share = NAN;
    });
    share = block_sum(failed ? NAN : share);
    if (threadIdx.x) continue;
    if (matching.dtype == kFloat32) static_cast<float*>(out)[index] = float(share);
    else static_cast<double*>(out)[index] = share;
  }
}

// A warp per node, which sums over the graphs that the node's graph met, in order. A lane holds one vector of channels.
template <class T, int P>
__global__ void gather_gradient(const Matching matching, const MatchingGradient gradient) {
  const Graphs &left = matching.left, &right = matching.right;
  const int64_t node = warp_task(), meetings = matching.all_pairs ? right.count : 1;
  if (node >= left.num_nodes) return;
  const int lane = lane_index(), vectors = matching.width / Vector<T>::kSize;
  const int64_t a = graph_of(left, node);
  const Vector<T>* own = static_cast<const Vector<T>*>(left.nodes) + node * vectors;
  Vector<T>* out = static_cast<Vector<T>*>(gradient.nodes) + node * vectors;
  auto channels = [&](int64_t partner, int v) {
    return partner < 0 ? Vector<T>{} : static_cast<const Vector<T>*>(right.nodes)[partner * vectors + v];
  };
  for (int v = lane; v < vectors; v += kWarp) out[v] = {};
  for (int64_t first = 0; first < meetings && a < left.count; first += kWarp) {
    // First a lane per meeting, for its partner and distance.
    T upstream = 0, scale = 0;
    int64_t partner = -1;
    if (const int64_t meeting = first + lane; meeting < meetings) {
      const int64_t b = matching.all_pairs ? meeting : a;
      upstream = static_cast<const T*>(gradient.upstream)[a * gradient.left_stride + b * gradient.right_stride];
      partner = partner_node(right, b, left.partners[node * meetings + meeting]);
      T squares = 0;
      if (P == 2)
        for (int v = 0; v < vectors; ++v) squares += Pair<T, P>::terms(own[v], channels(partner, v));
      scale = squares == 0 ? 0 : 1 / sqrt(squares);
    }
    const unsigned counted = __ballot_sync(kAll, upstream != 0);
    for (int base = 0; base < vectors; base += kWarp) {
      const int v = min(base + lane, vectors - 1);
      const Vector<T> mine = own[v];
      Vector<T> sum = {};
      for (unsigned rest = counted; rest; rest &= rest - 1) {
        const int from = first_lane(rest);
        const Vector<T> other = channels(__shfl_sync(kAll, partner, from), v);
        const T weight = __shfl_sync(kAll, upstream, from), its_scale = __shfl_sync(kAll, scale, from);
#pragma unroll
        for (int d = 0; d < Vector<T>::kSize; ++d)
          sum.values[d] += weight * slope<P>(mine.values[d] - other.values[d], its_scale);
      }
      if (base + lane < vectors) {
#pragma unroll
        for (int d = 0; d < Vector<T>::kSize; ++d) out[v].values[d] += sum.values[d];
      }
    }
  }
}

int longest_graph(const Matching& matching) { return std::max(matching.left.max_size, matching.right.max_size); }
int64_t matrix_entries(const Matching& matching) { return int64_t(matching.left.max_size) * matching.right.max_size; }

// Enough blocks to fill a GPU, within 128 MiB of cost matrices, or a single matrix if that is larger.
int64_t block_count(const Matching& matching) {
  const int64_t within_budget = (int64_t(1) << 24) / std::max<int64_t>(1, matrix_entries(matching));
  return std::min(pair_count(matching), std::clamp<int64_t>(within_budget, 1, 4096));
}

}  // namespace

int64_t matching_workspace(const Matching& matching) {
  return longest_graph(matching) <= kWarp ? 0 : block_count(matching) * matrix_entries(matching);
}

void matching_forward(const Matching& matching, void* distances, double* workspace, uintptr_t stream) {
  const int longest = longest_graph(matching), shortest = std::min(matching.left.max_size, matching.right.max_size);
  if (longest > kWarp) {
    with_block_shape(longest, [&](auto k, int threads) {
      launch(match_by_blocks<decltype(k)::value>, block_count(matching), threads, BlockState::bytes(threads, longest),
             stream, matching, workspace, distances);
    });
    return;
  }
  with_norm(matching, [&](auto zero, auto p) {
    using T = decltype(zero);
    launch(match_by_warps<T, decltype(p)::value>, ceil_div(pair_count(matching), kWarpsPerBlock), kWarpsPerBlock * kWarp,
           kWarpsPerBlock * kWarp * shortest * sizeof(T), stream, matching, static_cast<T*>(distances));
  });
}

void matching_backward(const Matching& matching, const MatchingGradient& gradient, uintptr_t stream) {
  with_norm(matching, [&](auto zero, auto p) {
    launch(gather_gradient<decltype(zero), decltype(p)::value>, ceil_div(matching.left.num_nodes, kWarpsPerBlock),
           kWarpsPerBlock * kWarp, 0, stream, matching, gradient);
  });
}

}  // namespace g2n2::cuda
