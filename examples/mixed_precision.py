"""1,000 sampled discriminators with SelectiveSGD, under float16 autocast and a GradScaler."""

import torch
from torch import nn

import pda_fast

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
encoder = nn.Linear(32, 64).to(device)
adversary = pda_fast.SelectiveAdversarialLoss(64, 1000, (32,), pairs_per_sample=16).to(device)
optimizers = [
    torch.optim.SGD(encoder.parameters(), lr=0.01, momentum=0.9),
    pda_fast.SelectiveSGD(adversary, lr=0.5, momentum=0.9, max_grad_norm=1.0),
]
scaler = torch.amp.GradScaler(device)

is_source = torch.arange(64, device=device) < 32
class_bias = -torch.arange(1000, device=device)  # Simulates a classifier that favors a few classes.
for _ in range(100):
    inputs = torch.randn(64, 32, device=device) + is_source[:, None]
    probs = (class_bias + torch.randn(64, 1000, device=device)).softmax(1)
    with torch.autocast(device, torch.float16):
        loss = adversary(encoder(inputs), probs, is_source, reverse=0.1)
    scaler.scale(loss).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()

print(f"The discriminators tell the domains apart: {adversary.last_stats.accuracy.item() > 0.8}")
