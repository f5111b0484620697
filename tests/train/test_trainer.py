import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from g2n2_ext import PairLayout
from g2n2_ext.data import Encoding, Split
from g2n2_ext.data.resident import Extent
from g2n2_ext.grammar import load_grammar
from g2n2_ext.train.capture import choose_capacity
from g2n2_ext.train.evaluation import model_outputs
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.settings import Settings
from g2n2_ext.train.task import Task
from g2n2_ext.train.trainer import Trainer
from tests.graph_sets import LOOPBACK, random_graphs

MODELS = {
    "g2n2": {},
    "ppgn": {"model": "ppgn"},
    "gcn": {"model": "grammar", "grammar": load_grammar("gcn").to_text()},
}
SKEWED = [2, 3, 20, 1, 0, 4, 3, 19, 2, 5, 3]


def make_trainer(sizes, ranks, capture=True, regression=True, **options):
    graphs, every = random_graphs(sizes, regression=regression, positions=True), np.arange(len(sizes))
    settings = Settings(**{"layers": 2, "width": 16, "head": (8,), "batch_size": 4} | options)
    return Trainer(Task(graphs, Split(every, every, every), settings, ranks), capture)


def gradients_of_each_step(trainer):
    trainer.learning_rate.zero_()  # Adam would blow rounding differences up
    gradients = []
    for graphs, extent in zip(*trainer.plan(0), strict=True):
        trainer.step(graphs, extent)
        gradients.append(torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()]))
    return torch.stack(gradients)


def skewed_run(ranks, model):
    trainer = make_trainer(SKEWED, ranks, max_pairs=100, **MODELS[model])  # a large graph is alone: a rank is idle
    gradients = gradients_of_each_step(trainer)
    outputs = model_outputs(trainer.model, trainer.data, np.arange(len(SKEWED)), Settings(max_pairs=100), ranks)
    return gradients, outputs, trainer.run_epoch(1).float()


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    results = {model: skewed_run(Ranks(torch.device("cpu"), rank, 2), model) for model in MODELS}
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_give_the_gradients_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    mp.spawn(run_rank, (tmp_path,), nprocs=2)
    for rank in range(2):
        for model, found in torch.load(tmp_path / f"{rank}.pt").items():
            for part, expected in zip(found, skewed_run(Ranks(torch.device("cpu")), model), strict=True):
                torch.testing.assert_close(part, expected)


def test_a_step_follows_the_summed_loss_of_a_plain_batch(device):
    trainer = make_trainer([4, 6, 1, 5], Ranks(device), capture=False, regression=False)
    graphs, found = random_graphs([4, 6, 1, 5], positions=True), gradients_of_each_step(trainer)[0]
    encoding = Encoding.fit(graphs, np.arange(4))
    inputs = encoding.node_features(graphs), graphs.edge_index, encoding.edge_features(graphs), graphs.batch
    outputs = trainer.model(*(tensor.to(device) for tensor in inputs), pos=graphs.positions.to(device))
    loss = torch.nn.functional.cross_entropy(outputs, encoding.answers(graphs).to(device))
    expected = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(trainer.model.parameters()))])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("model", MODELS)
def test_spare_capacity_changes_no_gradient(device, model):
    trainer = make_trainer(SKEWED, Ranks(device), capture=False, **MODELS[model])
    capacity = Extent(graphs=4, nodes=60, pairs=900, max_size=24, entries=900)
    layout = PairLayout.with_capacity(*capacity[:4], device)
    for graphs, expected in zip(trainer.plan(0).graphs, gradients_of_each_step(trainer), strict=True):
        trainer.update(trainer.data.collate(graphs, capacity, layout))
        found = torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()])
        assert (found - expected).norm() < 1e-5 * expected.norm()


def test_one_huge_batch_does_not_set_the_capacity():
    extents = make_trainer([5] * 1000 + [60], Ranks(torch.device("cpu"))).plan(0).extents
    capacity = choose_capacity(extents)
    assert capacity[:4] == (4, 20, 100, 5)
    assert sum(not extent.fits(capacity) for extent in extents) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("model", MODELS)
def test_replays_train_as_eager_steps_do_and_never_wait(model):
    sizes = [*np.random.default_rng(0).integers(0, 12, 602), 25]
    eager, captured = (make_trainer(sizes, Ranks(torch.device("cuda")), c, **MODELS[model]) for c in (False, True))
    assert 0 < sum(not extent.fits(captured.captured.capacity) for extent in captured.plan(0).extents) < 10
    for trainer in (eager, captured):
        trainer.learning_rate.zero_()
        trainer.run_epoch(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [trainer.run_epoch(1) for trainer in (eager, captured)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(losses[0].float(), losses[1].float())
    # Adam's first moments are a running mean of the gradients, so they witness the steps.
    moments = [torch.cat([s["exp_avg"].flatten() for s in t.state()["adam"].values()]) for t in (eager, captured)]
    torch.testing.assert_close(*moments)
    captured.learning_rate.fill_(3e-3)
    assert [captured.run_epoch(epoch) for epoch in (2, 3, 4)][-1] < 0.7 * losses[1]
