"""Keeps a forked process from waiting for threads that it does not have."""

import os

import torch

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def use_one_thread_if_forked() -> None:
    """OpenMP's threads do not survive a fork, and the child's next parallel op, ours or torch's, waits for ever.

    So a function that computes on the CPU first does what a `DataLoader`'s workers do, for the rest of the process.
    """
    if _is_forked and not torch.compiler.is_compiling() and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
