#include "scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace g2n2 {
namespace {

constexpr std::size_t LINE = 64, PAGE = 4096, HUGE_PAGE = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t MOST_KEPT = 0;  // every piece gets its own red zones
#else
constexpr std::size_t MOST_KEPT = 64 << 20;
#endif

char* allocate(std::size_t bytes) {
  void* block;
  if (posix_memalign(&block, bytes >= 2 * HUGE_PAGE ? HUGE_PAGE : LINE, bytes)) return nullptr;
  prefer_huge_pages(block, bytes);
  return static_cast<char*>(block);
}

struct KeptBlock {
  char* start = nullptr;
  std::size_t size = 0, wanted = 0;
  ~KeptBlock() { std::free(start); }
};

thread_local KeptBlock kept;

}  // namespace

Scratch::Scratch() {
  if (kept.wanted <= kept.size) return;
  std::free(kept.start);
  kept.start = allocate(kept.wanted);
  kept.size = kept.wanted = kept.start ? kept.wanted : 0;  // this call may well fit in less
}

Scratch::~Scratch() {
  if (used_ > kept.size) kept.wanted = std::min(used_ + used_ / 4, MOST_KEPT);
  while (void* block = overflow_) {
    overflow_ = *static_cast<void**>(block);
    std::free(block);
  }
}

void* Scratch::take_bytes(std::size_t count, std::size_t size) {
  if (count > PTRDIFF_MAX / 2 / size) throw std::bad_alloc();
  const std::size_t bytes = count * size, offset = used_;
  used_ += (bytes / LINE + 1) * LINE;
  if (used_ <= kept.size) return kept.start + offset;
  char* block = allocate(LINE + bytes);
  if (!block) throw std::bad_alloc();
  *reinterpret_cast<void**>(block) = overflow_;
  overflow_ = block;
  return block + LINE;
}

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * HUGE_PAGE) return;
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(start) % PAGE;
  madvise(static_cast<char*>(start) + skipped, (bytes - skipped) / PAGE * PAGE, MADV_HUGEPAGE);  // only a hint
#endif
}

}  // namespace g2n2
