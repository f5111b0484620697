// Cuts a batch into groups that fit in cache, and deals them to threads.
#pragma once

#include "team.h"

namespace g2n2::G2N2_BUILD {

// Whole graphs, side by side. The cuts depend on the sizes alone, so a backward pass on other threads finds the same.
struct Group {
  Range graphs, rows;
  double cost;
  bool shared;      // too large to leave to one thread
  Index owner = 0;  // the thread that has it otherwise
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

  // Decides which thread has each group, and which groups all work on together. Call once, before for_each.
  void plan(Scratch& scratch, Index threads) {
    const double total = cost();
    double* loads = scratch.take<double>(threads);
    const bool even = deal(threads, loads) <= 1.02 * total / threads;
    bool any_shared = false;
    for (Index i = 0; i < count_; ++i) {
      Group& group = groups_[i];
      const Index rows = group.rows.size(), busy = least(threads, rows / 64);  // the threads it has work for
      const bool unbalances = 16 * threads * group.cost > total && rows >= 2 * ENOUGH_ROWS * threads;
      any_shared |= group.shared = !even && busy > 1 && (unbalances || busy * group.cost > 1.5 * total);
      Index& largest = group.shared ? largest_shared : largest_own;
      largest = most(largest, rows);
    }
    if (any_shared) deal(threads, loads);
  }

  // Calls visit(group, crew): with the whole team on each shared group, then alone on this thread's own.
  template <class Visit>
  void for_each(Team team, Visit visit) const {
    for (Index i = 0; i < count_ && largest_shared; ++i)
      if (groups_[i].shared) visit(groups_[i], team), team.wait();
    for (Index i = 0; i < count_; ++i)  // OpenMP may give fewer threads than planned
      if (!groups_[i].shared && groups_[i].owner % team.size == team.rank) visit(groups_[i], Team{});
  }

  Index largest_shared = 0, largest_own = 0;  // in rows

 private:
  static constexpr Index ENOUGH_ROWS = 256;  // so that a group's last, partly filled vector costs little

  // Gives each thread a run of the groups that are not shared, and returns the largest load. Runs end at whole groups,
  // so neighbours then make the one trade, near their border, that best evens them out.
  double deal(Index threads, double* loads) {
    constexpr Index NEAR = 8;
    const auto cost_of = [&](Index i) { return groups_[i].shared ? 0 : groups_[i].cost; };
    double total = 0, before = 0, largest = 0;
    for (Index i = 0; i < count_; ++i) total += cost_of(i);
    for (Index thread = 0; thread < threads; ++thread) loads[thread] = 0;
    for (Index i = 0; i < count_ && total > 0; before += cost_of(i++)) {
      groups_[i].owner = least(threads - 1, (before + cost_of(i) / 2) * threads / total);
      loads[groups_[i].owner] += cost_of(i);
    }
    for (Index border = 1; border < count_ && total > 0; ++border) {
      const Index left = groups_[border - 1].owner, right = groups_[border].owner;
      if (left >= right) continue;
      const double excess = (loads[left] - loads[right]) / 2;
      double moved = 0;
      Index give = 0, take = 0;
      for (Index i = most(border - NEAR, 0); i < border; ++i)
        for (Index j = border; j < least(border + NEAR, count_); ++j)
          if (groups_[i].owner == left && groups_[j].owner == right &&
              std::abs(excess - (cost_of(i) - cost_of(j))) < std::abs(excess - moved))
            moved = cost_of(give = i) - cost_of(take = j);
      if (moved == 0) continue;
      groups_[give].owner = right, groups_[take].owner = left;
      loads[left] -= moved, loads[right] += moved;
      border = take + 1;
    }
    for (Index thread = 0; thread < threads; ++thread) largest = loads[thread] > largest ? loads[thread] : largest;
    return largest;
  }

  Group* groups_;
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
