// Cuts a batch into groups that fit in cache, and deals them to threads.
#pragma once

#include "team.h"

namespace g2n2::G2N2_BUILD {

// Whole graphs, side by side. The cuts depend on the sizes alone, so a backward pass on other threads finds the same.
struct Group {
  Range graphs, rows;
  double cost;
  bool shared;  // too large to leave to one thread
};

class Groups {
 public:
  // Groups of pairs. A graph costs n² (pair_cost + n), in units of one term of the product.
  Groups(Scratch& scratch, const Batch& batch, double pair_cost) {
    groups_ = scratch.take<Group>(least(batch.graphs, 2 * (batch.real_pairs() / ENOUGH_ROWS) + 1));
    for (Index graph = 0; batch.pair_ptr[graph] < batch.real_pairs();) {
      Group group{{graph, graph}, {batch.pair_ptr[graph], batch.pair_ptr[graph]}, 0, false};
      for (; graph < batch.graphs && group.rows.size() < ENOUGH_ROWS; ++graph) {
        const Index n = batch.size(graph);
        if (n * n >= 4 * ENOUGH_ROWS && group.rows.size() > 0) break;
        group.cost += n * n * (pair_cost + n);
        group.graphs.end = graph + 1, group.rows.end = batch.pair_ptr[graph + 1];
      }
      groups_[count_++] = group;
    }
  }

  // Groups of `size` rows that need nothing from each other.
  Groups(Scratch& scratch, Index rows, Index size) {
    groups_ = scratch.take<Group>(ceil_div(rows, size));
    for (Index row = 0; row < rows; row += size)
      groups_[count_++] = {{0, 0}, {row, least(row + size, rows)}, double(least(size, rows - row)), false};
  }

  double cost() const {
    double total = 0;
    for (Index i = 0; i < count_; ++i) total += groups_[i].cost;
    return total;
  }

  // Decides which groups all threads work on together. Call once, before for_each.
  void plan(Scratch& scratch, Index threads) {
    const double total = cost();
    cost_before_ = scratch.take<double>(count_ + 1);
    cost_before_[0] = 0;
    for (Index i = 0; i < count_; ++i) {
      Group& group = groups_[i];
      const Index rows = group.rows.size(), busy = least(threads, rows / 64);  // the threads it has work for
      const bool unbalances = 16 * threads * group.cost > total && rows >= 2 * ENOUGH_ROWS * threads;
      group.shared = busy > 1 && (unbalances || busy * group.cost > 1.5 * total);
      Index& largest = group.shared ? largest_shared : largest_own;
      largest = most(largest, rows);
      cost_before_[i + 1] = cost_before_[i] + (group.shared ? 0 : group.cost);
    }
  }

  // Calls visit(group, crew): with the whole team on each shared group, then alone on this thread's own.
  template <class Visit>
  void for_each(Team team, Visit visit) const {
    for (Index i = 0; i < count_ && largest_shared; ++i)
      if (groups_[i].shared) visit(groups_[i], team), team.wait();
    const Range mine = team.share_by_cost(count_, [&](Index i) { return cost_before_[i]; });
    for (Index i = mine.begin; i < mine.end; ++i)
      if (!groups_[i].shared) visit(groups_[i], Team{});
  }

  Index largest_shared = 0, largest_own = 0;  // in rows

 private:
  static constexpr Index ENOUGH_ROWS = 256;  // so that a group's last, partly filled vector costs little

  Group* groups_;
  double* cost_before_ = nullptr;
  Index count_ = 0;
};

// Room for a group's features with the channels first: each row holds one channel's n×n matrices.
class Planes {
 public:
  Planes(Scratch& scratch, const Groups& groups, Index threads, Index count)
      : own_size_(count * spread_stride(groups.largest_own)),
        own_(scratch.take<Real>(threads * own_size_)),
        shared_(scratch.take<Real>(count * spread_stride(groups.largest_shared))) {}

  Matrix of(const Group& group, Team team) const {
    return {group.shared ? shared_ : own_ + team.rank * own_size_, spread_stride(group.rows.size())};
  }

 private:
  Index own_size_;
  Real *own_, *shared_;
};

}  // namespace g2n2::G2N2_BUILD
