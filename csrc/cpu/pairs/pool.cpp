// Sums, means and maxima over a graph's nodes, or over a matrix row without its diagonal entry.
#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

// Combines value(i) over a range that is not empty. Chains of four are quicker and round less.
template <class Value, class Combine>
G2N2_INLINE Vec reduce_short(Range range, Value value, Combine combine) {
  Vec total = value(range.begin);
  Index i = range.begin + 1;
  for (; i + 4 <= range.end; i += 4)
    total = combine(total, combine(combine(value(i), value(i + 1)), combine(value(i + 2), value(i + 3))));
  for (; i < range.end; ++i) total = combine(total, value(i));
  return total;
}

constexpr Index LONG = 48;

// The same as a tree, for any length.
template <class Value, class Combine>
Vec reduce_range(Range range, Value value, Combine combine) {
  if (range.size() <= LONG) return reduce_short(range, value, combine);
  const Index middle = range.begin + range.size() / 2;
  return combine(reduce_range({range.begin, middle}, value, combine),
                 reduce_range({middle, range.end}, value, combine));
}

// The rows that give one row of the result, for one vector of channels. Offsets count numbers.
struct Segment {
  Index first, stride, size;
  Index skipped;   // the diagonal entry, or `size` if there is none
  Index result;    // where the reduced values go
  Index diagonal;  // and the diagonal entry's
  Lanes lanes;

  bool has_diagonal() const { return skipped < size; }
  Index count() const { return size - has_diagonal(); }
  Index diagonal_at() const { return first + skipped * stride; }
};

// Both kinds of segment combine value(offset, lanes) over their rows, and store it in them.
struct ShortSegment : Segment {
  Index at(Index i) const { return first + (i + (i >= skipped)) * stride; }
  Vec repeated(Vec row) const { return row; }

  template <class Value, class Combine>
  G2N2_INLINE Vec reduce(Value value, Combine combine) const {
    return reduce_short({0, count()}, [&](Index i) { return value(at(i), lanes); }, combine);
  }

  template <class Value>
  G2N2_INLINE void fill(Real* out, Value value) const {
    for (Index i = 0, rows = count(); i < rows; ++i) lanes.store(out + at(i), value(at(i), lanes));
  }
};

// Here narrow rows share a vector.
struct LongSegment : Segment {
  Index together = most(1, LANES / stride);

  // One row's values, in each of the rows that share a vector.
  Vec repeated(Vec row) const {
    Real numbers[2 * LANES] = {};
    for (Index i = 0; i < together; ++i) store(numbers + i * stride, row);
    return load(numbers);
  }

  template <class Value, class Combine>
  Vec reduce(Value value, Combine combine) const {
    Vec total{};
    bool started = false;
    for_each_span([&](Index at, Index vectors, Index rows, Lanes used) {
      const Index step = rows * stride;
      Real numbers[LANES];
      store(numbers, reduce_range({0, vectors}, [=](Index i) { return value(at + i * step, used); }, combine));
      for (Index row = 0; row < rows; ++row) {
        const Vec part = lanes.load(numbers + row * stride);
        total = std::exchange(started, true) ? combine(total, part) : part;
      }
    });
    return total;
  }

  template <class Value>
  void fill(Real* out, Value value) const {
    for_each_span([&](Index at, Index vectors, Index rows, Lanes used) {
      for (const Index step = rows * stride; vectors > 0; --vectors, at += step) used.store(out + at, value(at, used));
    });
  }

  // Calls visit(offset, vectors, rows in each, lanes) until every row but the skipped one is covered.
  template <class Visit>
  void for_each_span(Visit visit) const {
    for (int side = 0; side < 2; ++side) {
      Range rows = side ? Range{skipped + 1, size} : Range{0, skipped};
      if (together > 1 && rows.size() >= together) {
        visit(first + rows.begin * stride, rows.size() / together, together, Lanes(together * stride));
        rows.begin = rows.end - rows.size() % together;
      }
      if (rows.size() > 0) visit(first + rows.begin * stride, rows.size(), 1, lanes);
    }
  }
};

template <class Visit>
void for_each_segment(const Batch& batch, Team team, Index C, bool of_pairs, Visit visit) {
  const auto by_channels = [&](Index first, Index size, Index skipped, Index result, Index diagonal) {
    const auto segment = [=](Index c) {
      return Segment{first + c, C, size, skipped, result + c, diagonal + c, Lanes(C - c)};
    };
    if (size <= LONG)
      for (Index c = 0; c < C; c += LANES) visit(ShortSegment{segment(c)});
    else
      for (Index c = 0; c < C; c += LANES) visit(LongSegment{segment(c)});
  };
  if (of_pairs) {
    for_each_node(batch, share_nodes(batch, team, 8), [&](const NodeRow& row) {
      by_channels(row.first_pair * C, row.size, row.node - row.first_node, (2 * row.node + 1) * C, 2 * row.node * C);
    });
    return;
  }
  const Range graphs = team.share_by_cost(batch.graphs, [&](Index graph) { return batch.ptr[graph] + 8 * graph; });
  for (Index graph = graphs.begin; graph < graphs.end; ++graph)
    by_channels(batch.ptr[graph] * C, batch.size(graph), batch.size(graph), graph * C, 0);
}

constexpr auto plus = [](Vec a, Vec b) { return a + b; };
constexpr auto larger = [](Vec a, Vec b) { return b != b ? b : at_least(a, b); };

Index threads_for_pool(const Batch& batch, Index C, bool of_pairs) {
  return threads_for(batch, 6.0 * (of_pairs ? batch.real_pairs() : batch.real_nodes()) * ceil_div(C, LANES));
}

}  // namespace

void pool(Batch batch, const Real* rows, Real* out, Index C, bool of_pairs, Reduce reduce) {
  in_parallel(threads_for_pool(batch, C, of_pairs), [=](Team team) {
    for_each_segment(batch, team, C, of_pairs, [=](const auto segment) __attribute__((always_inline)) {
      const auto value = [rows](Index at, Lanes lanes) { return lanes.load(rows + at); };
      Vec result{};
      if (segment.count() > 0) {
        result = reduce == Reduce::max ? segment.reduce(value, larger) : segment.reduce(value, plus);
        if (reduce == Reduce::mean) result /= Real(segment.count());
      }
      segment.lanes.store(out + segment.result, result);
      if (segment.has_diagonal())
        segment.lanes.store(out + segment.diagonal, segment.lanes.load(rows + segment.diagonal_at()));
    });
    if (of_pairs) team.zero_spare(out, batch.real_nodes(), batch.nodes, 2 * C);
  });
}

void pool_backward(Batch batch, const Real* grad, const Real* rows, const Real* pooled, Real* out, Index C,
                   bool of_pairs, Reduce reduce) {
  const Index real = of_pairs ? batch.real_pairs() : batch.real_nodes(),
              allocated = of_pairs ? batch.pairs : batch.nodes;
  expect_output(out, allocated * C);
  in_parallel(threads_for_pool(batch, C, of_pairs), [=](Team team) {
    for_each_segment(batch, team, C, of_pairs, [=](const auto segment) __attribute__((always_inline)) {
      const Lanes own = segment.lanes;
      if (segment.has_diagonal()) own.store(out + segment.diagonal_at(), own.load(grad + segment.diagonal));
      if (segment.count() == 0) return;
      const Vec share = own.load(grad + segment.result);
      if (reduce == Reduce::max) {
        const Vec maximum = segment.repeated(own.load(pooled + segment.result));
        const auto ties = [=](Index at, Lanes lanes) { return lanes.load(rows + at) == maximum ? splat(1) : Vec{}; };
        const Vec each = segment.repeated(share / segment.reduce(ties, plus));
        segment.fill(out, [=](Index at, Lanes lanes) { return ties(at, lanes) * each; });
      } else {
        const Vec each = segment.repeated(reduce == Reduce::mean ? share / Real(segment.count()) : share);
        segment.fill(out, [=](Index, Lanes) { return each; });
      }
    });
    team.zero_spare(out, real, allocated, C);
  });
}

}  // namespace g2n2::G2N2_BUILD
