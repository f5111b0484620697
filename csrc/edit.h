// The arguments of the exact edit-distance search.
#pragma once

#include <cstdint>

#include "isa.h"

namespace g2n2 {

// Two graphs that are padded to n nodes, as `EditProblems` in ged/problem.py holds them. No cost is negative.
struct EditProblem {
  int size, labels;        // n, and K, the number of g's edge labels
  const double* node;      // [n, n], the cost of sending a node of g to one of h
  const int64_t* g_edges;  // [n, n]: 0 for no edge, or else 1 + the label's place among the K
  const int64_t* h_edges;  // [n, n]: 0 for no edge, or else a label's number
  const double* relabel;   // [n, K, n], the cost when an edge with one of g's labels becomes this edge of h
  double insert, remove;   // an edge
  bool directed;
};

// When a search may end before it has proved a distance.
struct EditLimits {
  double enough;   // a path that costs no more ends the search
  double ceiling;  // paths that cost more are of no interest
  double seconds;
  double work;    // in updates of one variable, which unlike seconds is the same in every run
  double memory;  // bytes for copies of the relaxation, past which they are built again instead
  const volatile uint8_t* stop;
};

// Improves `permutation` [n], and returns a lower bound on the cost of any cheaper path: infinity if there is none.
// The search is compiled once, and `isa` chooses its assignment solver.
double search_edits(const EditProblem& problem, const EditLimits& limits, Isa isa, int64_t* permutation);

}  // namespace g2n2
