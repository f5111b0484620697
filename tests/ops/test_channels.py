import pytest
import torch

from g2n2_ext.ops.channels import with_channels


@pytest.mark.parametrize(
    "shape", [(3, 5, 4, 4), (2, 70, 9, 9), (120, 5, 4, 4), (2, 1, 3, 3), (2, 3, 1, 1), (0, 3, 2, 2), (9, 3, 99, 99)]
)
def test_only_the_memory_format_changes(shape, target):
    dense, layout = target.randn(*shape).requires_grad_(), target.layout([shape[2]] * shape[0])
    last = with_channels(dense, layout, last=True)
    first = with_channels(last, layout, last=False)
    assert last.permute(0, 2, 3, 1).is_contiguous() and first.is_contiguous()
    assert torch.equal(last, dense) and torch.equal(first, dense)
    upstream = target.randn(*shape)
    assert torch.equal(torch.autograd.grad(first, dense, upstream)[0], upstream)
