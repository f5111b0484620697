// Sums, means and maxima over a graph's nodes, or over a matrix row without its diagonal entry.
#include <initializer_list>

#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

// `count` loads or stores of `lanes`, `step` numbers apart. Each covers `rows` rows.
struct Span {
  Index first, step, count, rows;
  Lanes lanes;

  Vec load(const Real* from, Index i) const { return lanes.load(from + first + i * step); }
  void store(Real* to, Index i, Vec value) const { lanes.store(to + first + i * step, value); }
};

// The rows that give one row of the result, for one vector of channels. Offsets count numbers.
struct Segment {
  Index first, stride, size;
  Index skipped;   // the diagonal entry, or `size` if there is none
  Index result;    // where the reduced values go
  Index diagonal;  // and the diagonal entry's
  Lanes lanes;
  Index together = size >= 48 && 2 * stride <= LANES ? LANES / stride : 1;  // narrow rows that share a vector

  bool has_diagonal() const { return skipped < size; }
  Index count() const { return size - has_diagonal(); }
  Index diagonal_at() const { return first + skipped * stride; }

  // Covers every row but the skipped one.
  template <class Visit>
  G2N2_INLINE void for_each_span(Visit visit) const {
    for (Range rows : {Range{0, skipped}, Range{skipped + 1, size}}) {
      if (together > 1 && rows.size() >= together) {
        const Index count = rows.size() / together;
        visit(Span{first + rows.begin * stride, together * stride, count, together, Lanes(together * stride)});
        rows.begin += count * together;
      }
      if (rows.size() > 0) visit(Span{first + rows.begin * stride, stride, rows.size(), 1, lanes});
    }
  }

  // One row's values, in each of the rows that share a vector.
  Vec repeated(Vec row) const {
    if (together == 1) return row;
    Real numbers[2 * LANES] = {};
    for (Index i = 0; i < together; ++i) store(numbers + i * stride, row);
    return load(numbers);
  }
};

template <class Visit>
void for_each_segment(const Batch& batch, Team team, Index C, bool of_pairs, Visit visit) {
  if (of_pairs) {
    for_each_node(batch, share_nodes(batch, team, 8), [&](const NodeRow& row) {
      for (Index c = 0, result = row.node * 2 * C; c < C; c += LANES)
        visit(Segment{row.first_pair * C + c, C, row.size, row.node - row.first_node, result + C + c, result + c,
                      Lanes(C - c)});
    });
    return;
  }
  const Range graphs = team.share_by_cost(batch.graphs, [&](Index graph) { return batch.ptr[graph] + 8 * graph; });
  for (Index graph = graphs.begin; graph < graphs.end; ++graph)
    for (Index c = 0, n = batch.size(graph); c < C; c += LANES)
      visit(Segment{batch.ptr[graph] * C + c, C, n, n, graph * C + c, 0, Lanes(C - c)});
}

// Combines value(i) over a range that is not empty, as a tree: short chains are quicker and round less.
template <class Value, class Combine>
Vec reduce_range(Range range, Value value, Combine combine) {
  if (range.size() > 64) {
    const Index middle = range.begin + range.size() / 2;
    return combine(reduce_range({range.begin, middle}, value, combine),
                   reduce_range({middle, range.end}, value, combine));
  }
  Vec total = value(range.begin);
  Index i = range.begin + 1;
  for (; i + 4 <= range.end; i += 4)
    total = combine(total, combine(combine(value(i), value(i + 1)), combine(value(i + 2), value(i + 3))));
  for (; i < range.end; ++i) total = combine(total, value(i));
  return total;
}

// Combines value(span, i) over all of a segment's rows. With none, that is zero.
template <class Value, class Combine>
G2N2_INLINE Vec reduce_segment(const Segment& segment, Value value, Combine combine) {
  Vec total{};
  bool started = false;
  const auto take = [&](Vec part) { total = std::exchange(started, true) ? combine(total, part) : part; };
  segment.for_each_span([&](const Span span) {
    const Vec part = reduce_range({0, span.count}, [=](Index i) { return value(span, i); }, combine);
    if (span.rows == 1) return take(part);
    Real numbers[LANES];
    store(numbers, part);
    for (Index row = 0; row < span.rows; ++row) take(segment.lanes.load(numbers + row * segment.stride));
  });
  return total;
}

constexpr auto plus = [](Vec a, Vec b) { return a + b; };
constexpr auto larger = [](Vec a, Vec b) { return b != b ? b : at_least(a, b); };

Index threads_for_pool(const Batch& batch, Index C, bool of_pairs) {
  return threads_for(batch, 6.0 * (of_pairs ? batch.real_pairs() : batch.real_nodes()) * ceil_div(C, LANES));
}

}  // namespace

void pool(Batch batch, const Real* rows, Real* out, Index C, bool of_pairs, Reduce reduce) {
  in_parallel(threads_for_pool(batch, C, of_pairs), [&](Team team) {
    for_each_segment(batch, team, C, of_pairs, [&](const Segment segment) {
      const auto value = [=](const Span& span, Index i) { return span.load(rows, i); };
      Vec result =
          reduce == Reduce::max ? reduce_segment(segment, value, larger) : reduce_segment(segment, value, plus);
      if (reduce == Reduce::mean) result /= Real(most(segment.count(), 1));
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
  in_parallel(threads_for_pool(batch, C, of_pairs), [&](Team team) {
    for_each_segment(batch, team, C, of_pairs, [&](const Segment segment) {
      const Lanes lanes = segment.lanes;
      const Index count = segment.count();
      if (segment.has_diagonal()) lanes.store(out + segment.diagonal_at(), lanes.load(grad + segment.diagonal));
      if (count == 0) return;
      const Vec share = lanes.load(grad + segment.result);
      const auto fill = [&](auto value) {
        segment.for_each_span([&](const Span span) {
          for (Index i = 0; i < span.count; ++i) span.store(out, i, value(span, i));
        });
      };
      if (reduce == Reduce::max) {
        const Vec maximum = segment.repeated(lanes.load(pooled + segment.result));
        const auto ties = [=](const Span& span, Index i) { return span.load(rows, i) == maximum ? splat(1) : Vec{}; };
        const Vec each = segment.repeated(share / reduce_segment(segment, ties, plus));
        fill([=](const Span& span, Index i) { return ties(span, i) * each; });
      } else {
        const Vec each = segment.repeated(reduce == Reduce::mean ? share / Real(count) : share);
        fill([=](const Span&, Index) { return each; });
      }
    });
    team.zero_spare(out, real, allocated, C);
  });
}

}  // namespace g2n2::G2N2_BUILD
