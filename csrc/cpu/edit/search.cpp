// Branch and bound on the relaxation: depth first, with every match dropped that no better path can hold.
#include <chrono>
#include <optional>

#include "relaxation.h"

namespace g2n2::edit {
namespace {

constexpr double kRounding = 0x1p-48;  // of a sum of costs, as in ged/problem.py
// These were chosen on molecules of 30 to 40 atoms. Halving or doubling one changes the time by a fifth at most.
constexpr int kSteps = 20;  // between two bounds
// A branch is split once its last gain, repeated this often, would not close it, and few matches were dropped.
constexpr double kPatience = 3, kPatienceAtRoot = 20, kGoodDrop = 0.3;

class Search {
 public:
  Search(const EditProblem& problem, const EditLimits& limits, Isa isa, const int64_t* start)
      : pair_(problem), limits_(limits), solve_(G2N2_FOR_ISA(isa, solve_with_prices)), n_(problem.size),
        best_(start, start + n_), upper_(pair_.cost(best_)), row_of_(n_), image_(n_), price_(n_) {}

  double run() {
    for (bool again = true; again && upper_ > 0 && !must_stop(); again = costs_->is_stale(upper_)) {
      costs_.emplace(pair_, upper_, limits_.ceiling);
      Relaxation root(pair_, *costs_);
      root.keep(std::vector<char>(n_ * n_, true));
      if (explore(root, 0) && !costs_->is_stale(upper_)) lower_ = above_ceiling();
    }
    return lower_ < upper_ ? lower_ : kInf;
  }

  const Permutation& best() const { return best_; }

 private:
  bool must_stop() const {
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - started_;
    return upper_ <= limits_.enough || work_ >= limits_.work || *limits_.stop || spent.count() >= limits_.seconds;
  }

  // The least cost that a path can have, if it has at least `bound`.
  double rounded_up(double bound) const {
    const double step = costs_->step();
    if (!step || !(bound < upper_)) return bound;
    return upper_ - step * std::floor((upper_ - bound + upper_ * slack()) / step);
  }

  // Sums of whole costs are exact.
  double slack() const { return costs_->is_whole() && upper_ < 0x1p52 ? 0 : kRounding; }

  double above_ceiling() const {
    const double next = std::nextafter(limits_.ceiling, kInf);
    return costs_->seeks_any_path() ? next : std::max(next, rounded_up(limits_.ceiling + upper_ * kRounding * 2));
  }

  // The greatest scaled cost of a path that is still of interest.
  double target() const {
    if (costs_->seeks_any_path()) return 0;
    const double step = costs_->step(), beaten = std::min(upper_, above_ceiling());
    if (!step) return std::min(upper_ * (1 - kRounding), limits_.ceiling * (1 + kRounding)) / costs_->unit();
    return (beaten - step + upper_ * slack()) / costs_->unit();
  }

  // Solves `matrix_`, and keeps its permutation if that is the best so far.
  bool assign() {
    if (!solve_(matrix_.data(), n_, row_of_.data(), price_.data())) return false;
    for (int k = 0; k < n_; ++k) image_[row_of_[k]] = k;
    if (const double cost = pair_.cost(image_); cost < upper_) upper_ = cost, best_ = image_;
    return true;
  }

  // Tries the permutation nearest to the relaxed solution.
  void round_shares(const Relaxation& relaxation) {
    matrix_.assign(n_ * n_, kInf);
    const std::vector<float>& shares = relaxation.shares();
    for (size_t m = 0; m < shares.size(); ++m) matrix_[relaxation.place(int(m))] = -shares[m];
    assign();
  }

  // A lower bound from the relaxation's present prices. Leaves in `matrix_` what each match costs beyond it.
  //
  // It is the value of a dual solution, less all that rounding can have added, so it rests on no solver's accuracy.
  double certify(const Relaxation& relaxation) {
    relaxation.bounding_costs(matrix_);
    if (!assign()) return kInf;
    double bound = relaxation.constant(), magnitude = bound;
    for (int i = 0; i < n_; ++i) {
      double *row = &matrix_[i * n_], least = kInf, largest = 0;
      for (int k = 0; k < n_; ++k) {
        if (row[k] < kInf) largest = std::max(largest, std::fabs(row[k]));
        least = std::min(least, row[k] += price_[k]);
      }
      for (int k = 0; k < n_; ++k) row[k] -= least;
      bound += least - price_[i];
      magnitude += largest + 2 * std::fabs(price_[i]) + 4;  // a scaled node cost is below 2
    }
    return bound - magnitude * (4 * n_ + 16) * 0x1p-52;
  }

  // Drops the matches that would raise the bound by more than `room`, and returns the share of them.
  //
  // A match takes a column from another row, which needs a new one, and so on around a cycle (Floyd–Warshall).
  double drop_dear_matches(Relaxation& relaxation, double room) {
    const auto& matches = relaxation.matches();
    std::vector<int> open, rank(n_, -1);
    for (size_t m = 0; m < matches.size(); ++m)
      if (const int i = matches[m].row; rank[i] < 0 && !relaxation.is_settled(int(m)))
        rank[i] = int(open.size()), open.push_back(i);
    const int count = int(open.size());
    std::vector<float> path(count * count);  // from a row that has lost its column to the column of another
    for (int a = 0; a < count; ++a)
      for (int b = 0; b < count; ++b)
        path[a * count + b] = a == b ? 0 : float(matrix_[open[a] * n_ + image_[open[b]]]);
    const double float_rounding = 1 - (count + 2) * 0x1p-23;
    for (int via = 0; via < count; ++via) {
      if (via % 32 == 0 && must_stop()) return 0;
      for (int a = 0; a < count; ++a)
        if (const float first = path[a * count + via]; a != via && first * float_rounding <= room)
          for (int b = 0; b < count; ++b)
            path[a * count + b] = std::min(path[a * count + b], first + path[via * count + b]);
    }
    work_ += double(count) * count * count / 8;

    std::vector<char> live(matches.size(), true);
    size_t dropped = 0;
    for (size_t m = 0; m < matches.size(); ++m)
      if (const int i = matches[m].row; rank[i] >= 0) {
        const double around = path[rank[row_of_[matches[m].column]] * count + rank[i]];
        if ((matrix_[relaxation.place(int(m))] + around) * float_rounding > room) live[m] = false, ++dropped;
      }
    const double share = double(dropped) / matches.size();
    if (dropped) relaxation.keep(live);
    return share;
  }

  enum class Outcome { kClosed, kOpen, kStopped };

  // Raises the bound for as long as that promises to close the branch.
  Outcome tighten(Relaxation& relaxation, int depth) {
    double highest = -kInf;
    for (int round = 0;; ++round) {
      if (must_stop() || costs_->is_stale(upper_)) return Outcome::kStopped;
      const int steps = depth || !round ? kSteps : 2 * kSteps;
      relaxation.iterate(steps, [&] { return must_stop(); });
      work_ += double(relaxation.variables()) * (steps + 8) + 8 * n_ * n_;
      round_shares(relaxation);
      const double bound = certify(relaxation), room = target() - bound;
      if (room < 0 || relaxation.matches().size() == size_t(n_)) return Outcome::kClosed;
      if (!depth && !costs_->seeks_any_path())
        lower_ = std::max(lower_, std::min(rounded_up(bound * costs_->unit()), above_ceiling()));
      const double dropped = drop_dear_matches(relaxation, room);
      if ((bound - highest) * (depth ? kPatience : kPatienceAtRoot) <= room && dropped <= kGoodDrop)
        return Outcome::kOpen;
      highest = std::max(highest, bound);
    }
  }

  // The match to branch on, or -1 if all are settled: one that claims much, with a share that is not yet whole.
  // Going by the share alone took three times as long.
  int choose(const Relaxation& relaxation) const {
    const std::vector<float> claimed = relaxation.claimed_savings();
    int chosen = -1;
    float most = 0;
    for (int m = 0; m < int(claimed.size()); ++m) {
      const float share = relaxation.shares()[m];
      const float score = (claimed[m] + 0.01f * share) * std::sqrt(std::max(1e-4f, 1 - share));
      if (!relaxation.is_settled(m) && (chosen < 0 || score > most)) chosen = m, most = score;
    }
    return chosen;
  }

  // Returns whether the branch was searched to its end.
  bool explore(Relaxation& relaxation, int depth) {
    while (true) {
      if (const Outcome outcome = tighten(relaxation, depth); outcome != Outcome::kOpen)
        return outcome == Outcome::kClosed;
      const int chosen = choose(relaxation);
      if (chosen < 0) return true;  // `certify` has priced the one permutation that is left
      const auto& matches = relaxation.matches();
      const int i = matches[chosen].row, k = matches[chosen].column;
      // Once i → k has been searched, sending a twin of i to a twin of k can bring nothing new.
      std::vector<char> with(matches.size()), without(matches.size());
      for (size_t m = 0; m < matches.size(); ++m) {
        const int row = matches[m].row, column = matches[m].column;
        with[m] = (row == i) == (column == k);
        without[m] = pair_.g_twin[row] != pair_.g_twin[i] || pair_.h_twin[column] != pair_.h_twin[k] ||
                     relaxation.is_settled(int(m));
      }
      if (!split(relaxation, with, without, depth + 1)) return false;
    }
  }

  // Searches the matches `with`, and leaves the relaxation at the matches `without`.
  bool split(Relaxation& relaxation, const std::vector<char>& with, const std::vector<char>& without, int depth) {
    const double bytes = double(relaxation.bytes());
    if (held_ + bytes <= limits_.memory) {
      Relaxation branch = relaxation;
      branch.keep(with), relaxation.keep(without);
      held_ += bytes;
      const bool finished = explore(branch, depth);
      held_ -= bytes;
      return finished;
    }
    std::vector<bool> left(n_ * n_);
    for (size_t m = 0; m < without.size(); ++m) left[relaxation.place(int(m))] = without[m];
    relaxation.keep(with);
    if (!explore(relaxation, depth)) return false;
    relaxation = Relaxation(pair_, *costs_);
    relaxation.keep(std::vector<char>(left.begin(), left.end()));
    return true;
  }

  const Pair pair_;
  const EditLimits& limits_;
  bool (*const solve_)(const double*, int, int*, double*);
  const int n_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::optional<Scaled> costs_;
  Permutation best_;
  double upper_, lower_ = 0, work_ = 0, held_ = 0;
  std::vector<int> row_of_;  // these three are the last assignment
  Permutation image_;
  std::vector<double> price_, matrix_;
};

}  // namespace
}  // namespace g2n2::edit

double g2n2::search_edits(const EditProblem& problem, const EditLimits& limits, Isa isa, int64_t* permutation) {
  edit::Search search(problem, limits, isa, permutation);
  const double lower = search.run();
  std::copy(search.best().begin(), search.best().end(), permutation);
  return lower;
}
