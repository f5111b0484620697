"""Prints the model's rows for a few plain kernels."""

import json
import warnings

import torch
import triton
import triton.language as tl

from benchmarks import gpu_model


@triton.jit
def copy(source, target):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + at, tl.load(source + at))


@triton.jit
def loop(counts, values):
    at = values + tl.program_id(0) * 128 + tl.arange(0, 128)
    for _ in range(tl.load(counts + tl.program_id(0)).to(tl.int32)):
        tl.store(at, tl.load(at, volatile=True) + 1)


def main():
    short, values = torch.full((100,), 4), torch.empty(100, 128)
    one_long = short.index_fill(0, torch.tensor(61), 2000)
    source, target, floats = torch.empty(2**25), torch.empty(2**25), short.float()
    with gpu_model.recording() as launches:
        copy[(2**15,)](source, target)
        for counts in (short, one_long, floats):
            loop[(100,)](counts, values)
    with warnings.catch_warnings(action="ignore", category=gpu_model.UnreliableEstimate):
        rows = gpu_model.estimate(launches).rows
    names = "copy", "short loops", "one long loop", "loop on floats"
    found = [{"us": row.us, "limiter": row.limiter, "doubts": row.doubts} for row in rows]
    print(json.dumps(dict(zip(names, found, strict=True))))


if __name__ == "__main__":
    main()
