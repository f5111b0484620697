// Sums, means and maxima over a graph's nodes, or over a matrix row without its diagonal entry.
#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

// The rows that give one row of the result, for one vector of channels. Offsets count numbers.
struct Segment {
  Index first, stride, size;
  Index skipped;   // the diagonal entry, or `size` if there is none
  Index result;    // where the reduced values go
  Index diagonal;  // and the diagonal entry's
  Lanes lanes;

  bool has_diagonal() const { return skipped < size; }
  Index count() const { return size - has_diagonal(); }
  Index at(Index i) const { return first + (i + (i >= skipped)) * stride; }
  Index diagonal_at() const { return first + skipped * stride; }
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

constexpr auto plus = [](Vec a, Vec b) { return a + b; };
constexpr auto larger = [](Vec a, Vec b) { return b != b ? b : at_least(a, b); };

Index threads_for_pool(const Batch& batch, Index C, bool of_pairs) {
  return threads_for(batch, 6.0 * (of_pairs ? batch.real_pairs() : batch.real_nodes()) * ceil_div(C, LANES));
}

}  // namespace

void pool(Batch batch, const Real* rows, Real* out, Index C, bool of_pairs, Reduce reduce) {
  in_parallel(threads_for_pool(batch, C, of_pairs), [&](Team team) {
    for_each_segment(batch, team, C, of_pairs, [&](const Segment segment) {
      const auto value = [=](Index i) { return segment.lanes.load(rows + segment.at(i)); };
      const Range all{0, segment.count()};
      Vec result{};
      if (all.size() > 0)
        result = reduce == Reduce::max ? reduce_range(all, value, larger) : reduce_range(all, value, plus);
      if (reduce == Reduce::mean) result /= Real(most(all.size(), 1));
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
      Vec share = lanes.load(grad + segment.result);
      if (reduce == Reduce::max) {
        const Vec maximum = lanes.load(pooled + segment.result);
        const auto ties = [=](Index i) { return lanes.load(rows + segment.at(i)) == maximum ? splat(1) : Vec{}; };
        share /= reduce_range({0, count}, ties, plus);
        for (Index i = 0; i < count; ++i) lanes.store(out + segment.at(i), ties(i) * share);
      } else {
        if (reduce == Reduce::mean) share /= Real(count);
        for (Index i = 0; i < count; ++i) lanes.store(out + segment.at(i), share);
      }
    });
    team.zero_spare(out, real, allocated, C);
  });
}

}  // namespace g2n2::G2N2_BUILD
