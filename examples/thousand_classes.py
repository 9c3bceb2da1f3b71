"""The low-level loss at 1,000 classes. The target holds 40 of them, measured by another sensor."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import pda_fast

CLASS_COUNT = 1000
SHARED_CLASS_COUNT = 40
COLUMN_COUNT = 24
WIDTH = 32
BATCH_SIZE = 64
STEP_COUNT = 600

torch.manual_seed(0)
centers = torch.randn(CLASS_COUNT, COLUMN_COUNT)
source_labels, target_labels = (
    torch.arange(CLASS_COUNT).repeat(10),
    torch.arange(SHARED_CLASS_COUNT).repeat(25),
)
source, target = (
    centers[y] + 0.3 * torch.randn(len(y), COLUMN_COUNT) for y in (source_labels, target_labels)
)
# The target's sensor mixes the columns a little, and adds an offset.
target = target @ (torch.eye(COLUMN_COUNT) + 0.1 * torch.randn(COLUMN_COUNT, COLUMN_COUNT)) + torch.randn(
    COLUMN_COUNT
)

# Without the normalization, a reversed gradient wins by making the features ever larger.
encoder = nn.Sequential(nn.Linear(COLUMN_COUNT, 128), nn.ReLU(), nn.Linear(128, WIDTH), nn.LayerNorm(WIDTH))
trained = nn.Sequential(encoder, nn.Linear(WIDTH, CLASS_COUNT))
optimizer = torch.optim.Adam(trained.parameters(), 0.005)
for rows in torch.randint(len(source), (300, 128)):
    optimizer.zero_grad()
    cross_entropy(trained(source[rows]), source_labels[rows]).backward()
    optimizer.step()


def measure_adapted_accuracy(strength: float) -> float:
    encoder, classifier = network = deepcopy(trained)
    adversary = pda_fast.SelectiveAdversarialLoss(WIDTH, CLASS_COUNT, hidden=(32,), pairs_per_sample=4)
    gamma = pda_fast.ClassWeights(CLASS_COUNT)
    optimizers = [
        torch.optim.Adam(network.parameters(), 0.0005),  # It must not outrun the discriminators.
        pda_fast.SelectiveSGD(adversary, lr=0.1, weight_decay=0.05),
    ]
    is_source = torch.arange(2 * BATCH_SIZE) < BATCH_SIZE
    for step in range(STEP_COUNT):
        rows = gamma.draw(
            source_labels, BATCH_SIZE
        )  # A uniform batch would hardly hold the target's classes.
        features = encoder(torch.cat([source[rows], target[torch.randint(len(target), (BATCH_SIZE,))]]))
        logits = classifier(features)
        probs = logits.softmax(1)
        gamma.update(probs[~is_source])
        loss = cross_entropy(logits[is_source], source_labels[rows]) + adversary(
            features,
            probs,
            is_source,
            torch.ones(CLASS_COUNT),  # The draws already weigh the classes by γ.
            reverse=strength * min(1, 4 * step / STEP_COUNT),
            labels=source_labels[rows],
            gain=gamma.gain(BATCH_SIZE),
        )
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return (network(target).argmax(1) == target_labels).float().mean().item()


without_adversary = measure_adapted_accuracy(0.0)
with_adversary = measure_adapted_accuracy(0.3)
print(f"Target accuracy: {without_adversary:.1%} without the adversary, {with_adversary:.1%} with it")
print("It gains over ten points:", with_adversary > without_adversary + 0.1)
