"""Shared by the criterion's tests: a small shifted task, and a model to train on it."""

from typing import NamedTuple

import torch
from torch import nn

from pda_fast import PartialAdaptationLoss

IN_FEATURES = 16
NUM_CLASSES = 6


class Batch(NamedTuple):
    source: torch.Tensor
    labels: torch.Tensor
    target: torch.Tensor


class Model(nn.Module):
    """Returns the criterion's five arguments."""

    def __init__(self, num_classes=NUM_CLASSES):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, IN_FEATURES))
        self.classifier = nn.Linear(IN_FEATURES, num_classes)

    def forward(self, source, labels, target):
        source_features = self.encoder(source)
        target_features = self.encoder(target)
        source_logits = self.classifier(source_features)
        return source_features, source_logits, labels, target_features, self.classifier(target_features)


def create_criterion(total_steps=8, seed=0, **options):
    torch.manual_seed(seed)
    return PartialAdaptationLoss(IN_FEATURES, NUM_CLASSES, total_steps, **options)


def create_batch(seed, source_count=12, target_count=9, shift=1.0, target_class_count=3, device="cpu"):
    """Gaussian classes. Target row i has class i modulo `target_class_count`."""
    generator = torch.Generator().manual_seed(seed)
    centers = 3 * torch.eye(NUM_CLASSES, 8)
    offset = shift * torch.tensor([0, 0, 0, 2.5, 0, 0, 1, 1])
    labels = torch.randint(NUM_CLASSES, (source_count,), generator=generator)
    source = centers[labels] + 0.3 * torch.randn(source_count, 8, generator=generator)
    target = centers[torch.arange(target_count) % target_class_count] + offset
    target += 0.3 * torch.randn(target_count, 8, generator=generator)
    return Batch(source.to(device), labels.to(device), target.to(device))


def create_arguments(seed, device="cpu", **sizes):
    """The criterion's arguments from an untrained model, as leaves."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        arguments = [tensor.to(device) for tensor in Model()(*create_batch(seed, **sizes))]
    return [tensor.requires_grad_(tensor.is_floating_point()) for tensor in arguments]


def run_steps(criterion, steps, device="cpu"):
    """Returns the loss, and the gradients of the target's features and logits, of each of `steps`."""
    results = []
    for step in steps:
        arguments = create_arguments(step, device)
        loss = criterion(*arguments)
        results.append([loss.detach(), *torch.autograd.grad(loss, arguments[3:])])
    return results


def train_model(model, compute_loss, step_count, **batch_options):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step in range(step_count):
        optimizer.zero_grad()
        compute_loss(*model(*create_batch(step, **batch_options))).backward()
        optimizer.step()
    return model


def assert_bitwise_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
