"""A parser for each format of graph file. `data.graph_files` chooses among them."""
