// Launches on the current device. Errors become exceptions, which reach Python as RuntimeError.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "assignment_block.cuh"

namespace g2n2::cuda {

constexpr int kWarpsPerBlock = 4;  // where each warp has a task of its own

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, size_t shared_bytes, uintptr_t stream,
            Arguments... arguments) {
  constexpr int kWithoutAsking = 48 << 10, kOnEveryCard = 99 << 10;
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("the batch has too many problems for one CUDA launch");
  if (shared_bytes > kWithoutAsking)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kOnEveryCard));
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks), config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes, config.stream = reinterpret_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls run(K as a constant, threads) with the BlockSolver shape for problems of up to `longest` columns.
template <class Run>
void with_block_shape(int longest, Run run) {
  auto with = [&](auto k) { run(k, int(ceil_div(longest, k * kWarp)) * kWarp); };
  // Two blocks of 512 threads fit on a multiprocessor. On an H100, K = 2 took 0.7 of K = 1's time at 600 and 1,000.
  if (longest <= kMostThreads / 2) with(std::integral_constant<int, 1>());
  else if (longest <= kMostThreads) with(std::integral_constant<int, 2>());
  else if (longest <= 4 * kMostThreads) with(std::integral_constant<int, 4>());
  else with(std::integral_constant<int, 16>());
}

// This warp's number in the grid.
__device__ inline int64_t warp_task() { return int64_t(blockIdx.x) * kWarpsPerBlock + threadIdx.x / kWarp; }

}  // namespace g2n2::cuda
