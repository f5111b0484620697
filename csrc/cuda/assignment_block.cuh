// Shortest augmenting paths for any size: a block per problem, K columns to a thread.
//
// Dijkstra's search would wait for memory once per row. Here every warp nominates its nearest column, and all their
// rows are read at once. A column whose distance falls afterwards is nominated again. The nearest nominee is final, so
// there are never more steps than Dijkstra's search takes.
#pragma once

#include "assignment_warp.cuh"

namespace g2n2::cuda {

constexpr int kMostThreads = 1024;

struct alignas(16) Nominee {
  double offset;  // distance less what the column's row pays
  int row_start;  // where that row is in the matrix, or negative for a free column
  int column;
  double distance;
};

struct alignas(4) Link {
  int16_t previous;  // the column before this one on its shortest path, or -1
  int16_t row;       // or -1. The high half, so that an atomic minimum on both picks the first row
};

// A block's shared memory.
struct BlockState {
  static size_t bytes(int threads, int longest) { return 2 * threads / kWarp * sizeof(Nominee) + 6 * size_t(longest); }

  __device__ explicit BlockState(int longest)
      : nominees(reinterpret_cast<Nominee*>(shared_memory)),
        links(reinterpret_cast<Link*>(nominees + 2 * blockDim.x / kWarp)),
        choices(reinterpret_cast<int16_t*>(links + longest)) {}

  Nominee* nominees;  // two sets that take turns, so that a step needs one barrier
  Link* links;        // per column
  int16_t* choices;   // per row
};

// Combines in a fixed order. `neutral` changes no value.
template <class T, class Combine>
__device__ T block_reduce(T value, T neutral, Combine combine) {
  T* partial = reinterpret_cast<T*>(shared_memory);
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane_index() == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warp_reduce(lane_index() < int(blockDim.x / kWarp) ? partial[lane_index()] : neutral, combine);
  __syncthreads();
  return value;
}

__device__ inline double block_sum(double value) {
  return block_reduce(value, 0.0, [](double a, double b) { return a + b; });
}

// Minimises sign · cost over 1 ≤ rows ≤ cols ≤ K · blockDim.x, and leaves each column's row in state.links.
template <class T, int K>
class BlockSolver {
 public:
  __device__ BlockSolver(const T* cost, int stride, int rows, int cols, float sign, BlockState state)
      : cost_(cost), stride_(stride), rows_(rows), cols_(cols), sign_(sign), factor_(sign), s_(state) {}

  // Gives up once the rows so far put it on course for more than `patience` steps, unless that is 0.
  __device__ __forceinline__ Status solve(double& total, int patience = 0) {
    if (!start()) return kInvalid;
    for (int first = 0; first < rows_; first += kWarp) {
      const int i = first + lane_index();
      for (unsigned waiting = __ballot_sync(kAll, i < rows_ && s_.choices[i] < 0); waiting; waiting &= waiting - 1) {
        const int root = first + first_lane(waiting);
        if (patience && steps_ > rows_ / 2 && float(steps_) * rows_ > float(patience) * root) return kGaveUp;
        if (!search(root)) return kInfeasible;
      }
    }
    double sum = 0;
    for (int j = threadIdx.x; j < cols_; j += blockDim.x)
      if (const int i = s_.links[j].row; i >= 0) sum += cost_[i * stride_ + j] * fabs(factor_);
    total = block_sum(sum) / fabs(factor_);
    return kSolved;
  }

 private:
  // Within 16 registers. Small blocks have few nominees: on an H100, 4 rows took 0.63 of the time of 16 at 64×64.
  static constexpr int kRowsAtOnce = K == 1 ? 4 : K * sizeof(T) >= 64 ? 1 : 64 / (K * sizeof(T));

  __device__ int column(int k) const { return k * blockDim.x + threadIdx.x; }
  // Columns past the last one repeat it, at an infinite price.
  __device__ T entry(int row_start, int k) const { return cost_[row_start + min(column(k), cols_ - 1)]; }

  // Columns that stay free must be the cheapest, so only a square problem may start from its column minima.
  // Any prices are right for one, which is why rounding them to float32 is.
  __device__ __forceinline__ void find_minima(float* minima) const {
    for (int j = threadIdx.x; j < cols_; j += blockDim.x) {
      float lowest = kInf;
      if (rows_ == cols_) {
#pragma unroll 16
        for (int i = 0; i < rows_; ++i) lowest = fminf(lowest, float(cost_[i * stride_ + j]) * sign_);
      }
      minima[j] = fabsf(lowest) < float(kInf) ? lowest : 0;
    }
  }

  // Each row's cheapest column, a warp per row. Among equals, row i takes the first from column i on, to spread out.
  __device__ __forceinline__ Findings choose_cheapest(const float* minima) const {
    constexpr int kLoads = 8;
    Findings findings;
    for (int i = threadIdx.x / kWarp; i < rows_; i += blockDim.x / kWarp) {
      double cheapest = kInf;
      int turn = 0;
      for (int first = lane_index(); first < cols_; first += kLoads * kWarp) {
        auto column_at = [&](int load) {
          const int j = first + load * kWarp + i;
          return j < cols_ ? j : j - cols_;
        };
        T entries[kLoads];
#pragma unroll
        for (int load = 0; load < kLoads; ++load)
          if (first + load * kWarp < cols_) entries[load] = cost_[i * stride_ + column_at(load)] * sign_;
#pragma unroll
        for (int load = 0; load < kLoads; ++load)
          if (first + load * kWarp < cols_) {
            findings.see(entries[load]);
            double offer = entries[load];
            if (rows_ == cols_) offer -= minima[column_at(load)];  // too small to make a finite entry overflow
            if (offer < cheapest) cheapest = offer, turn = first + load * kWarp;
          }
      }
      const double least = warp_min(cheapest);
      turn = __reduce_min_sync(kAll, cheapest == least ? turn : cols_) + i;
      if (lane_index() == 0) s_.choices[i] = least < kInf ? (turn < cols_ ? turn : turn - cols_) : -1;
    }
    return findings;
  }

  // Sets the prices, and gives each column to the first row that finds it cheapest. Other rows' choices become -1.
  __device__ __forceinline__ bool start() {
    float* minima = reinterpret_cast<float*>(s_.links);
    find_minima(minima);
    __syncthreads();
    const Findings findings = choose_cheapest(minima);
    if (__syncthreads_or(findings.invalid)) return false;
    if (sizeof(T) == 8 && __syncthreads_or(findings.huge)) factor_ *= kShrink;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      price_[k] = column(k) < cols_ ? -minima[column(k)] * fabs(factor_) : kInf;
      paid_[k] = 0, row_[k] = -1;
    }
    __syncthreads();
    for (int j = threadIdx.x; j < cols_; j += blockDim.x) s_.links[j] = {-1, -1};
    __syncthreads();
    for (int i = threadIdx.x; i < rows_; i += blockDim.x)
      if (s_.choices[i] >= 0) atomicMin(reinterpret_cast<unsigned*>(s_.links + s_.choices[i]), unsigned(i) << 16);
    __syncthreads();
    for (int i = threadIdx.x; i < rows_; i += blockDim.x)
      if (s_.choices[i] >= 0 && s_.links[s_.choices[i]].row != i) s_.choices[i] = -1;
    __syncthreads();
    return true;
  }

  // Offers the warp's nearest column that is free or `unread`, a free one if there is a tie.
  __device__ __forceinline__ void nominate(const double (&distance)[K], unsigned& unread, Nominee* nominees) const {
    double nearest = kInf, paid = 0;
    int best = 0, row = 0;
#pragma unroll
    for (int k = 0; k < K; ++k)
      if (unread >> k & 1 && (distance[k] < nearest || (distance[k] == nearest && row_[k] < 0)))
        nearest = distance[k], best = k, row = row_[k], paid = paid_[k];
    const bool is_least = nearest == warp_min(nearest);
    const unsigned ties = __ballot_sync(kAll, is_least), open = __ballot_sync(kAll, is_least && row < 0);
    if (lane_index() != first_lane(open ? open : ties)) return;
    nominees[threadIdx.x / kWarp] = {nearest - paid, row * stride_, column(best), nearest};
    if (row >= 0) unread &= ~(1u << best);
  }

  // Shortens paths through the rows of the `chosen` nominees.
  __device__ __forceinline__ void relax(const Nominee* nominees, unsigned chosen, double (&distance)[K],
                                        unsigned& unread) const {
    double shortest[K];
    int through[K];
#pragma unroll
    for (int k = 0; k < K; ++k) shortest[k] = distance[k], through[k] = -1;
    for (int first = 0; chosen; first += kRowsAtOnce, chosen >>= kRowsAtOnce) {
      T entries[kRowsAtOnce][K];
#pragma unroll
      for (int n = 0; n < kRowsAtOnce; ++n)
        if (chosen >> n & 1) {
#pragma unroll
          for (int k = 0; k < K; ++k) entries[n][k] = entry(nominees[first + n].row_start, k);
        }
#pragma unroll
      for (int n = 0; n < kRowsAtOnce; ++n)
        if (chosen >> n & 1) {
#pragma unroll
          for (int k = 0; k < K; ++k) {
            const double length = fma(double(entries[n][k]), factor_, price_[k]) + nominees[first + n].offset;
            if (length < shortest[k]) shortest[k] = length, through[k] = first + n;
          }
        }
    }
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (through[k] < 0) continue;
      const Nominee& nominee = nominees[through[k]];
      // Rounding must not make a path shorter than its beginning, or paths could form a loop.
      const double length = shortest[k] < nominee.distance ? nominee.distance : shortest[k];
      if (length < distance[k]) {
        distance[k] = length, unread |= 1u << k;
        s_.links[column(k)].previous = nominee.column;
      }
    }
  }

  __device__ __forceinline__ bool search(int root) {
    double distance[K];
    unsigned unread = kAll;  // a bit per column whose row has not been read at its present distance
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const T from_root = entry(root * stride_, k);
      if (column(k) < cols_) {
        Link& link = s_.links[column(k)];
        link.previous = -1;
        if (link.row != row_[k]) {  // it was on the last path
          row_[k] = link.row;
          paid_[k] = fma(double(entry(row_[k] * stride_, k)), factor_, price_[k]);
        }
      }
      distance[k] = fma(double(from_root), factor_, price_[k]);
    }

    const int warps = blockDim.x / kWarp, lane = lane_index();
    double bound;  // the distance of the nearest free column
    int sink;
    for (int turn = 0;; turn = warps - turn, ++steps_) {
      Nominee* nominees = s_.nominees + turn;
      nominate(distance, unread, nominees);
      __syncthreads();
      const double nominated = lane < warps ? nominees[lane].distance : kInf;
      const bool is_free = lane < warps && nominees[lane].row_start < 0;
      bound = warp_min(is_free ? nominated : kInf);
      const unsigned chosen = __ballot_sync(kAll, nominated < bound);
      if (!chosen) {
        if (bound == kInf) return false;
        sink = nominees[first_lane(__ballot_sync(kAll, is_free && nominated == bound))].column;
        break;
      }
      relax(nominees, chosen, distance, unread);
    }

    if (threadIdx.x == 0) {
      for (int before; (before = s_.links[sink].previous) >= 0; sink = before) s_.links[sink].row = s_.links[before].row;
      s_.links[sink].row = root;
    }
#pragma unroll
    for (int k = 0; k < K; ++k)
      if (distance[k] < bound) price_[k] += bound - distance[k], paid_[k] += bound - distance[k];
    __syncthreads();
    return true;
  }

  const T* cost_;
  int stride_, rows_, cols_, steps_ = 0;
  float sign_;
  double factor_;
  BlockState s_;
  double price_[K], paid_[K];  // `paid` by the column's row
  int row_[K];
};

}  // namespace g2n2::cuda
