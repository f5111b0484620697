// A batch of assignment problems: each is turned so that it is wide, made float64 if it holds integers, and solved.
#include <type_traits>

#include "solver.h"
#include "threads.h"

namespace g2n2::G2N2_ISA {
namespace {

// `to` gets `shape.rows` rows of whole vectors from the columns of `from`.
template <class T>
void copy_transposed(const T* from, int64_t stride, Shape shape, Doubles* to, Lookout& lookout) {
  const int vectors = vectors_for(shape.cols);
  for (int k = 0; k < vectors; ++k) {
    if (k % 64 == 63) lookout.spend(64 * kLanes * shape.rows);
    const T* sources[kLanes];
    for (int r = 0; r < kLanes; ++r) sources[r] = from + std::min(k * kLanes + r, shape.cols - 1) * stride;
    for (int i = 0; i < shape.rows; i += kLanes) {
      const int count = std::min(kLanes, shape.rows - i);
      Doubles tile[kLanes];
#pragma GCC unroll 8
      for (int r = 0; r < kLanes; ++r) tile[r] = load_first(sources[r] + i, count);
      transpose(tile, kEachLane);
#pragma GCC unroll 8
      for (int r = 0; r < kLanes; ++r)
        if (r < count) to[(i + r) * vectors + k] = tile[r];
    }
  }
}

template <class T>
Status solve_floats(const T* cost, int64_t stride, Shape shape, double sign, const State& state, double* copy,
                    double* total) {
  if (!shape.transposed) return solve(cost, stride, shape.rows, shape.cols, sign, state, *total);
  copy_transposed(cost, stride, shape, reinterpret_cast<Doubles*>(copy), state.lookout);
  return solve(copy, vectors_for(shape.cols) * kLanes, shape.rows, shape.cols, sign, state, *total);
}

template <class T>
Status solve_integers(const T* cost, int64_t stride, Shape shape, double sign, const State& state, double* copy,
                      int64_t* total) {
  const int lines = shape.transposed ? shape.cols : shape.rows, length = shape.transposed ? shape.rows : shape.cols;
  T smallest = cost[0], largest = cost[0];
  for (int a = 0; a < lines; ++a)
    for (int b = 0; b < length; ++b) {
      const T entry = cost[a * stride + b];
      smallest = entry < smallest ? entry : smallest, largest = entry > largest ? entry : largest;
    }
  if (!span_is_exact(uint64_t(largest) - uint64_t(smallest), shape.rows)) return kIntegerRange;
  const int64_t width = vectors_for(shape.cols) * kLanes;
  for (int i = 0; i < shape.rows; ++i, state.lookout.spend(shape.cols))
    for (int j = 0; j < shape.cols; ++j)
      copy[i * width + j] = double(int64_t(cost[shape.transposed ? j * stride + i : i * stride + j] - smallest));
  double offsets;
  if (const Status status = solve(copy, width, shape.rows, shape.cols, sign, state, offsets)) return status;
  return integer_total(smallest, shape.rows, offsets, total) ? kSolved : kIntegerRange;
}

template <class T>
bool solve_all(const AssignmentBatch& batch, int threads, Watch& watch) {
  constexpr bool integers = std::is_integral_v<T>;
  const int shorter = std::min(batch.rows, batch.cols), longer = std::max(batch.rows, batch.cols);
  const int64_t entries = int64_t(batch.rows) * batch.cols;
  const bool copies = integers || batch.rows > batch.cols || batch.num_cols;
  const size_t bytes = State::bytes(longer) + (copies ? sizeof(Doubles) * shorter * vectors_for(longer) : 0);
  const double sign = batch.maximize ? -1 : 1;
  bool failed = false;
  for_each_item(batch.count, entries, bytes, threads, watch, [&](int64_t problem, char* memory, Lookout& lookout) {
    const State state(memory, longer, lookout);
    double* copy = reinterpret_cast<double*>(memory + State::bytes(longer));
    const T* cost = static_cast<const T*>(batch.cost) + problem * entries;
    auto* total = static_cast<std::conditional_t<integers, int64_t, double>*>(batch.total) + problem;
    const Shape shape = shape_of(batch, problem);
    Status status = shape.fits ? kSolved : kBadSize;
    *total = 0;
    if (shape.rows) {
      if constexpr (integers) status = solve_integers(cost, batch.cols, shape, sign, state, copy, total);
      else status = solve_floats(cost, batch.cols, shape, sign, state, copy, total);
    }
    batch.status[problem] = status;
    int64_t* columns = batch.columns + problem * batch.rows;
    if (status || shape.rows < batch.rows) std::fill_n(columns, batch.rows, -1);
    if (status) {
      if constexpr (!integers) *total = NAN;
      __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
    } else if (shape.transposed && shape.rows) {
      std::copy_n(state.row_of, shape.cols, columns);
    } else if (shape.rows) {
      for (int j = 0; j < shape.cols; ++j)
        if (state.row_of[j] >= 0) columns[state.row_of[j]] = j;
    }
  });
  return failed;
}

}  // namespace

bool solve_with_prices(const double* cost, int size, int* row_of, double* prices) {
  const Arena arena(State::bytes(size), 1);
  Lookout lookout(nullptr);
  const State state(arena.of_thread(0), size, lookout);
  double total;
  if (solve(cost, size, size, size, 1, state, total)) return false;
  std::copy_n(state.row_of, size, row_of);
  std::copy_n(state.price, size, prices);
  return true;
}

bool solve_assignments(const AssignmentBatch& batch, int threads, Watch& watch) {
  switch (batch.dtype) {
    case kFloat32: return solve_all<float>(batch, threads, watch);
    case kFloat64: return solve_all<double>(batch, threads, watch);
    case kInt64: return solve_all<int64_t>(batch, threads, watch);
    default: return solve_all<uint64_t>(batch, threads, watch);
  }
}

}  // namespace g2n2::G2N2_ISA
