import pytest
import torch

import g2n2_ext as ext

LAYOUT = ext.PairLayout.from_sizes([2, 3])
PAIRS, X = torch.ones(13, 4), torch.ones(5, 3)
MLP = torch.ones(8, 4), torch.ones(8), torch.ones(8), torch.ones(2, 8)
SQUARE = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ext.pair_matmul(PAIRS[:12], PAIRS, LAYOUT), ValueError, r"^a must have shape \[13, channels\]"),
        (lambda: ext.pair_matmul(PAIRS, PAIRS[:, :3], LAYOUT), ValueError, "^b has 3 channels"),
        (lambda: ext.pair_matmul(PAIRS, PAIRS.double(), LAYOUT), TypeError, "^b is torch.float64, but a"),
        (lambda: ext.pair_matmul(PAIRS.long(), PAIRS, LAYOUT), TypeError, "^a must be float16"),
        (lambda: ext.pair_matmul(PAIRS, PAIRS.to("meta"), LAYOUT), ValueError, "^b is on meta"),
        (lambda: ext.pair_matmul(PAIRS, PAIRS, [2, 3]), TypeError, "^layout must be a PairLayout"),
        (lambda: ext.pair_matmul(PAIRS[:, :0], PAIRS[:, :0], LAYOUT), ValueError, "^a must have at least one"),
        (lambda: ext.pair_matvec(PAIRS, X[:4], LAYOUT), ValueError, "^x must have shape"),
        (lambda: ext.pair_matvec(PAIRS, None, LAYOUT), TypeError, "^x must be a tensor"),
        (lambda: ext.pair_pool(PAIRS, LAYOUT, "edge"), ValueError, "^level"),
        (lambda: ext.pair_pool(PAIRS, LAYOUT, reduce="min"), ValueError, "^reduce"),
        (lambda: ext.pair_diag(PAIRS, LAYOUT), ValueError, "^x must have shape"),
        (lambda: ext.pair_transpose(X, LAYOUT), ValueError, "^pairs must have shape"),
        (lambda: ext.pair_aggregate(PAIRS, X, torch.ones(3, 4, 2), LAYOUT), ValueError, r"^weight .* \[4, 3, 2\]"),
        (lambda: ext.pair_linear(PAIRS, LAYOUT, MLP[0], torch.ones(7)), ValueError, r"^bias .* \[8\]"),
        (lambda: ext.pair_update(PAIRS, LAYOUT, *MLP, hadamard=(SQUARE, SQUARE)), ValueError, r"^hidden .* \[8, 8\]"),
        (lambda: ext.pair_update(PAIRS, LAYOUT, *MLP, product=(SQUARE, None)), TypeError, "^product must be two"),
        (lambda: ext.pair_update(PAIRS, LAYOUT, *MLP, x=X), ValueError, "^x and lift"),
        (lambda: ext.pair_update(PAIRS, LAYOUT, *MLP[:3], MLP[3].half()), TypeError, "^output is torch.float16"),
        (lambda: ext.pair_update(PAIRS, LAYOUT, *MLP[:3], MLP[3].to("meta")), ValueError, "^output is on meta"),
        (lambda: ext.pair_update(PAIRS, LAYOUT, MLP[0], None, *MLP[2:]), TypeError, "^norm_scale must be a tensor"),
        (lambda: ext.to_pairs(torch.tensor([[0], [5]]), LAYOUT), ValueError, "^edge_index: edge 0 .* outside"),
        (lambda: ext.to_pairs(torch.tensor([[0, -1], [1, 0]]), LAYOUT), ValueError, "^edge_index: edge 1 .* outside"),
        (lambda: ext.to_pairs(torch.tensor([[1], [2]]), LAYOUT), ValueError, "joins two graphs"),
        (lambda: ext.to_pairs(torch.tensor([[0, 1]]), LAYOUT), ValueError, r"^edge_index must have shape \[2, E\]"),
        (lambda: ext.to_pairs(torch.zeros(2, 1), LAYOUT), TypeError, "^edge_index must hold integers"),
        (lambda: ext.to_pairs(torch.tensor([[0], [1]]), LAYOUT, X), ValueError, "^edge_attr must have shape"),
        (lambda: ext.use_backend("fast").__enter__(), ValueError, "^name must be one of"),
    ],
)
def test_the_error_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
