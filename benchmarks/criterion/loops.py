"""Ordinary training loops: uniform batches, one optimizer, no augmentation, and no tuning to the task."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.criterion.tasks import Task
from pda_fast import PartialAdaptationLoss
from pda_fast.models.array_encoder import SmallCNN

FEATURE_WIDTH = 64
_ADAMW = partial(torch.optim.AdamW, lr=2e-3, fused=True)
_SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=5e-4, fused=True)
# Maps each loop's name to its feature normalization layer and its optimizer.
LOOPS: dict[str, tuple[Callable[..., nn.Module], Callable[..., torch.optim.Optimizer]]] = {
    "batch_adamw": (nn.BatchNorm1d, _ADAMW),
    "layer_adamw": (nn.LayerNorm, _ADAMW),
    "none_sgd": (nn.Identity, _SGD),
}


def build_encoder(source: Tensor, normalization: nn.Module) -> nn.Module:
    """Returns an MLP for tables, or the project's small CNN for signals and images."""
    if source.ndim == 2:
        body = nn.Sequential(nn.Linear(source.shape[1], 128), nn.ReLU())
    else:
        body = SmallCNN(source.shape[1:])
    body_width = body.eval()(source[:1]).shape[1]
    return nn.Sequential(body.train(), nn.Linear(body_width, FEATURE_WIDTH), normalization)


def train_and_predict(
    task: Task, loop: str, options: dict[str, Any] | None, seed: int
) -> tuple[Tensor, PartialAdaptationLoss | None]:
    """Returns the target's predicted classes and the criterion. `options` of None is cross-entropy alone."""
    class_count = int(task.source_labels.max()) + 1
    step_count, batch_size = (1200, 64) if class_count > 500 else (600, 36)
    build_normalization, build_optimizer = LOOPS[loop]
    torch.manual_seed(seed)
    encoder = build_encoder(task.source, build_normalization(FEATURE_WIDTH))
    classifier = nn.Linear(FEATURE_WIDTH, class_count)
    optimizer = build_optimizer([*encoder.parameters(), *classifier.parameters()])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    criterion = None
    if options is not None:
        criterion = PartialAdaptationLoss(FEATURE_WIDTH, class_count, step_count, **options)
    for _ in range(step_count):
        source_rows = torch.randint(len(task.source), (batch_size,))
        target_rows = torch.randint(len(task.target), (batch_size,))
        features = encoder(torch.cat([task.source[source_rows], task.target[target_rows]]))
        source_features, target_features = features.split(batch_size)
        source_logits, target_logits = classifier(features).split(batch_size)
        labels = task.source_labels[source_rows]
        if criterion is None:
            loss = cross_entropy(source_logits, labels)
        else:
            loss = criterion(source_features, source_logits, labels, target_features, target_logits)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return classifier(encoder.eval()(task.target)).argmax(1), criterion
