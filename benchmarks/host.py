"""Times the host side of whole eager GPU steps, over a stub driver: python -m benchmarks.host

The baseline is an autograd.Function with the same inputs that computes nothing. A real driver adds its own
few microseconds for each launch, to the PyTorch baselines as well.
"""

import itertools
import statistics
from operator import truediv
from typing import Any

import torch
from torch import Tensor

from benchmarks.comparison import SGD_SETTINGS, InterleavedTimer, Step
from benchmarks.doc_tables import Row, format_number, format_table, write_sections
from benchmarks.stub_gpu import StubGpu
from pda_fast import SelectiveAdversarialLoss, SelectiveSGD

# The shapes are small: host work does not depend on tensor size, and a CPU allocates large tensors slowly.
ROWS = 72
WIDTH = 16
CLASSES = 8
ROUNDS = 21


class EmptyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        ctx.save_for_backward(*leaves)
        return torch.empty(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def create_steps(hidden: tuple[int, ...], sampled: bool, lazy: bool) -> dict[str, Step]:
    def create_module() -> SelectiveAdversarialLoss:
        pairs_per_sample = 1 if sampled else None
        return SelectiveAdversarialLoss(
            WIDTH, CLASSES, hidden, 0.5, pairs_per_sample, backend="triton", dtype=torch.bfloat16
        )

    adversary = create_module()
    features = torch.zeros(ROWS, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    probs = torch.ones(ROWS, CLASSES)
    is_source = torch.arange(ROWS) < ROWS // 2
    optimizer = SelectiveSGD(adversary, **SGD_SETTINGS) if lazy else None
    # SelectiveSGD's step clears its own gradients.
    loss_leaves = [features, *([] if lazy else adversary.parameters())]
    leaves = [features, *create_module().parameters()]

    def run_loss_step() -> None:
        for leaf in loss_leaves:
            leaf.grad = None
        adversary(features, probs, is_source, reverse=0.5).backward()
        if optimizer:
            optimizer.step()

    def run_empty_step() -> None:
        for leaf in leaves:
            leaf.grad = None
        EmptyFunction.apply(*leaves).backward()

    return {"pda_fast": run_loss_step, "empty": run_empty_step}


def measure_case(hidden: tuple[int, ...], sampled: bool, lazy: bool) -> Row:
    timer = InterleavedTimer(steps := create_steps(hidden, sampled, lazy))
    for _ in range(ROUNDS):
        timer.run_round(steps)
    loss_seconds, empty_seconds = timer.seconds.values()
    times = {
        "microseconds": 1e6 * statistics.median(loss_seconds),
        "ratio": statistics.median(map(truediv, loss_seconds, empty_seconds)),
    }
    return {"hidden": len(hidden), "sampled": sampled, "lazy": lazy} | times


def main() -> None:
    StubGpu()
    torch.set_num_threads(1)
    rows = [
        measure_case(*case) for case in itertools.product([(128,), (256, 256)], (False, True), (False, True))
    ]
    columns = {
        "Hidden layers": lambda row: row["hidden"],
        "Pairs": lambda row: "sampled" if row["sampled"] else "exact",
        "`SelectiveSGD` step": lambda row: "yes" if row["lazy"] else "no",
        "µs": lambda row: format_number(row["microseconds"]),
        "Times the empty function": lambda row: f"{row['ratio']:.2f}",
    }
    write_sections({"host": format_table(rows, columns)}, "gpu.md")
    print(f"{max(row['ratio'] for row in rows):.2f} times an empty autograd.Function, at worst")


if __name__ == "__main__":
    main()
