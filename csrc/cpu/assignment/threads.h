// Shares the problems of a batch among threads.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <memory>

#include "lookout.h"

namespace g2n2::G2N2_ISA {
namespace {

// Uninitialised memory for every thread. It is taken before threads start, as an exception must not leave one.
class Arena {
 public:
  Arena(size_t bytes, int threads) : share_((bytes + 127) / 128 * 128), memory_(new char[share_ * threads + 128]) {}
  char* of_thread(int thread) const { return memory_.get() + (-uintptr_t(memory_.get()) & 127) + share_ * thread; }

 private:
  size_t share_;
  std::unique_ptr<char[]> memory_;
};

// Runs work(item, the thread's memory, its lookout) for each item, or until the watch says to stop. `effort` is roughly
// an item's count of matrix entries.
template <class Work>
void for_each_item(int64_t count, int64_t effort, size_t bytes, int threads, Watch& watch, Work work) {
  constexpr int64_t kWorthAThread = 8192;   // entries, which take a few times as long as waking one
  constexpr int64_t kMayTakeLong = 1 << 20;  // entries; a smaller item ends within a fraction of a second
  const int64_t chunk = std::max<int64_t>(1, kWorthAThread / (effort + 32));
  const int workers = int(std::clamp<int64_t>(count / chunk, 1, threads));
  const Arena arena(bytes, workers);
  int64_t next = 0;
  auto take_items = [&](int worker) {
    Lookout lookout(&watch);
    try {
      for (int64_t first; (first = __atomic_fetch_add(&next, chunk, __ATOMIC_RELAXED)) < count;) {
        for (int64_t item = first; item < std::min(first + chunk, count); ++item)
          work(item, arena.of_thread(worker), lookout);
        lookout.spend(chunk * (effort + 32));
      }
    } catch (const Stopped&) {
    }
  };
  if (workers == 1) return take_items(0);
  int started = 0, working = 0;
  // The whole team, or OpenMP would end its spare threads and start them again for torch's next op.
#pragma omp parallel num_threads(threads)
  {
    __atomic_fetch_add(&working, 1, __ATOMIC_SEQ_CST);
    if (const int worker = __atomic_fetch_add(&started, 1, __ATOMIC_SEQ_CST); worker < workers) take_items(worker);
    __atomic_fetch_sub(&working, 1, __ATOMIC_SEQ_CST);
    // Only the calling thread can see a signal, so it keeps watch while others are at work.
#pragma omp master
    while (effort > kMayTakeLong && __atomic_load_n(&working, __ATOMIC_SEQ_CST) && !watch.is_interrupted()) usleep(50);
  }
}

}  // namespace
}  // namespace g2n2::G2N2_ISA
