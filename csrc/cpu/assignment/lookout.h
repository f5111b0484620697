// Lets Ctrl-C end a long call.
#pragma once

#include "assignment.h"

namespace g2n2::G2N2_ISA {
namespace {

struct Stopped {};  // thrown by a lookout, and caught where its thread took the work

// One thread's count of the matrix entries that it has read since it last asked the watch, which may be null.
class Lookout {
 public:
  explicit Lookout(Watch* watch) : watch_(watch) {}

  void spend(int64_t entries) {
    if (__builtin_expect((left_ -= entries) < 0, false)) look();
  }

 private:
  static constexpr int64_t kBetweenLooks = 1 << 21;  // about a millisecond

  __attribute__((noinline)) void look() {
    left_ = kBetweenLooks;
    if (watch_ && watch_->is_interrupted()) throw Stopped{};
  }

  Watch* watch_;
  int64_t left_ = kBetweenLooks;
};

}  // namespace
}  // namespace g2n2::G2N2_ISA
