// Shortest augmenting paths for up to 32 columns: a warp per problem, a lane per column, all state in registers.
//
// A column has a price, and a row pays cost + price for it. A matched row pays the least it can, so its edge is tight.
#pragma once

#include <cuda_runtime.h>

#include "assignment.h"

extern __shared__ __align__(16) double shared_memory[];

namespace g2n2::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAll = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline int first_lane(unsigned lanes) { return __ffs(lanes) - 1; }

// The hardware reduces 32-bit integers only, so this orders the two halves of each value as integers.
__device__ inline double warp_min(double value) {
  const int sign = __double2hiint(value) >> 31;
  const int high = __double2hiint(value) ^ (sign & 0x7fffffff), least_high = __reduce_min_sync(kAll, high);
  const unsigned least_low = __reduce_min_sync(kAll, high == least_high ? unsigned(__double2loint(value) ^ sign) : kAll);
  const int least_sign = least_high >> 31;
  return __hiloint2double(least_high ^ (least_sign & 0x7fffffff), int(least_low) ^ least_sign);
}

template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int step = kWarp / 2; step; step /= 2) value = combine(value, __shfl_xor_sync(kAll, value, step));
  return value;
}

__device__ inline double warp_sum(double value) {
  return warp_reduce(value, [](double a, double b) { return a + b; });
}

// What one thread has seen of a matrix. Entries come with the sign that makes the problem a minimisation.
struct Findings {
  bool invalid = false, huge = false;

  template <class T>
  __device__ void see(T entry) {
    invalid |= !(entry > T(-kInf));
    if constexpr (sizeof(T) == 8) huge |= fabs(entry) > kHuge && entry < kInf;
  }
};

// Minimises sign · cost over 1 ≤ rows ≤ cols ≤ 32. `entry(i)` is row i's cost in this lane's column, and lanes past the
// last column repeat that one. Sets `row` to the row that this lane's column gets, or -1.
template <class Entry>
__device__ Status solve_in_warp(Entry entry, int rows, int cols, float sign, int& row, double& total) {
  const int lane = lane_index();
  row = -1;
  Findings findings;
  auto lowest = entry(0) * sign;
#pragma unroll 4
  for (int i = 0; i < rows; ++i) {
    const auto cost = entry(i) * sign;
    findings.see(cost);
    lowest = cost < lowest ? cost : lowest;
  }
  if (__any_sync(kAll, findings.invalid)) return kInvalid;
  const double scale = __any_sync(kAll, findings.huge) ? kShrink : 1, factor = sign * scale;
  // Columns that stay free must be the cheapest, so only a square problem may start from its column minima.
  double price = lane >= cols ? kInf : rows == cols && lowest < kInf ? -lowest * scale : 0, paid = 0;

  unsigned free = kAll >> (kWarp - cols), waiting = 0;
#pragma unroll 2
  for (int i = 0; i < rows; ++i) {  // each row takes its cheapest column if that is free
    const double offer = fma(double(entry(i)), factor, price), cheapest = warp_min(offer);
    const unsigned open = __ballot_sync(kAll, offer == cheapest && offer < kInf) & free, taken = open & -open;
    if (taken >> lane & 1) row = i, paid = offer;
    free ^= taken;
    waiting |= unsigned(!open) << i;
  }

  for (; waiting; waiting &= waiting - 1) {  // Dijkstra's search for the nearest free column
    int i = first_lane(waiting), from_row = -1;
    double distance = kInf, offset = 0, nearest;
    bool settled = false;
    unsigned path = 0, path_so_far = 0, ties;  // a bit per column on the way
    while (true) {
      const double through = fma(double(entry(i)), factor, price) + offset;
      if (!settled && through < distance) distance = through, from_row = i, path = path_so_far | 1u << lane;
      const double open_distance = settled ? kInf : distance;
      nearest = warp_min(open_distance);
      ties = __ballot_sync(kAll, open_distance == nearest);
      if (ties & free) break;  // also when nothing is in reach, as every column then ties
      const int j = first_lane(ties);
      settled |= lane == j;
      i = __shfl_sync(kAll, row, j);
      offset = nearest - __shfl_sync(kAll, paid, j);
      path_so_far = __shfl_sync(kAll, path, j);
    }
    if (nearest == kInf) {
      row = -1;
      return kInfeasible;
    }
    const int sink = first_lane(ties & free);
    free ^= 1u << sink;
    if (settled) price += nearest - distance;
    if (__shfl_sync(kAll, path, sink) >> lane & 1) row = from_row;
    if (row >= 0) paid = fma(double(entry(row)), factor, price);
  }
  total = warp_sum(row >= 0 ? entry(row) * scale : 0) / scale;
  return kSolved;
}

}  // namespace g2n2::cuda
