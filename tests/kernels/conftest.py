import pytest
import torch

from g2n2_ext import backends


@pytest.fixture
def fresh_plans(tmp_path, monkeypatch):
    """No plan and no tuned tiles come from an earlier test, or reach a later one."""
    from g2n2_ext.kernels.launching import planned, winners

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for forget in (planned.forget_plans, winners.of.cache_clear):
        forget()
    yield
    for forget in (planned.forget_plans, winners.of.cache_clear):
        forget()


@pytest.fixture
def interpreted_gpu(fresh_plans, monkeypatch):
    """CPU tensors go where a GPU's would, trials and fallbacks included."""
    from g2n2_ext.kernels.launching import cards, trial

    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setattr(trial, "SIZES", (5, 0, 1, 7))
    monkeypatch.setattr(backends, "triton_on_cpu", True)
    monkeypatch.setattr(cards, "stand_in", cards.stand_in._replace(is_tried_out=True))
