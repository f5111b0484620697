"""The launches of each op, forward and backward, written once as jobs on symbols."""
