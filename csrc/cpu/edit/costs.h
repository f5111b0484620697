// What the search knows about one pair of graphs: neighbours, interchangeable nodes, and the cost of a permutation.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "assignment.h"
#include "edit.h"

namespace g2n2::edit {

using Permutation = std::vector<int>;

// Nodes that an edge joins, in either direction, are neighbours. Each has an arc to the other.
struct Arcs {
  Arcs(const int64_t* edges, int size) {
    for (int i = 0; i < size; ++i) {
      first.push_back(int(head.size()));
      for (int j = 0; j < size; ++j)
        if (edges[i * size + j] || edges[j * size + i]) tail.push_back(i), head.push_back(j);
    }
    first.push_back(count());
    std::vector<int> next = first;
    for (int arc = 0; arc < count(); ++arc) reverse.push_back(next[head[arc]]++);
  }

  int count() const { return int(head.size()); }
  int degree(int node) const { return first[node + 1] - first[node]; }

  std::vector<int> first;                // [n + 1], each node's first arc
  std::vector<int> tail, head, reverse;  // per arc
};

// [n], the first node that each node can change places with at no cost. Padding nodes are such twins.
// `node` is read at [node of this graph · stride + node of the other · other_stride].
inline std::vector<int> find_twins(const int64_t* edges, const double* node, int size, int stride, int other_stride) {
  auto are_twins = [&](int i, int j) {
    for (int l = 0; l < size; ++l) {
      const int swapped = l == i ? j : l == j ? i : l;
      if (edges[i * size + l] != edges[j * size + swapped] || edges[l * size + i] != edges[swapped * size + j] ||
          node[i * stride + l * other_stride] != node[j * stride + l * other_stride])
        return false;
    }
    return true;
  };
  std::vector<int> twin(size);
  for (int i = 0; i < size; ++i)
    while (twin[i] < i && (twin[twin[i]] != twin[i] || !are_twins(twin[i], i))) ++twin[i];
  return twin;
}

// The problem's true costs.
struct Pair : EditProblem {
  explicit Pair(const EditProblem& problem)
      : EditProblem(problem),
        g(g_edges, size),
        h(h_edges, size),
        g_twin(find_twins(g_edges, node, size, size, 1)),
        h_twin(find_twins(h_edges, node, size, 1, size)),
        g_count(count_edges(g_edges)),
        h_count(count_edges(h_edges)),
        used_labels(int(*std::max_element(g_edges, g_edges + size * size))) {}

  // The cost of turning g's edge i → j into h's edge k → m, or -1 if either is missing.
  double keeping(int i, int j, int k, int m) const {
    const int64_t label = g_edges[i * size + j];
    return label && h_edges[k * size + m] ? relabel[(k * int64_t(labels) + label - 1) * size + m] : -1;
  }

  // A sum of terms of one sign, so that a huge cost that is not paid hides no small one.
  double cost(const Permutation& image) const {
    double sum = 0;
    int kept = 0;
    for (int i = 0; i < size; ++i) sum += node[i * size + image[i]];
    for (int arc = 0; arc < g.count(); ++arc) {
      const int i = g.tail[arc], j = g.head[arc];
      if (!directed && i > j) continue;
      if (const double price = keeping(i, j, image[i], image[j]); price >= 0) sum += price, ++kept;
    }
    return sum + (kept < g_count ? (g_count - kept) * remove : 0) + (kept < h_count ? (h_count - kept) * insert : 0);
  }

  const Arcs g, h;
  const std::vector<int> g_twin, h_twin;
  const int g_count, h_count;  // edges
  const int used_labels;       // of the K, which is the most in a batch

 private:
  int count_edges(const int64_t* edges) const {
    return int(size * size - std::count(edges, edges + size * size, 0)) / (directed ? 1 : 2);
  }
};

// The costs that the relaxation sees, which lie between 0 and 2.
//
// A path with an edit dearer than the best known path is no better, so no cost need exceed `upper`. While no finite
// path is known, an edit costs 1 if it is forbidden or above the ceiling, and 0 otherwise.
class Scaled {
 public:
  Scaled(const Pair& pair, double upper, double ceiling) : pair_(pair), cap_(upper), ceiling_(ceiling) {
    each_cost([&](double cost) { largest_ = std::max(largest_, capped(cost)); });
    unit_ = largest_ > 0 ? std::ldexp(1.0, std::ilogb(largest_)) : 1;
    step_ = seeks_any_path() ? 1 : find_step();
  }

  bool seeks_any_path() const { return cap_ == kInf; }
  // Whether a better path has made the cap much too high.
  bool is_stale(double upper) const { return seeks_any_path() ? upper < kInf : 4 * upper < largest_; }
  bool is_whole() const { return is_whole_; }
  double unit() const { return unit_; }
  // The costs of any two permutations differ by a multiple of this, in true units. 0 if there is no such number.
  double step() const { return step_; }

  double node(int i, int k) const { return scaled(pair_.node[i * pair_.size + k]); }
  // Deleting all of g's edges, and inserting all of h's.
  double all_edges() const { return pair_.g_count * scaled(pair_.remove) + pair_.h_count * scaled(pair_.insert); }

  // What is saved of that when i goes to k and j to m.
  double saving(int i, int j, int k, int m) const {
    return saving_at(pair_.keeping(i, j, k, m)) + (pair_.directed ? saving_at(pair_.keeping(j, i, m, k)) : 0);
  }

 private:
  double capped(double cost) const { return seeks_any_path() ? cost == kInf || cost > ceiling_ : std::min(cost, cap_); }
  double scaled(double cost) const { return capped(cost) / unit_; }

  double saving_at(double price) const {
    return price < 0 ? 0 : std::max(0.0, scaled(pair_.remove) + scaled(pair_.insert) - scaled(price));
  }

  template <class Visit>
  void each_relabelling(Visit visit) const {
    const int n = pair_.size;
    for (int arc = 0; arc < pair_.h.count(); ++arc)
      if (const int k = pair_.h.tail[arc], m = pair_.h.head[arc]; pair_.h_edges[k * n + m])
        for (int label = 0; label < pair_.used_labels; ++label)
          visit(pair_.relabel[(k * int64_t(pair_.labels) + label) * n + m]);
  }

  template <class Visit>
  void each_cost(Visit visit) const {
    std::for_each(pair_.node, pair_.node + pair_.size * pair_.size, visit);
    each_relabelling(visit);
    visit(pair_.insert), visit(pair_.remove);
  }

  // Whole costs count as they are. Others count if they are, to float64's rounding, short decimals or simple fractions.
  double find_step() {
    constexpr double kDenominator = 1024.0 * 9 * 15625 * 7;
    for (const double denominator : {1.0, kDenominator}) {
      bool fits = true;
      each_cost([&](double cost) {
        const double count = capped(cost) * denominator, slack = denominator == 1 ? 0 : count * 0x1p-50;
        fits = fits && count < 0x1p52 && std::fabs(count - double(int64_t(count + 0.5))) <= slack;
      });
      if (!fits) continue;
      is_whole_ = denominator == 1;
      auto whole = [&](double cost) { return int64_t(capped(cost) * denominator + 0.5); };
      int64_t step = 0;
      auto divide = [&](int64_t difference) {
        if (difference && difference != step && difference != -step) step = std::gcd(step, difference);
      };
      // Every permutation pays alike for what a whole row or column of the node costs has in common.
      const double* node = pair_.node;
      for (int i = 1, n = pair_.size; i < n; ++i)
        for (int k = 1; k < n; ++k)
          divide(whole(node[i * n + k]) - whole(node[i * n]) - whole(node[k]) + whole(node[0]));
      const int64_t replace = whole(pair_.insert) + whole(pair_.remove);
      each_relabelling([&](double cost) { divide(std::max<int64_t>(0, replace - whole(cost))); });
      return step ? step / denominator : cap_;  // without a difference, all permutations cost the same
    }
    return 0;
  }

  const Pair& pair_;
  double cap_, ceiling_, largest_ = 0, unit_, step_;
  bool is_whole_ = false;
};

}  // namespace g2n2::edit
