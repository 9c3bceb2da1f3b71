"""The default class weights count γ once, whether the source rows are drawn uniformly or by γ."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pda_fast import ClassWeights, SelectiveAdversarialLoss, SelectiveSGD
from tests.oracle import (
    ALL_BACKENDS,
    LossInputs,
    assert_close,
    compute_loss_and_grads,
    create_oracle,
    parametrize_backends,
)


@parametrize_backends(*ALL_BACKENDS)
@pytest.mark.parametrize(
    ("source_classes", "expected_weights"),
    [
        ([0, 1, 2, 3], [3, 1, 0, 0]),
        # The overlap is (10/16 - 1/4) / (10/16) = 0.6, so the damping strength is 128.
        ([0, 0, 0, 1], [3 / (1 + 128 * 1.5) ** 2, 1 / (1 + 128 * 0.5) ** 2, 0, 0]),
    ],
    ids=["uniform source", "source follows target"],
)
def test_default_class_weights(backend, source_classes, expected_weights):
    module = backend.create_module()
    probs = torch.eye(4, device=backend.device)[[*source_classes, 0, 0, 0, 1]]
    inputs = LossInputs(
        backend.create_inputs(module).features, probs, torch.arange(8, device=backend.device) < 4
    )
    class_weights = torch.tensor(expected_weights, dtype=torch.float64, device=backend.device)
    expected = compute_loss_and_grads(create_oracle(module), inputs, class_weights=class_weights)
    assert_close(compute_loss_and_grads(module, inputs), expected)


def test_default_arguments_adapt_beside_draw():
    """With the undamped mean as `class_weights`, this loop puts the whole target in one class."""
    torch.manual_seed(0)
    centers = torch.randn(200, 24)
    labels = torch.arange(200).repeat(10)
    target_labels = torch.arange(20).repeat(25)
    source = centers[labels] + 0.3 * torch.randn(2000, 24)
    target = centers[target_labels] + 0.3 * torch.randn(500, 24) + torch.randn(24)
    encoder = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 32), nn.LayerNorm(32))
    model = nn.Sequential(encoder, nn.Linear(32, 200))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, fused=True)
    for rows in torch.randint(2000, (200, 64)):
        optimizer.zero_grad()
        functional.cross_entropy(model(source[rows]), labels[rows]).backward()
        optimizer.step()
    accuracy_before = (model(target).argmax(1) == target_labels).float().mean()

    adversary = SelectiveAdversarialLoss(32, 200, pairs_per_sample=4)
    adversary_optimizer = SelectiveSGD(adversary, lr=0.1, weight_decay=0.05)
    gamma = ClassWeights(200)
    optimizer.param_groups[0]["lr"] = 0.0003
    for target_rows in torch.randint(500, (600, 64)):
        rows = gamma.draw(labels, 64)
        logits = model[1](features := encoder(torch.cat([source[rows], target[target_rows]])))
        gamma.update((probs := logits.softmax(1))[64:])
        loss = functional.cross_entropy(logits[:64], labels[rows]) + adversary(
            features, probs, torch.arange(128) < 64
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        adversary_optimizer.step()
    assert (model(target).argmax(1) == target_labels).float().mean() > accuracy_before + 0.1
