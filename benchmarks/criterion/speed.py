"""Times a call of the criterion and its backward, and writes the table into docs/criterion.md.

python -m benchmarks.criterion.speed
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.models import resnet18

from benchmarks.comparison import InterleavedTimer
from benchmarks.doc_tables import format_number, format_table, write_sections
from pda_fast import PartialAdaptationLoss
from pda_fast.criterion.terms import compute_agreement, compute_diversity

IN_FEATURES = 256
ROWS_PER_DOMAIN = 36
TARGET_CLASS_COUNT = 40
CLASS_COUNTS = (1000, 10_000)
ROUND_COUNT = 3
Step = Callable[[], object]


def build_loss_step(class_count: int, compute_loss: Callable[..., Tensor], warmup_calls: int) -> Step:
    """Returns a function that runs `compute_loss` and its backward on the next of several batches."""
    centers = torch.randn(class_count, IN_FEATURES)
    batches = []
    for _ in range(8):
        labels = torch.randint(TARGET_CLASS_COUNT, (2, ROWS_PER_DOMAIN))
        features = centers[labels] + torch.randn(2, ROWS_PER_DOMAIN, IN_FEATURES)
        logits = features @ centers.T / 25
        source, target = (
            [tensor[domain].requires_grad_() for tensor in (features, logits)] for domain in (0, 1)
        )
        batches.append((*source, labels[0], *target))
    batch_cycle = itertools.cycle(batches)

    def run_step() -> None:
        batch = next(batch_cycle)
        torch.autograd.grad(compute_loss(*batch), [t for t in batch if t.requires_grad], allow_unused=True)

    for _ in range(warmup_calls):
        run_step()
    return run_step


def build_resnet_step(image_size: int) -> Step:
    model = resnet18()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images = torch.randn(2 * ROWS_PER_DOMAIN, 3, image_size, image_size)
    labels = torch.randint(1000, (len(images),))

    def run_step() -> None:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()

    return run_step


def compute_logit_terms(_: Tensor, source_logits: Tensor, labels: Tensor, *target: Tensor) -> Tensor:
    """Returns the criterion's differentiable terms on the logits, which any implementation must compute."""
    logits = target[1]
    return (
        cross_entropy(source_logits, labels)
        - compute_agreement(logits, logits.detach())
        - compute_diversity(logits)
    )


def main() -> None:
    torch.manual_seed(0)
    steps = {"ResNet-18 step, 72 images of 112 pixels": build_resnet_step(112)}
    for class_count in CLASS_COUNTS:
        for title, backend in {"The criterion": "auto", "The same in plain PyTorch": "reference"}.items():
            criterion = PartialAdaptationLoss(IN_FEATURES, class_count, 1, warmup_fraction=0, backend=backend)
            warmup_calls = 16 if backend == "auto" else 1
            steps[f"{title}, {class_count:,} classes"] = build_loss_step(class_count, criterion, warmup_calls)
        steps[f"Its terms on the logits alone, {class_count:,} classes"] = build_loss_step(
            class_count, compute_logit_terms, 1
        )
    timer = InterleavedTimer(steps)
    for _ in range(ROUND_COUNT):
        timer.run_round(steps)
    rows = [{"title": title, "time": time} for title, time in timer.get_median_milliseconds().items()]
    columns = {"Forward and backward": lambda row: row["title"], "ms": lambda row: format_number(row["time"])}
    write_sections({"speed": format_table(rows, columns)}, "criterion.md")


if __name__ == "__main__":
    main()
