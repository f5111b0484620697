"""Learning a filter from one signal on a grid: its data, models, task and pictures."""
