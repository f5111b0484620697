"""The baseline for exact edit distances: the integer program FORI in SciPy's HiGHS, for finite costs and no loops."""

import itertools

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from g2n2_ext.data.labels import edge_labels, node_labels
from g2n2_ext.ged import EditCosts


def program_distance(g, h, node_label=None, edge_label=None, costs=None):
    """Deletes g and inserts h, less what a matching of nodes and of edges saves."""
    costs = costs or EditCosts()
    g_nodes, h_nodes = node_labels(g, node_label, "g"), node_labels(h, node_label, "h")
    g_edges, h_arcs = edge_labels(g, edge_label, "g"), edge_labels(h, edge_label, "h")
    if not h.is_directed():
        h_arcs |= {(m, k): label for (k, m), label in h_arcs.items()}
    objective, terms, rows, match = [], [], {}, {}

    def add_variable(kind, old, new, constraints):
        insert, delete, _ = costs.of(kind)
        terms.extend((rows.setdefault(name, len(rows)), len(objective), 1) for name in constraints)
        objective.append(costs.substitution(kind, old, new) - insert - delete)

    for i, k in itertools.product(g, h):
        match[i, k] = len(objective)
        add_variable("node", g_nodes[i], h_nodes[k], [("row", i), ("column", k)])
    node_rows = len(rows)
    for (i, j), (k, m) in itertools.product(g_edges, h_arcs):
        back = (k, m) if h.is_directed() else (m, k)
        limits = [(i, k, "g", (i, j)), (j, m, "g", (i, j)), (i, k, "h", (k, m)), (j, m, "h", back)]
        add_variable("edge", g_edges[i, j], h_arcs[k, m], limits)
    terms += [(row, match[name[:2]], -1) for name, row in rows.items() if row >= node_rows]

    row, column, value = np.array(terms, np.int32).T
    constraint = LinearConstraint(coo_array((value, (row, column))), ub=np.arange(len(rows)) < node_rows)
    whole = np.arange(len(objective)) < len(match)
    solved = milp(objective, constraints=constraint, bounds=Bounds(0, 1), integrality=whole, options={"mip_rel_gap": 0})
    deleting = len(g) * costs.node_delete + g.size() * costs.edge_delete
    return deleting + len(h) * costs.node_insert + h.size() * costs.edge_insert + solved.fun
