"""Training runs: the step, the loop around it, and the files that they leave."""
