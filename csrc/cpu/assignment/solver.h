// Shortest augmenting paths on one matrix, with float64 duals.
//
// A column has a price, and a row pays cost + price for it. A matched row pays the least it can, so its edge is tight.
// Rows first take their cheapest column if it is free; each remaining row then searches for the nearest free column.
// On long rows, bids shorten the searches.
//
// A rectangle's unused columns must be its cheapest, which an auction's prices do not ensure. So from an auction on, a
// spare row of zeros holds cols - rows columns. That makes the problem square, and any prices a right start.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "assignment.h"
#include "state.h"

namespace g2n2::G2N2_ISA {
namespace {

constexpr int kMostInRegisters = kLanes == 8 ? 6 : 4;  // vectors to a row

// Minimises sign · cost over 1 ≤ rows ≤ cols. `Vectors` is the length of a row that fits in registers, or 0.
template <class T, int Vectors>
class Solver {
 public:
  Solver(const T* cost, int64_t stride, int rows, int cols, double sign, const State& state)
      : cost_(cost), stride_(stride), rows_(rows), cols_(cols), factor_(sign), s_(state) {}

  // Sums the chosen entries into `total`.
  G2N2_INLINE Status solve(double& total) {
    if (const Status status = start()) return status;
    if (!(Vectors ? match_short_rows() : match_long_rows())) return kInfeasible;
    double sum = 0;
    each_matched([&](int j) { sum += row(s_.row_of[j])[j] * factor_; });
    total = sum / factor_ + 0.0;  // never -0
    return kSolved;
  }

 private:
  struct Pick {
    int column;
    bool is_free;
    double distance;
  };

  G2N2_INLINE int vectors() const { return Vectors ? Vectors : vectors_for(cols_); }
  G2N2_INLINE int blocks() const { return Vectors ? 1 : (cols_ + kBlock - 1) / kBlock; }
  G2N2_INLINE int tail() const { return cols_ - (vectors() - 1) * kLanes; }
  G2N2_INLINE const T* row(int i) const { return cost_ + i * stride_; }
  G2N2_INLINE bool is_spare(int i) const { return !Vectors && i == rows_; }
  G2N2_INLINE static Doubles* lanes(double* array) { return reinterpret_cast<Doubles*>(array); }

  G2N2_INLINE uint64_t columns_in(int block) const { return ~uint64_t(0) >> std::max(0, (block + 1) * kBlock - cols_); }

  template <class Visit>
  G2N2_INLINE void each_matched(Visit visit) const {
    for (int b = 0; b < blocks(); ++b)
      for (uint64_t bits = columns_in(b) ^ s_.free[b]; bits; bits &= bits - 1) visit(b * kBlock + __builtin_ctzll(bits));
  }

  // Calls visit(k, vector k of the row) for first ≤ k < end.
  template <class Visit>
  G2N2_INLINE void along(const T* entries, int first, int end, Visit visit) const {
    const int whole = std::min(end, vectors() - 1);
#pragma GCC unroll 8
    for (int k = first; k < whole; ++k) visit(k, load(entries + k * kLanes));
    if (whole < end) visit(whole, load_first(entries + whole * kLanes, tail()));
  }

  // Sets prices to the column minima, and returns whether every entry is finite and far from overflow.
  G2N2_INLINE bool find_minima() {
    const Doubles factor = splat(factor_);
    Doubles in_registers[Vectors + 1], squares[4] = {};
    Doubles* minima = Vectors ? in_registers : lanes(s_.price);
    for (int k = 0; k < vectors(); ++k) minima[k] = splat(kInf);
    int i = 0;
    if constexpr (!Vectors)
      for (; i + 4 <= rows_; i += 4) {
        const T* entries = row(i);
        auto four_rows = [&](int k, auto read) {
          Doubles lowest = minima[k];
#pragma GCC unroll 4
          for (int r = 0; r < 4; ++r) {
            const Doubles c = read(entries + r * stride_ + k * kLanes);
            squares[r] += c * c;
            lowest = lesser(lowest, c * factor);
          }
          minima[k] = lowest;
        };
        for (int k = 0; k < vectors() - 1; ++k) four_rows(k, [](const T* at) { return load(at); });
        four_rows(vectors() - 1, [&](const T* at) { return load_first(at, tail()); });
      }
    for (; i < rows_; ++i)
      along(row(i), 0, vectors(), [&](int k, Doubles c) {
        squares[Vectors ? k % 4 : 0] += c * c;
        minima[k] = lesser(minima[k], c * factor);
      });
    // Columns that stay free must be the cheapest, so only a square problem may start from its minima.
    for (int k = 0; k < vectors(); ++k) {
      const Doubles price = rows_ == cols_ ? -minima[k] : Doubles{};
      lanes(s_.price)[k] = kLaneNumbers < cols_ - k * kLanes ? price : splat(kInf);
    }
    return at_most(squares[0] + squares[1] + squares[2] + squares[3], splat(kHuge)) == (1u << kLanes) - 1;
  }

  // The closer look at a matrix that holds an infinite, huge or NaN entry.
  Status inspect() {
    const Doubles sign = splat(factor_);
    Longs invalid = {};
    Doubles minus_largest = {};
    for (int i = 0; i < rows_; ++i)
      along(row(i), 0, vectors(), [&](int, Doubles c) {
        invalid = c * sign > -kInf ? invalid : Longs{} + 1;
        minus_largest = lesser(lesser(c, -c) + c * 0.0, minus_largest);  // inf becomes NaN, which is passed over
      });
    for (int lane = 0; lane < kLanes; ++lane)
      if (invalid[lane]) return kInvalid;
    if (least(minus_largest)[0] < -kHuge) {
      factor_ *= kShrink;
      for (int j = 0; j < cols_; ++j) s_.price[j] *= kShrink;
    }
    return std::find(s_.price, s_.price + cols_, -kInf) == s_.price + cols_ ? kSolved : kInfeasible;
  }

  G2N2_INLINE Status start() { return find_minima() ? kSolved : inspect(); }

  G2N2_INLINE bool match_short_rows() {
    for (int k = 0, waiting = match_cheapest(); k < waiting; ++k)
      if (!search_in_registers(s_.waiting[k])) return false;
    return true;
  }

  bool match_long_rows() {
    for (bool may_auction = true;; may_auction = false) {
      const double floor = may_auction && rows_ == cols_ ? 0 : -kInf;  // the column minima leave no cost below 0
      const int waiting = outbid(match_cheapest(floor));
      int k = 0;
      for (int64_t scans = 0; k < waiting; ++k) {
        const int64_t length = search(s_.waiting[k]);
        if (!length) return false;
        scans += length;
        s_.lookout.spend(length * cols_);
        // Searches get longer, so a forecast past 8 scans a row is several times the 25 or so that an auction takes.
        // A rectangle's grow more slowly, since it never runs out of free columns.
        const int too_many = (rows_ == cols_ ? 8 : 16) * rows_;
        if (may_auction && scans > 3 * rows_ && scans / (k + 1) * (waiting - k - 1) > too_many) break;
      }
      if (k == waiting) break;
      auction();
    }
    for (int j = 0; has_spare_row_ && j < cols_; ++j)
      if (is_spare(s_.row_of[j])) s_.row_of[j] = -1, s_.free[j / kBlock] |= uint64_t(1) << j % kBlock;
    return true;
  }

  // Sets each vector k of distances to update(k, entries of the row), and picks the nearest column, a free one if
  // there is a tie. No column can be nearer than `floor`, so a free one that is as near ends the pass.
  template <class Update>
  G2N2_INLINE Pick sweep(const T* entries, double floor, int first_block, Update update) const {
    Doubles* distance = lanes(s_.distance);
    auto within = [&](int block, Doubles limit) {
      uint64_t bits = 0;
#pragma GCC unroll 8
      for (int k = 0; k < kBlockVectors; ++k) bits |= at_most(distance[block * kBlockVectors + k], limit) << k * kLanes;
      return bits;
    };
    Doubles nearest = splat(kInf);
    for (int step = 0, block = first_block; step < blocks(); ++step, block = block + 1 < blocks() ? block + 1 : 0) {
      Doubles lowest = splat(kInf);
      auto visit = [&](int k, Doubles c) { lowest = lesser(lowest, distance[k] = update(k, c)); };
      const int first = block * kBlockVectors;
      if (block + 1 < blocks()) {
#pragma GCC unroll 8
        for (int k = 0; k < kBlockVectors; ++k) visit(first + k, load(entries + (first + k) * kLanes));
      } else {
        along(entries, first, vectors(), visit);
      }
      if (at_most(lowest, splat(floor)) && s_.free[block])
        if (const uint64_t open = within(block, splat(floor)) & s_.free[block])
          return {block * kBlock + __builtin_ctzll(open), true, floor};
      s_.block_least[block] = lowest;
      nearest = lesser(nearest, lowest);
    }
    nearest = least(nearest);
    int column = 0;
    for (int base = 0; base < blocks(); base += 64) {
      uint64_t holders = 0;
      for (int b = 0; b < std::min(64, blocks() - base); ++b)
        holders |= uint64_t(at_most(s_.block_least[base + b], nearest) != 0) << b;
      for (; holders; holders &= holders - 1) {
        const int block = base + __builtin_ctzll(holders);
        const uint64_t ties = within(block, nearest), open = ties & s_.free[block];
        if (open) return {block * kBlock + __builtin_ctzll(open), true, nearest[0]};
        column = block * kBlock + __builtin_ctzll(ties);
      }
    }
    return {column, false, nearest[0]};
  }

  // The least of a row that is held in registers, and a bit for each column that has it.
  G2N2_INLINE static uint64_t nearest_columns(const Doubles* distance, Doubles& nearest) {
    Doubles even = distance[0], odd = distance[Vectors > 1];
    for (int k = 2; k < Vectors; ++k) (k % 2 ? odd : even) = lesser(k % 2 ? odd : even, distance[k]);
    nearest = least(Vectors > 1 ? lesser(even, odd) : even);
    uint64_t ties = 0;
    for (int k = 0; k < Vectors; ++k) ties |= at_most(distance[k], nearest) << k * kLanes;
    return ties;
  }

  // Gives each row its cheapest column if that is free. Returns how many rows are left waiting.
  G2N2_INLINE int match_cheapest(double floor = -kInf) {
    const Doubles factor = splat(factor_), *price = lanes(s_.price);
    unmatch_all();
    int waiting = 0;
    if constexpr (Vectors) {
      uint64_t free = s_.free[0];
      for (int i = 0; i < rows_; ++i) {
        Doubles distance[Vectors], nearest;
        along(row(i), 0, Vectors, [&](int k, Doubles c) { distance[k] = c * factor + price[k]; });
        const uint64_t open = nearest_columns(distance, nearest) & free & -uint64_t(nearest[0] < kInf);
        const int j = __builtin_ctzll(open | uint64_t(1) << 63);  // column 63 does not exist, and saves a branch
        s_.row_of[j] = i, s_.paid[j] = nearest[0];
        free ^= open & -open;
        s_.waiting[waiting] = i;
        waiting += !open;
      }
      s_.free[0] = free;
    } else {
      std::fill(s_.distance + cols_, s_.distance + blocks() * kBlock, kInf);
      if (has_spare_row_) fill_spare_row();
      s_.lookout.spend(int64_t(rows_) * cols_);
      for (int i = 0, open_block = 0; i < rows_; ++i) {
        while (!s_.free[open_block]) ++open_block;
        const Pick pick = sweep(row(i), floor, open_block, [&](int k, Doubles c) { return c * factor + price[k]; });
        if (pick.is_free && pick.distance < kInf) {
          take(pick.column);
          assign(pick.column, i);
        } else {
          s_.waiting[waiting++] = i;
        }
      }
    }
    return waiting;
  }

  // Row i's cheapest column, and in `margin` how much more its next one costs.
  Pick two_cheapest(int i, double& margin) const {
    const Doubles factor = splat(factor_), *price = lanes(s_.price);
    return two_least(row(i), margin, [&](int k, Doubles c) { return c * factor + price[k]; });
  }

  template <class Offer>
  G2N2_INLINE Pick two_least(const T* entries, double& margin, Offer offer) const {
    s_.lookout.spend(cols_);
    const Pick pick = sweep(entries, -kInf, 0, offer);
    const int block = pick.column / kBlock;
    Doubles next = s_.block_least[block] = splat(kInf);
    for (int k = block * kBlockVectors; k < (block + 1) * kBlockVectors; ++k)
      next = lesser(next, kLaneNumbers == pick.column - k * kLanes ? splat(kInf) : lanes(s_.distance)[k]);
    for (int b = 0; b < blocks(); ++b) next = lesser(next, s_.block_least[b]);
    margin = least(next)[0] - pick.distance;
    return pick;
  }

  // A waiting row may take its cheapest column from another by raising the price by its margin, which shortens the
  // searches. Near-ties would make such bids endless, so they have a budget. Returns how many rows still wait.
  int outbid(int waiting) {
    if (!waiting) return 0;
    double limit = 0;  // a margin far above the entries in use leads to a gate, and would round the prices' digits away
    each_matched([&](int j) { limit += std::fabs(s_.price[j]) + std::fabs(s_.paid[j]); });
    limit *= 16.0 / rows_;
    for (int budget = 2 * rows_, k = 0, tried = 0; budget && tried < waiting; --budget) {
      k = k + 1 < waiting ? k + 1 : tried;  // waiting[:tried] are left to the searches
      double margin;
      const Pick pick = two_cheapest(s_.waiting[k], margin);
      const bool raises = margin > 0 && margin <= limit && !is_spare(s_.row_of[pick.column]);
      if (!(pick.distance < kInf && (raises || pick.is_free))) {
        std::swap(s_.waiting[k], s_.waiting[tried++]);
        continue;
      }
      const int loser = s_.row_of[pick.column];
      if (raises) s_.price[pick.column] += margin;
      assign(pick.column, s_.waiting[k]);
      if (pick.is_free) take(pick.column);
      s_.waiting[k] = pick.is_free ? s_.waiting[--waiting] : loser;
    }
    return waiting;
  }

  // Gives the spare row the cheapest columns while all are free, and raises them to one price, which becomes 0.
  // `paid` becomes infinite at those columns and 0 at the others, for `bid_for_spare_row`.
  void choose_spare_columns() {
    int* order = s_.waiting;
    const int spare = cols_ - rows_;
    std::iota(order, order + cols_, 0);
    std::nth_element(order, order + spare - 1, order + cols_, [&](int a, int b) { return s_.price[a] < s_.price[b]; });
    const double level = s_.price[order[spare - 1]];
    std::fill_n(s_.paid, vectors() * kLanes, 0.0);
    for (int j = 0; j < cols_; ++j) s_.price[j] = std::max(s_.price[j] - level, 0.0);
    for (int k = 0; k < spare; ++k) take(order[k]), s_.row_of[order[k]] = rows_, s_.paid[order[k]] = kInf;
  }

  void fill_spare_row() {
    choose_spare_columns();
    std::fill_n(s_.paid, cols_, 0.0);
  }

  // The spare row has lost a column, and takes the cheapest of those that it lacks. All that it holds then rise to
  // just above the next cheapest. Returns the row that lost the column, or -1.
  int bid_for_spare_row(int lost, double most_margin, double increment) {
    Doubles *price = lanes(s_.price), *held = lanes(s_.paid);
    s_.paid[lost] = 0;
    double margin;
    const Pick pick = two_least(row(0), margin, [&](int k, Doubles) { return held[k] + price[k]; });
    s_.paid[pick.column] = kInf;
    const Doubles level = splat(pick.distance + std::min(margin, most_margin) + increment);
    for (int k = 0; k < vectors(); ++k) price[k] = held[k] > 0 ? level : price[k];
    if (pick.is_free) take(pick.column);
    return std::exchange(s_.row_of[pick.column], rows_);
  }

  // Brings the prices near their final values, by an auction with ever smaller increments. Any
  // prices are a right start, so nothing depends on how it ends. Increments are powers of two, to keep integers exact,
  // and follow the prices found so far, since the costs' own range may be that of an unused gate.
  void auction() {
    const auto [lowest, highest] = std::minmax_element(s_.price, s_.price + cols_);
    if (!(*highest > *lowest)) return;
    const double first = std::ldexp(16.0, std::ilogb(*highest - *lowest));
    has_spare_row_ = rows_ < cols_;
    for (double increment = first; increment > first / rows_ / rows_ * 16; increment /= 4) {
      unmatch_all();
      if (has_spare_row_) choose_spare_columns();
      for (int i = 0; i < rows_; ++i) s_.waiting[i] = i;
      for (int waiting = rows_, k = 0, budget = 16 * rows_; budget && waiting > rows_ / 32; --budget) {
        k = k + 1 < waiting ? k + 1 : 0;
        double margin;
        const Pick pick = two_cheapest(s_.waiting[k], margin);
        if (pick.distance == kInf) return;
        s_.price[pick.column] += std::min(margin, first) + increment;
        int loser = std::exchange(s_.row_of[pick.column], s_.waiting[k]);
        if (pick.is_free) take(pick.column);
        if (is_spare(loser)) loser = bid_for_spare_row(pick.column, first, increment);
        s_.waiting[k] = loser < 0 ? s_.waiting[--waiting] : loser;
      }
    }
    // Lower each price until some row finds the column cheapest, as the column minima did at the start.
    const Doubles factor = splat(factor_);
    Doubles* lowered = lanes(s_.paid);
    if (has_spare_row_) unmatch_all(), choose_spare_columns();
    std::fill_n(lowered, vectors(), splat(has_spare_row_ ? 0 : kInf));
    for (int i = 0; i < rows_; ++i) {
      double margin;
      const double paid = two_cheapest(i, margin).distance;
      along(row(i), 0, vectors(), [&](int k, Doubles c) { lowered[k] = lesser(c * factor - paid, lowered[k]); });
    }
    for (int j = 0; j < cols_; ++j) s_.price[j] = -s_.paid[j];
  }

  G2N2_INLINE void unmatch_all() {
    std::fill_n(s_.row_of, Vectors ? Vectors * kLanes : cols_, -1);
    for (int b = 0; b < blocks(); ++b) s_.free[b] = columns_in(b);
  }

  G2N2_INLINE void take(int j) { s_.free[j / kBlock] ^= uint64_t(1) << j % kBlock; }

  G2N2_INLINE void assign(int j, int i) {
    s_.row_of[j] = i;
    s_.paid[j] = (is_spare(i) ? 0 : row(i)[j]) * factor_ + s_.price[j];
  }

  G2N2_INLINE void augment(int root, int j) {
    take(j);
    for (int before; (before = s_.previous[j]) >= 0; j = before) assign(j, s_.row_of[before]);
    assign(j, root);
  }

  // Dijkstra's search from a waiting row. A settled column gets an infinite price, so that no path returns to it.
  G2N2_INLINE bool search_in_registers(int root) {
    constexpr int N = Vectors ? Vectors : 1;
    const Doubles factor = splat(factor_), infinite = splat(kInf);
    const uint64_t free = s_.free[0];
    Doubles price[N], distance[N], settled_at[N], nearest, offset = {};
    Longs previous[N];
    for (int k = 0; k < N; ++k)
      price[k] = lanes(s_.price)[k], distance[k] = settled_at[k] = infinite, previous[k] = Longs{};
    uint64_t ties;
    for (int64_t i = root, j = -1;;) {
      along(row(i), 0, N, [&](int k, Doubles c) {
        const Doubles through = (c * factor + price[k]) + offset;
        previous[k] = through < distance[k] ? Longs{} + j : previous[k];
        distance[k] = lesser(through, distance[k]);
      });
      ties = nearest_columns(distance, nearest);
      if (ties & free) break;  // also when nothing is in reach, as every column then ties
      j = __builtin_ctzll(ties);
      i = s_.row_of[j];
      offset = nearest - s_.paid[j];
      for (int k = 0; k < N; ++k) {
        const Longs here = kLaneNumbers + k * kLanes == j;
        settled_at[k] = here ? nearest : settled_at[k];
        price[k] = here ? infinite : price[k];
        distance[k] = here ? infinite : distance[k];
      }
    }
    if (nearest[0] == kInf) return false;
    for (int k = 0; k < N; ++k) {
      const Doubles rise = nearest - lesser(settled_at[k], nearest);
      lanes(s_.price)[k] += rise;
      lanes(s_.paid)[k] += rise;
      reinterpret_cast<Longs*>(s_.previous)[k] = previous[k];
    }
    augment(root, __builtin_ctzll(ties & free));
    return true;
  }

  // The same search for long rows. Returns how many rows it read, or 0 if no free column is in reach.
  int search(int root) {
    const Doubles factor = splat(factor_);
    Doubles *price = lanes(s_.price), *distance = lanes(s_.distance);
    Longs* previous = reinterpret_cast<Longs*>(s_.previous);
    Pick pick = sweep(row(root), -kInf, 0, [&](int k, Doubles c) {
      previous[k] = Longs{} - 1;
      return c * factor + price[k];
    });
    int settled = 0, scans = 1;
    for (; !pick.is_free; ++scans) {  // when nothing is in reach, every column ties and a free one is picked
      const int j = pick.column;
      const Doubles offset = splat(pick.distance - s_.paid[j]);
      auto relax = [&](int k, Doubles offer) {
        const Doubles through = offer + offset;
        previous[k] = through < distance[k] ? Longs{} + j : previous[k];
        return lesser(through, distance[k]);
      };
      if (is_spare(s_.row_of[j])) {  // all its columns have one price, so they are equally near
        for (int other = 0; other < cols_; ++other)
          if (is_spare(s_.row_of[other])) {
            s_.settled[settled++] = {other, s_.price[other], pick.distance};
            s_.price[other] = s_.distance[other] = kInf;
          }
        pick = sweep(row(root), pick.distance, 0, [&](int k, Doubles) { return relax(k, price[k]); });
        continue;
      }
      s_.settled[settled++] = {j, s_.price[j], pick.distance};
      const Longs here = kLaneNumbers == j % kLanes;  // whole vectors are stored, so that the next loads do not stall
      price[j / kLanes] = here ? splat(kInf) : price[j / kLanes];
      distance[j / kLanes] = here ? splat(kInf) : distance[j / kLanes];
      pick = sweep(row(s_.row_of[j]), pick.distance, 0, [&](int k, Doubles c) {
        return relax(k, c * factor + price[k]);
      });
    }
    if (pick.distance == kInf) return 0;
    for (int k = 0; k < settled; ++k) {
      const auto [j, old_price, settled_at] = s_.settled[k];
      s_.price[j] = old_price + (pick.distance - settled_at);
      s_.paid[j] += pick.distance - settled_at;
    }
    augment(root, pick.column);
    return scans;
  }

  const T* cost_;
  int64_t stride_;
  int rows_, cols_;
  double factor_;
  bool has_spare_row_ = false;
  const State s_;
};

// Fills state.row_of and `total` for a matrix with 1 ≤ rows ≤ cols. `sign` is -1 to maximise.
template <class T, int Vectors = 1>
Status solve(const T* cost, int64_t stride, int rows, int cols, double sign, const State& state, double& total) {
  if constexpr (Vectors > kMostInRegisters) return Solver<T, 0>(cost, stride, rows, cols, sign, state).solve(total);
  else if (cols <= Vectors * kLanes) return Solver<T, Vectors>(cost, stride, rows, cols, sign, state).solve(total);
  else return solve<T, Vectors + 1>(cost, stride, rows, cols, sign, state, total);
}

}  // namespace
}  // namespace g2n2::G2N2_ISA
