"""Predicts the H100 time of Triton kernels and torch ops from their machine code, without a GPU."""

from benchmarks.gpu_model.estimator import Estimate, Row, UnreliableEstimate, estimate
from benchmarks.gpu_model.recorder import recording
from benchmarks.gpu_model.records import Buffer, Launch, TorchOp
from benchmarks.gpu_model.table import report

__all__ = ["Buffer", "Estimate", "Launch", "Row", "TorchOp", "UnreliableEstimate", "estimate", "recording", "report"]
