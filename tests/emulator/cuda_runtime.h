// Stands in for CUDA's header, so that a C++ compiler builds the unchanged kernels and launches for the CPU.
//
// Each thread of a block is a fiber that runs until it has to wait for others. Lanes therefore never move in step, and
// a missing barrier shows in one of the two orders in which they take turns.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::fabs, std::fma, std::max, std::min, std::sqrt;

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) inline double shared_memory[(99 << 10) / sizeof(double)];

namespace emulator {

constexpr size_t kStackBytes = 32 << 10;
inline bool reversed = false;
inline size_t shared_limit = 48 << 10;

[[noreturn]] inline void fail(const char* why) {
  std::fprintf(stderr, "emulator: %s\n", why);
  std::abort();
}

// Where a warp or a block exchanges values. Two sets take turns, as an early thread may already be at the next meeting.
struct Meeting {
  explicit Meeting(unsigned size) : values{std::vector<uint64_t>(size), std::vector<uint64_t>(size)} {}
  std::vector<uint64_t> values[2];
  unsigned arrived = 0, round = 0;
};

struct Fiber {
  ucontext_t context;
  const Meeting* waits_at;
  unsigned round;
  bool done;
};

inline ucontext_t scheduler;
inline std::vector<Fiber> fibers(1024);
inline std::vector<Meeting> meetings;  // each warp's, then the block's
inline std::function<void()> kernel;

inline const std::vector<uint64_t>& meet(Meeting& meeting, uint64_t value) {
  Fiber& self = fibers[threadIdx.x];
  self.waits_at = &meeting, self.round = meeting.round;
  std::vector<uint64_t>& values = meeting.values[meeting.round % 2];
  values[threadIdx.x % values.size()] = value;
  if (++meeting.arrived == values.size()) meeting.arrived = 0, ++meeting.round;
  swapcontext(&self.context, &scheduler);
  return values;
}

inline const std::vector<uint64_t>& meet_warp(unsigned mask, uint64_t value) {
  if (mask != 0xffffffffu) fail("only whole warps can meet");
  return meet(meetings[threadIdx.x / 32], value);
}

inline void run_block() {
  static std::vector<char> stacks(fibers.size() * kStackBytes);
  meetings.assign(blockDim.x / 32, Meeting(32));
  meetings.emplace_back(blockDim.x);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber& fiber = fibers[thread] = {};
    getcontext(&fiber.context);
    fiber.context.uc_stack = {&stacks[thread * kStackBytes], 0, kStackBytes};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, +[] { kernel(), fibers[threadIdx.x].done = true; }, 0);
    fiber.context.uc_stack = {};  // or AddressSanitizer forgets the stack's red zones at every switch
  }
  // A warp runs as far as it can before the next one starts, which is as far apart as warps can get.
  for (unsigned running = blockDim.x; running;) {
    bool any_moved = false;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp)
      for (bool moved = true; moved; any_moved |= moved) {
        moved = false;
        for (unsigned place = warp * 32; place < warp * 32 + 32; ++place) {
          threadIdx.x = reversed ? blockDim.x - 1 - place : place;
          Fiber& fiber = fibers[threadIdx.x];
          if (fiber.done || (fiber.waits_at && fiber.waits_at->round == fiber.round)) continue;
          swapcontext(&scheduler, &fiber.context);
          moved = true, running -= fiber.done;
        }
      }
    if (!any_moved) fail("threads wait for others that will never come");
  }
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, &emulator::meet_warp(mask, bits).at(lane), sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ step);
}

template <class T>
T __reduce_min_sync(unsigned mask, T value) {
  for (const uint64_t other : emulator::meet_warp(mask, value)) value = min(value, T(other));
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned votes = 0, lane = 0;
  for (const uint64_t other : emulator::meet_warp(mask, vote)) votes |= other << lane++;
  return votes;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline void __syncwarp() { emulator::meet_warp(0xffffffffu, 0); }
inline void __syncthreads() { emulator::meet(emulator::meetings.back(), 0); }

inline bool __syncthreads_or(bool vote) {
  const std::vector<uint64_t>& votes = emulator::meet(emulator::meetings.back(), vote);
  return std::count(votes.begin(), votes.end(), 1);
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline void atomicMin(unsigned* target, unsigned value) { *target = min(*target, value); }
inline int __double2hiint(double value) { return __builtin_bit_cast(uint64_t, value) >> 32; }
inline int __double2loint(double value) { return __builtin_bit_cast(uint64_t, value); }
inline double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, uint64_t(high) << 32 | low);
}

enum cudaError_t { cudaSuccess };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaHostAllocPortable, cudaHostAllocMapped };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, int) { return *memory = std::malloc(bytes), cudaSuccess; }
inline cudaError_t cudaFreeHost(void* memory) { return std::free(memory), cudaSuccess; }

template <class... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)(Parameters...)) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, int, size_t bytes) {
  emulator::shared_limit = min(bytes, sizeof shared_memory);
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... arguments) {
  gridDim = config->gridDim, blockDim = config->blockDim;
  if (!gridDim.x || !blockDim.x || blockDim.x % 32 || blockDim.x > 1024) emulator::fail("no such grid or block");
  if (config->dynamicSmemBytes > emulator::shared_limit) emulator::fail("too much shared memory");
  emulator::shared_limit = 48 << 10;
  emulator::kernel = [&] { kernel(arguments...); };
  ASAN_POISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, config->dynamicSmemBytes);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    std::memset(shared_memory, 0x7f, config->dynamicSmemBytes);  // huge numbers, and indices out of bounds
    emulator::run_block();
  }
  return cudaSuccess;
}
