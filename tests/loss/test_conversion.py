import pytest
import torch
from torch import nn
from torch.nn import functional

from pda_fast import SelectiveAdversarialLoss
from tests.oracle import assert_close


class OutOfOrder(nn.Module):
    """Declares its layers in another order than it runs them, and calls some as functions."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(5, 1), nn.Linear(7, 5, bias=False)

    def forward(self, x):
        return torch.sigmoid(self.last(functional.dropout(self.first(x).relu(), 0.25, self.training)))


def build_sequential():
    block = nn.Sequential(nn.Linear(7, 5), nn.ReLU(inplace=True), nn.Dropout(0.25))
    return nn.Sequential(block, nn.Linear(5, 4), nn.Dropout(0.25), nn.ReLU(), nn.Linear(4, 1), nn.Sigmoid())


@pytest.mark.parametrize(("build_module", "hidden"), [(build_sequential, (5, 4)), (OutOfOrder, (5,))])
def test_from_modules_gives_the_same_logits(build_module, hidden):
    modules = nn.ModuleList(build_module() for _ in range(3)).eval()
    adversary = SelectiveAdversarialLoss.from_modules(modules, pairs_per_sample=2)
    features = torch.randn(6, 7)
    assert (adversary.hidden, adversary.dropout, adversary.pairs_per_sample) == (hidden, 0.25, 2)
    assert_close([adversary.logits(features).sigmoid()], [torch.cat([m(features) for m in modules], 1)])


def test_from_modules_keeps_dtype_of_linear_layers():
    linears = [nn.Linear(3, 1).double() for _ in range(2)]
    adversary = SelectiveAdversarialLoss.from_modules(linears)
    assert adversary.hidden == ()
    assert torch.equal(adversary.weights[0][1], linears[1].weight)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ([nn.BatchNorm1d(3), nn.ReLU()], "BatchNorm1d"),
        ([nn.LeakyReLU()], "LeakyReLU"),
        ([nn.Sigmoid()], "Sigmoid"),
        ([nn.ReLU(), Doubled()], "Doubled"),
        ([], "put one ReLU"),
        ([nn.ReLU(), nn.Dropout(0.1), nn.Linear(3, 3), nn.ReLU()], "Dropout rates"),
    ],
)
def test_from_modules_names_unsupported_layer(middle, message):
    with pytest.raises(ValueError, match=message):
        SelectiveAdversarialLoss.from_modules([nn.Sequential(nn.Linear(3, 3), *middle, nn.Linear(3, 1))])


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([], "no discriminators"),
        ([nn.Linear(3, 2)], "one output"),
        ([nn.Linear(3, 1), nn.Linear(4, 1)], "same shape"),
    ],
)
def test_from_modules_rejects_invalid_shapes(modules, message):
    with pytest.raises(ValueError, match=message):
        SelectiveAdversarialLoss.from_modules(modules)
