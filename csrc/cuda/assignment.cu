// A batch of assignment problems: each is turned so that it is wide, made float64 if it holds integers, and solved.
#include <memory>

#include "launch.cuh"

namespace g2n2::cuda {
namespace {

// The threads that share a problem.
struct Warp {
  __device__ static int warp() { return 0; }
  __device__ static int warps() { return 1; }
  __device__ static void sync() { __syncwarp(); }
  template <class T, class Combine>
  __device__ static T reduce(T value, T, Combine combine) { return warp_reduce(value, combine); }
};

struct Block {
  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int warps() { return blockDim.x / kWarp; }
  __device__ static void sync() { __syncthreads(); }
  template <class T, class Combine>
  __device__ static T reduce(T value, T neutral, Combine combine) { return block_reduce(value, neutral, combine); }
};

// Brings one problem in and its answer out. The solver reads entries of type T.
template <class T, class Team>
class Problem {
 public:
  __device__ Problem(const AssignmentBatch& batch, int64_t index)
      : shape(shape_of(batch, index)), status(shape.fits ? kSolved : kBadSize), batch_(batch), index_(index) {
    for (int i = Team::warp() * kWarp + lane_index(); i < batch.rows; i += Team::warps() * kWarp) columns()[i] = -1;
    Team::sync();
  }

  __device__ bool is_open() const { return shape.rows && !status; }
  __device__ bool has_integers() const { return sizeof(T) == 8 && batch_.dtype != kFloat64; }
  __device__ float sign() const { return batch_.maximize ? -1 : 1; }

  template <class Entry>
  __device__ const Entry* source() const {
    return static_cast<const Entry*>(batch_.cost) + index_ * batch_.rows * batch_.cols;
  }

  // Writes the wide matrix to `copy`.
  __device__ void load(T* copy, int stride) {
    if (has_integers()) {
      if (!find_smallest()) status = kIntegerRange;
      each_entry<uint64_t>([&](int i, int j, uint64_t entry) { copy[i * stride + j] = T(entry - smallest_); });
    } else {
      each_entry<T>([&](int i, int j, T entry) { copy[i * stride + j] = entry; });
    }
    Team::sync();
  }

  // Writes the status and the total. An integer total may still fail here.
  __device__ void report(double total, int* failed) {
    int64_t whole = 0;
    if (is_open() && has_integers()) {
      const bool fits = batch_.dtype == kInt64 ? integer_total(int64_t(smallest_), shape.rows, total, &whole)
                                               : integer_total(smallest_, shape.rows, total, &whole);
      if (!fits) status = kIntegerRange;
    }
    if (Team::warp() || lane_index()) return;
    batch_.status[index_] = status;
    if (has_integers()) static_cast<int64_t*>(batch_.total)[index_] = whole;
    else static_cast<double*>(batch_.total)[index_] = status ? NAN : total;
    if (status && failed) *failed = 1;
  }

  // Records that the solver's row i has column j.
  __device__ void match(int i, int j) const {
    if (i >= 0) columns()[shape.transposed ? j : i] = shape.transposed ? i : j;
  }

  const Shape shape;
  Status status;

 private:
  __device__ int64_t* columns() const { return batch_.columns + index_ * batch_.rows; }

  // Calls visit(solver's row, solver's column, entry). Lanes run along the solver's rows.
  template <class Entry, class Visit>
  __device__ void each_entry(Visit visit) const {
    constexpr int kLoads = 8;  // in flight at once, and from one sector of a tall matrix
    const int row_step = shape.transposed ? 1 : batch_.cols, column_step = shape.transposed ? batch_.cols : 1;
    for (int j = Team::warp() * kWarp + lane_index(); j < shape.cols; j += Team::warps() * kWarp)
      for (int first = 0; first < shape.rows; first += kLoads) {
        Entry entries[kLoads];
#pragma unroll
        for (int n = 0; n < kLoads; ++n)
          entries[n] = source<Entry>()[min(first + n, shape.rows - 1) * row_step + j * column_step];
#pragma unroll
        for (int n = 0; n < kLoads; ++n)
          if (first + n < shape.rows) visit(first + n, j, entries[n]);
      }
  }

  // Returns whether the offsets from the smallest integer can be solved exactly.
  __device__ bool find_smallest() {
    const uint64_t flip = batch_.dtype == kInt64 ? uint64_t(1) << 63 : 0;  // which orders signed values as unsigned
    auto lesser = [](uint64_t a, uint64_t b) { return a < b ? a : b; };
    uint64_t low = UINT64_MAX, not_high = UINT64_MAX;
    each_entry<uint64_t>([&](int, int, uint64_t entry) {
      low = lesser(low, entry ^ flip), not_high = lesser(not_high, ~(entry ^ flip));
    });
    low = Team::reduce(low, uint64_t(UINT64_MAX), lesser);
    smallest_ = low ^ flip;
    return span_is_exact(~Team::reduce(not_high, uint64_t(UINT64_MAX), lesser) - low, shape.rows);
  }

  const AssignmentBatch& batch_;
  const int64_t index_;
  uint64_t smallest_ = 0;
};

template <class T>
__global__ void solve_by_warps(const AssignmentBatch batch, int* failed) {
  if (warp_task() >= batch.count) return;
  Problem<T, Warp> problem(batch, warp_task());
  const int rows = problem.shape.rows, cols = problem.shape.cols;
  T* tile = reinterpret_cast<T*>(shared_memory) + threadIdx.x / kWarp * batch.rows * batch.cols;
  if (problem.is_open()) problem.load(tile, cols);
  int row = -1;
  double total = 0;
  if (problem.is_open()) {
    const T* column = tile + min(lane_index(), cols - 1);
    problem.status = solve_in_warp([&](int i) { return column[i * cols]; }, rows, cols, problem.sign(), row, total);
  }
  problem.report(total, failed);
  if (problem.is_open()) problem.match(row, lane_index());
}

template <class T, int K>
__global__ void __launch_bounds__(kMostThreads, 1)
    solve_by_blocks(const AssignmentBatch batch, T* workspace, int* failed, int patience) {
  Problem<T, Block> problem(batch, blockIdx.x);
  const int rows = problem.shape.rows, cols = problem.shape.cols;
  const BlockState state(max(batch.rows, batch.cols));
  const T* cost = problem.template source<T>();
  int stride = batch.cols;
  if (problem.is_open() && (problem.shape.transposed || problem.has_integers())) {
    T* copy = workspace + int64_t(blockIdx.x) * batch.rows * batch.cols;
    problem.load(copy, cols);
    cost = copy, stride = cols;
  }
  double total = 0;
  if (problem.is_open())
    problem.status = BlockSolver<T, K>(cost, stride, rows, cols, problem.sign(), state).solve(total, patience);
  problem.report(total, failed);
  if (problem.is_open())
    for (int j = threadIdx.x; j < cols; j += blockDim.x) problem.match(state.links[j].row, j);
}

template <class T>
void enqueue(const AssignmentBatch& batch, void* workspace, int* failed, int patience, uintptr_t stream) {
  const int longest = std::max(batch.rows, batch.cols);
  if (longest <= kWarp) {
    const size_t tiles = kWarpsPerBlock * sizeof(T) * batch.rows * batch.cols;
    launch(solve_by_warps<T>, ceil_div(batch.count, kWarpsPerBlock), kWarpsPerBlock * kWarp, tiles, stream, batch,
           failed);
    return;
  }
  with_block_shape(longest, [&](auto k, int threads) {
    launch(solve_by_blocks<T, decltype(k)::value>, batch.count, threads, BlockState::bytes(threads, longest), stream,
           batch, static_cast<T*>(workspace), failed, patience);
  });
}

// A word of host memory that kernels can set, which spares a checked call a second kernel and a copy.
int* cleared_flag() {
  thread_local std::unique_ptr<int, cudaError_t (*)(void*)> flag(nullptr, cudaFreeHost);
  if (!flag) {
    void* memory;
    check(cudaHostAlloc(&memory, sizeof(int), cudaHostAllocPortable | cudaHostAllocMapped));
    flag.reset(static_cast<int*>(memory));
  }
  *flag = 0;
  return flag.get();
}

}  // namespace

const char* obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, solve_by_warps<float>);
  cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

bool needs_workspace(const AssignmentBatch& batch) {
  const bool may_be_tall = batch.rows > batch.cols || batch.num_cols;
  return std::max(batch.rows, batch.cols) > kWarp && (may_be_tall || batch.dtype == kInt64 || batch.dtype == kUInt64);
}

bool solve_assignments(const AssignmentBatch& batch, void* workspace, bool wait, int patience, uintptr_t stream) {
  int* failed = wait ? cleared_flag() : nullptr;
  if (batch.dtype == kFloat32) enqueue<float>(batch, workspace, failed, patience, stream);
  else enqueue<double>(batch, workspace, failed, patience, stream);
  if (wait) check(cudaStreamSynchronize(reinterpret_cast<cudaStream_t>(stream)));
  return wait && *failed;
}

}  // namespace g2n2::cuda
