// Threads. Work is dealt out by rank, never by who is free first, so that sums repeat bit for bit.
#pragma once

#include <new>

#include "matrix.h"
#include "scratch.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace g2n2::G2N2_BUILD {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Part `part` of [0, count) cut into `parts` nearly equal ones, at multiples of `unit`.
inline Range split(Index count, Index parts, Index part, Index unit = 1) {
  const Index units = ceil_div(count, unit);
  return {least(units * part / parts * unit, count), least(units * (part + 1) / parts * unit, count)};
}

// Calls visit(Range) on nearly equal pieces of at most `limit`, a multiple of `unit`.
template <class Visit>
void for_each_piece(Range range, Index limit, Index unit, Visit visit) {
  const Index pieces = ceil_div(range.size(), limit);
  for (Index i = 0; i < pieces; ++i) {
    const Range piece = split(range.size(), pieces, i, unit);
    visit(Range{range.begin + piece.begin, range.begin + piece.end});
  }
}

// The first index of `range` where `reached`, which is false and then true, holds; or the range's end.
template <class Predicate>
Index first_where(Range range, Predicate reached) {
  while (range.size() > 0) {
    const Index middle = range.begin + range.size() / 2;
    reached(middle) ? range.end = middle : range.begin = middle + 1;
  }
  return range.begin;
}

// One thread's place among those that work together.
struct Team {
  Index rank = 0, size = 1;

  Range share(Index count, Index unit = 1) const { return split(count, size, rank, unit); }

  // A share of `count` items of uneven cost, where cost_before(i) is the cost of the items before i.
  template <class Cost>
  Range share_by_cost(Index count, Cost cost_before) const {
    const auto boundary = [&](Index part) {
      if (part == 0 || part == size) return part ? count : 0;
      const double target = double(cost_before(count)) * part / size;
      return first_where({0, count}, [&](Index i) { return cost_before(i) + cost_before(i + 1) >= 2 * target; });
    };
    return {boundary(rank), boundary(rank + 1)};
  }

  void wait() const {
    if (size > 1) {
#pragma omp barrier
    }
  }

  // Adds every other thread's `count` numbers to the first thread's. Returns before the others are done.
  template <class Partial>
  void sum(Index count, Partial partial_of) const {
    wait();
    const Range mine = share(count, LINE);
    for (Index other = 1; other < size; ++other)
      add_to(partial_of(0) + mine.begin, partial_of(other) + mine.begin, mine.size());
  }

  // Zeroes the rows of a fixed-capacity layout from `real` on.
  void zero_spare(Real* rows, Index real, Index allocated, Index width) const {
    const Range mine = share((allocated - real) * width, LINE);
    fill_zero(rows + real * width + mine.begin, mine.size());
  }
};

// The threads for a job of about this many vector instructions: one if waking the rest takes longer, or else all.
// Nothing in between, because libgomp ends the threads that a smaller team leaves out and torch must start them again.
inline Index threads_for(const Batch& batch, double instructions) { return instructions < 40e3 ? 1 : batch.threads; }

// Runs work(Team) on up to `threads` threads. It must not throw.
template <class Work>
void in_parallel([[maybe_unused]] Index threads, Work work) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    work(Team{omp_get_thread_num(), omp_get_num_threads()});
    return;
  }
#endif
  work(Team{});
}

// An array of what make() returns, one for each thread.
template <class Make>
auto* per_thread(Scratch& scratch, Index threads, Make make) {
  using State = decltype(make());
  State* states = scratch.take<State>(threads);
  for (Index i = 0; i < threads; ++i) new (states + i) State(make());
  return states;
}

inline Matrix take_matrix(Scratch& scratch, Index rows, Index columns) {
  const Index stride = spread_stride(columns);
  return {scratch.take<Real>(rows * stride), stride};
}

inline Matrix take_transposed(Scratch& scratch, Index rows, Index columns, ConstMatrix matrix) {
  const Matrix out = take_matrix(scratch, columns, rows);
  transpose_padded(rows, columns, matrix, out);
  return out;
}

inline void expect_output(Real* start, Index count) { prefer_huge_pages(start, count * sizeof(Real)); }

inline Index largest_size(const Batch& batch) {
  Index largest = 0;
  for (Index graph = 0; graph < batch.graphs; ++graph) largest = most(largest, batch.size(graph));
  return largest;
}

// The graph that holds a real node.
inline Index graph_of(const Batch& batch, Index node) {
  return first_where({0, batch.graphs}, [&](Index graph) { return batch.ptr[graph + 1] > node; });
}

// A node, and its row of the graph's n×n block.
struct NodeRow {
  Index node, first_node, size, first_pair;
};

template <class Visit>
void for_each_node(const Batch& batch, Range nodes, Visit visit) {
  for (Index node = nodes.begin, graph = graph_of(batch, node); node < nodes.end; ++node) {
    while (batch.ptr[graph + 1] <= node) ++graph;
    const Index first = batch.ptr[graph], size = batch.size(graph);
    visit(NodeRow{node, first, size, batch.pair_ptr[graph] + (node - first) * size});
  }
}

// This thread's nodes, where a node costs as much as its pairs and `extra` more.
inline Range share_nodes(const Batch& batch, Team team, double extra) {
  return team.share_by_cost(batch.real_nodes(), [&](Index node) {
    if (node == batch.real_nodes()) return batch.real_pairs() + extra * node;
    return batch.diagonal[node] - (node - batch.ptr[graph_of(batch, node)]) + extra * node;
  });
}

}  // namespace g2n2::G2N2_BUILD
