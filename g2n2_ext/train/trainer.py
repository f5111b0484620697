"""The optimisation steps of an epoch. None of them waits for the device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from g2n2_ext.data import PairBudgetSampler
from g2n2_ext.data.resident import Batch, Extent, Plan
from g2n2_ext.torch_internals import copy_each_, lerp_each_
from g2n2_ext.train.capture import CapturedStep, choose_capacity
from g2n2_ext.train.task import Task

MIN_AVERAGING_RATE = 0.01  # below it, float32 would round small changes of the weights away


class BatchLoss(nn.Module):
    """A task's loss as a module, because DistributedDataParallel hooks `forward`."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: Batch) -> Tensor:
        return self.task.loss(self.model, batch)


class Trainer:
    """Adam on a task's training graphs. The batches of an epoch depend only on the seed and its number.

    Attributes:
        averaged: the model with a moving average of the epoch's weights, which is the one to evaluate and keep.
        captured: the step as a CUDA graph, on a single GPU unless `capture` is false.
    """

    def __init__(self, task: Task, capture: bool = True) -> None:
        data, train, settings, ranks = task.data, task.split.train, task.settings, task.ranks
        self.model, self.data, self.ranks = task.new_model().to(data.device).train(), data, ranks
        self.averaged = copy.deepcopy(self.model).eval().requires_grad_(False)
        self._weights: list[Tensor] = list(self.model.parameters())
        self._averages: list[Tensor] = list(self.averaged.parameters())
        self._loss: nn.Module = BatchLoss(self.model, task)
        if ranks.count > 1:
            self._loss = DistributedDataParallel(self._loss)
        # Each graph weighs the same however full its batch is. DistributedDataParallel divides by the ranks.
        self._loss_scale = ranks.count / min(settings.batch_size, len(train))
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=data.device)

        self.learning_rate = torch.tensor(settings.learning_rate, device=data.device)  # a replay sees changes to it
        self.optimizer = torch.optim.Adam(self._weights, self.learning_rate, fused=True)

        self._train = train
        sizes = torch.from_numpy(data.host_sizes[train])
        self._sampler = PairBudgetSampler(sizes, settings.max_pairs, settings.batch_size, seed=settings.seed)
        self.captured: CapturedStep | None = None
        first = self.plan(0).extents  # also in a resumed run, which must take the same path
        self._averaging_rate = min(max(2 / len(first), MIN_AVERAGING_RATE), 1.0)
        if data.device.type == "cuda" and capture and task.capturable and ranks.count == 1:
            self.captured = CapturedStep(self.update, data, choose_capacity(first))

    def plan(self, epoch: int) -> Plan:
        batches = [self._train[batch] for batch in self._sampler.batches(epoch)]
        width = self.captured.capacity.graphs if self.captured else 1
        return self.data.plan(self.ranks.share(batches, self.data.host_sizes), width)

    def run_epoch(self, epoch: int, on_step: Callable[[int, int], None] | None = None) -> Tensor:
        """The mean training loss, still on the device. `on_step` hears how many steps of how many are done."""
        plan = self.plan(epoch)
        self._loss_sum.zero_()
        with torch.no_grad():
            copy_each_(self._averages, self._weights)
        for done, (graphs, extent) in enumerate(zip(*plan, strict=True), 1):
            self.step(graphs, extent)
            if on_step:
                on_step(done, len(plan.extents))
        return self.ranks.sum_(self._loss_sum) / len(self._train)

    def step(self, graphs: Tensor, extent: Extent) -> None:
        """Train on one row of a plan."""
        if self.captured and extent.fits(self.captured.capacity):
            self.captured(graphs)
        else:
            self.update(self.data.collate(graphs, extent))

    def update(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        loss = self._loss(batch)
        (loss * self._loss_scale).backward()
        if self.captured:  # fused Adam does the same either way, but refuses or warns if the flag does not match
            self.optimizer.param_groups[0]["capturable"] = torch.cuda.is_current_stream_capturing()
        self.optimizer.step()
        with torch.no_grad():
            self._loss_sum += loss
            lerp_each_(self._averages, self._weights, self._averaging_rate)

    def state(self) -> dict[str, Any]:
        """A copy, on the CPU, of what the next epoch starts from."""
        moments = self.optimizer.state_dict()["state"]
        return {"weights": host_copy(self.model.state_dict()), "adam": {k: host_copy(v) for k, v in moments.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from `state`, which may come from another kind of device. Call it before the first step."""
        self.model.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": copy.deepcopy(state["adam"])})
        self.optimizer.param_groups[0]["lr"] = self.learning_rate  # loading replaced it with a copy


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
