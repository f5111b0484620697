// Working memory for the CPU kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace g2n2 {

// Hands out memory until the end of one native call. The calling thread keeps a bounded block between calls, because
// fresh pages cost more than a small kernel. Take everything before starting threads: taking can throw bad_alloc.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Uninitialised, and aligned to a cache line.
  template <class T>
  __attribute__((always_inline)) T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }

 private:
  void* take_bytes(std::size_t count, std::size_t size);

  std::size_t used_ = 0;
  void* overflow_ = nullptr;  // a linked list of what did not fit in the kept block
};

// Call before filling a large new buffer: it then takes one page fault for every 2 MiB, not for every 4 KiB.
void prefer_huge_pages(void* start, std::size_t bytes);

}  // namespace g2n2
