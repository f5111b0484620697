"""`make gpu-check`: measure, prove and compare the GPU code, each within a few minutes."""
