"""Replacing a ModuleList of discriminators. Remove the reversal layer too, or the two reversals cancel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy

import pda_fast


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return -gradient


discriminators = nn.ModuleList(
    nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 1), nn.Sigmoid())
    for _ in range(5)
).eval()
features = torch.randn(12, 32, requires_grad=True)
probs = torch.randn(12, 5).softmax(1)
is_source = torch.arange(12) < 6

# Before
gamma = probs[~is_source].mean(0)
reversed_features = GradientReversal.apply(features)
before = sum(
    gamma[k] * binary_cross_entropy(discriminator(reversed_features)[:, 0], is_source.float(), probs[:, k])
    for k, discriminator in enumerate(discriminators)
)

# After. Pass the optimizer adversary.parameters() in place of discriminators.parameters().
adversary = pda_fast.SelectiveAdversarialLoss.from_modules(discriminators, balance_domains=False)
after = adversary(features, probs, is_source)

torch.testing.assert_close(after, before)
torch.testing.assert_close(torch.autograd.grad(after, features), torch.autograd.grad(before, features))
print("The loss and the gradient are the same.")
