import pytest
import torch

from g2n2_ext import memory


@pytest.mark.parametrize("version, line", [(0, "0::/job/step"), (1, "4:memory:/job/step")])
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, monkeypatch, version, line):
    controller, _, limit_file, use_file, cache_key = memory._CGROUPS[version]
    (tmp_path / "job/step").mkdir(parents=True)
    for group, limit in ("job", 5000), ("job/step", "max"):
        for name, text in (limit_file, limit), (use_file, 3000), ("memory.stat", f"anon 1\n{cache_key} 500"):
            (tmp_path / group / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", [(controller, tmp_path, limit_file, use_file, cache_key)])
    assert memory.free_memory(torch.device("cpu")) == 2500
