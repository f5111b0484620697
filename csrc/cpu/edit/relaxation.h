// The linear relaxation of an edit distance, and a first-order method for it.
//
// A *match* x[i, k] sends node i of g to node k of h, and each node has one match. A *link* z keeps an edge of g as an
// arc of h. It needs a match at both ends, and a match lets each edge at i, and each edge at k, be used once: each
// such limit is a *slot*, Σ z ≤ x. This is the program FORI (D'Ascenzo, Meffert, Mutzel and Rossi, 2025).
//
// The method runs in float32 and only suggests prices for the slots. Any prices give a true bound, in float64.
#pragma once

#include <array>
#include <utility>

#include "costs.h"

namespace g2n2::edit {

class Relaxation {
 public:
  struct Match {
    int row, column;
    double cost;  // less the savings of its links to settled matches
  };

  // Has every match, and is ready after the first `keep`.
  Relaxation(const Pair& pair, const Scaled& costs) : size_(pair.size), constant_(costs.all_edges()) {
    const int n = size_;
    const Arcs &g = pair.g, &h = pair.h;
    matches_.reserve(n * n), owner_.reserve(n * size_t(g.count() + h.count()));
    std::vector<int> first_slot(n * n);
    for (int i = 0; i < n; ++i)
      for (int k = 0; k < n; ++k) {
        matches_.push_back({i, k, costs.node(i, k)});
        first_slot[i * n + k] = int(owner_.size());
        owner_.insert(owner_.end(), g.degree(i) + h.degree(k), i * n + k);
      }
    auto slots_of = [&](int g_arc, int h_arc) {
      const int i = g.tail[g_arc], k = h.tail[h_arc], first = first_slot[i * n + k];
      return std::pair(first + g_arc - g.first[i], first + g.degree(i) + h_arc - h.first[k]);
    };
    links_.reserve(size_t(g.count() / 2) * h.count()), saving_.reserve(links_.capacity());
    for (int a = 0; a < g.count(); ++a)
      for (int b = 0; g.tail[a] < g.head[a] && b < h.count(); ++b)
        if (const double saving = costs.saving(g.tail[a], g.head[a], h.tail[b], h.head[b]); saving > 0) {
          const auto near = slots_of(a, b), far = slots_of(g.reverse[a], h.reverse[b]);
          links_.push_back({near.first, near.second, far.first, far.second});
          saving_.push_back(saving);
        }
    const double mean = std::accumulate(saving_.begin(), saving_.end(), 0.0) / std::max<size_t>(1, links_.size());
    balance_ = float(1.2 * std::max(mean, 1e-6));
    x_.assign(matches_.size(), 1.0f / n), z_.assign(links_.size(), 0);
    price_.assign(owner_.size(), 0), node_price_.assign(2 * n, 0);
  }

  const std::vector<Match>& matches() const { return matches_; }
  const std::vector<float>& shares() const { return x_; }
  size_t variables() const { return x_.size() + z_.size() + price_.size(); }
  size_t bytes() const { return 20 * x_.size() + 28 * z_.size() + 8 * price_.size(); }
  // Whether a match is the only one of its row and its column.
  bool is_settled(int match) const {
    return choices_[matches_[match].row] == 1 && choices_[size_ + matches_[match].column] == 1;
  }

  // Drops the matches that are not `live`. A link to a settled match becomes part of the cost of its other end.
  void keep(const std::vector<char>& live) {
    choices_.assign(2 * size_, 0);
    for (size_t m = 0; m < matches_.size(); ++m)
      choices_[matches_[m].row] += live[m], choices_[size_ + matches_[m].column] += live[m];
    std::vector<int> slot_place(owner_.size()), match_place(matches_.size());
    size_t links = 0, slots = 0, matches = 0;
    for (size_t l = 0; l < links_.size(); ++l) {
      const int near = owner_[links_[l][0]], far = owner_[links_[l][2]];
      if (!live[near] || !live[far]) continue;
      if (is_settled(near) || is_settled(far)) {
        matches_[is_settled(near) ? far : near].cost -= saving_[l];
        continue;
      }
      for (const int slot : links_[l]) slot_place[slot] = 1;
      links_[links] = links_[l], saving_[links] = saving_[l], z_[links++] = z_[l];
    }
    for (size_t m = 0; m < matches_.size(); ++m)
      if (live[m]) match_place[m] = int(matches), matches_[matches] = matches_[m], x_[matches++] = x_[m];
    for (size_t s = 0; s < owner_.size(); ++s)
      if (slot_place[s]) {
        owner_[slots] = match_place[owner_[s]], price_[slots] = price_[s];
        slot_place[s] = int(slots++);
      }
    links_.resize(links), saving_.resize(links), z_.resize(links);
    matches_.resize(matches), x_.resize(matches), owner_.resize(slots), price_.resize(slots);
    for (auto& link : links_)
      for (int& slot : link) slot = slot_place[slot];
  }

  // Over-relaxed primal-dual hybrid gradient steps, until there were `steps` or `must_stop()`. Each variable's step
  // length is the inverse of the number of terms that it meets (Pock and Chambolle, 2011).
  template <class MustStop>
  void iterate(int steps, MustStop must_stop) {
    const size_t matches = x_.size(), links = z_.size(), slots = price_.size(), nodes = node_price_.size();
    std::vector<float> x_rate(matches, 2), slot_rate(slots, 1), gain(matches), load(slots), node_load(nodes);
    std::vector<float> ahead(std::max(matches, links)), cost(matches), saving(saving_.begin(), saving_.end());
    for (size_t s = 0; s < slots; ++s) ++x_rate[owner_[s]];
    for (const auto& link : links_)
      for (const int slot : link) ++slot_rate[slot];
    for (size_t m = 0; m < matches; ++m) x_rate[m] = 1 / (balance_ * x_rate[m]), cost[m] = float(matches_[m].cost);
    for (float& rate : slot_rate) rate = balance_ / rate;
    const float z_rate = 1 / (4 * balance_);
    float *__restrict x = x_.data(), *__restrict z = z_.data(), *__restrict price = price_.data();

    for (int step = 0; step < steps && !must_stop(); ++step) {
      for (size_t l = 0; l < links; ++l) {
        const auto [a, b, c, d] = links_[l];
        ahead[l] = (price[a] + price[b]) + (price[c] + price[d]);
      }
      for (size_t l = 0; l < links; ++l) ahead[l] = descend(z[l], z_rate * (ahead[l] - saving[l]));
      for (size_t l = 0; l < links; ++l) {
        const auto [a, b, c, d] = links_[l];
        const float share = ahead[l];
        load[a] += share, load[b] += share, load[c] += share, load[d] += share;
      }
      for (size_t s = 0; s < slots; ++s) gain[owner_[s]] += price[s];
      for (size_t m = 0; m < matches; ++m) {
        const int row = matches_[m].row, column = size_ + matches_[m].column;
        const float slope = cost[m] - std::exchange(gain[m], 0) + node_price_[row] + node_price_[column];
        const float share = ahead[m] = descend(x[m], x_rate[m] * slope);
        node_load[row] += share, node_load[column] += share;
      }
      for (size_t s = 0; s < slots; ++s) load[s] -= ahead[owner_[s]];
      for (size_t s = 0; s < slots; ++s) descend(price[s], -slot_rate[s] * std::exchange(load[s], 0));
      for (size_t v = 0; v < nodes; ++v)
        node_price_[v] += kStride * balance_ * (std::exchange(node_load[v], 0) - 1) / std::max(1, choices_[v]);
    }
  }

  // Fills `matrix` [n, n] with costs whose least assignment, plus `constant()`, is a lower bound.
  //
  // That holds if the prices of each link's four slots cover its saving. So each saving is split between the link's
  // ends as the prices suggest, and each end's slots get the least prices that cover its parts.
  void bounding_costs(std::vector<double>& matrix) const {
    std::vector<double> price(price_.size()), near_part(links_.size());
    for (size_t l = 0; l < links_.size(); ++l) {
      const auto [a, b, c, d] = links_[l];
      const double lean = (double(price_[a]) + price_[b]) - (double(price_[c]) + price_[d]);
      near_part[l] = (saving_[l] + (std::isfinite(lean) ? lean : 0)) / 2;
      price[a] = std::max(price[a], near_part[l] - price_[b]);
      price[c] = std::max(price[c], saving_[l] - near_part[l] - price_[d]);
    }
    for (size_t l = 0; l < links_.size(); ++l) {
      const auto [a, b, c, d] = links_[l];
      price[b] = std::max(price[b], near_part[l] - price[a]);
      price[d] = std::max(price[d], saving_[l] - near_part[l] - price[c]);
    }
    matrix.assign(size_ * size_, kInf);
    for (const Match& match : matches_) matrix[match.row * size_ + match.column] = match.cost;
    for (size_t s = 0; s < price.size(); ++s) matrix[place(owner_[s])] -= price[s];
  }

  double constant() const { return constant_; }
  int place(int match) const { return matches_[match].row * size_ + matches_[match].column; }

  // Each match's part in the savings that the relaxed solution claims.
  std::vector<float> claimed_savings() const {
    std::vector<float> claimed(matches_.size());
    for (size_t l = 0; l < links_.size(); ++l)
      for (const int end : {0, 2}) claimed[owner_[links_[l][end]]] += z_[l] * float(saving_[l]);
    return claimed;
  }

 private:
  static constexpr float kStride = 1.9f;  // in plain steps. The method converges below 2.

  // Moves a value towards max(0, value - slope), and returns the point twice as far, which the prices respond to.
  static float descend(float& value, float slope) {
    const float ahead = std::fabs(value - slope) - slope;
    // Adding and taking away a small number ends the decay to 0 before values become subnormal, and slow.
    value = (value + kStride / 2 * (ahead - value) + 1e-10f) - 1e-10f;
    return ahead;
  }

  int size_;
  double constant_;
  float balance_;  // of the prices' step lengths over the shares'
  std::vector<Match> matches_;
  std::vector<std::array<int, 4>> links_;  // the slots of g's edge and of h's at one end, then at the other
  std::vector<double> saving_;             // per link
  std::vector<int> owner_;                 // each slot's match
  std::vector<int> choices_;               // [2n], the matches of each row, then of each column
  std::vector<float> x_, z_, price_, node_price_;
};

}  // namespace g2n2::edit
