// The assignment solver's working memory, which a thread reuses from problem to problem.
#pragma once

#include <type_traits>

#include "lanes.h"
#include "lookout.h"

namespace g2n2::G2N2_ISA {
namespace {

constexpr int kBlock = 64;  // columns to a word of flags
constexpr int kBlockVectors = kBlock / kLanes;

// The solver's arrays, for problems of up to `cols` columns.
struct State {
  struct Settled {
    int column;
    double price, distance;
  };

  static size_t slots(int cols) { return (cols / kBlock + 1) * kBlock + 8; }  // the 8 keep arrays off one cache set
  static size_t bytes(int cols) { return slots(cols) * (8 * 8 + sizeof(Settled)); }

  State(char* memory, int cols, Lookout& lookout) : lookout(lookout) {
    auto take = [&](auto*& array) {
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(memory);
      memory += slots(cols) * 8;
    };
    take(price), take(paid), take(distance), take(block_least), take(previous);
    take(row_of), take(waiting), take(free), take(settled);
  }

  Lookout& lookout;
  double* price;
  double* paid;  // by the column's row
  double* distance;
  Doubles* block_least;
  int64_t* previous;  // the column before this one on its shortest path, or -1
  int* row_of;        // the answer: each column's row, or -1
  int* waiting;       // rows without a column
  uint64_t* free;     // a bit per column
  Settled* settled;
};

}  // namespace
}  // namespace g2n2::G2N2_ISA
