"""Builds the training steps that a benchmark case compares, and times them interleaved."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.baselines import SparseBaseline
from benchmarks.workloads import DROPOUT, Shape, WorkloadInputs, make_inputs
from pda_fast import SelectiveAdversarialLoss, SelectiveSGD
from pda_fast.ops.kernel_args import Weighting
from pda_fast.ops.pair_weights import compute_pair_weights, sample_pairs

Step = Callable[[], object]
SGD_SETTINGS = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
BATCH_COUNT = 8  # Steps cycle through the batches, so that the same few classes do not stay in cache.
MIN_SAMPLE_SECONDS = 0.05  # A timing sample repeats its step for at least this long.
PAIRS_PER_SAMPLE = 16
OPTIMIZERS = ("SGD", "SelectiveSGD", "AdamW")


@dataclass(frozen=True)
class Case:
    """Times forward and backward into `.grad` and, if `sampled` or with an `optimizer`, its step too."""

    group: str
    shape: Shape
    sampled: bool = False
    uniform: bool = False
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    device: str = "cpu"
    optimizer: str | None = None  # One of OPTIMIZERS. Sampled cases use SelectiveSGD.

    @property
    def uses_selective_sgd(self) -> bool:
        return self.sampled or self.optimizer == "SelectiveSGD"

    @property
    def precision(self) -> str:
        return "bfloat16 autocast" if self.autocast else str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        shape = self.shape
        name = f"{self.group}-{shape.name}-{shape.classes}-{shape.rows}-{self.precision}"
        return f"{name}-{self.optimizer}" if self.optimizer else name

    def create_module(self, backend: str = "auto") -> SelectiveAdversarialLoss:
        torch.manual_seed(0)
        shape = self.shape
        return SelectiveAdversarialLoss(
            shape.in_features,
            shape.classes,
            shape.hidden,
            DROPOUT,
            PAIRS_PER_SAMPLE if self.sampled else None,
            backend=backend,
            device=self.device,
            dtype=self.dtype,
        )

    def create_inputs(self, seed: int = 0) -> WorkloadInputs:
        features, probs, is_source = (
            t.detach().to(self.device) for t in make_inputs(self.shape, self.uniform, seed)
        )
        return WorkloadInputs(features.to(self.dtype).requires_grad_(), probs, is_source)

    def compute_pair_weights(self, seed: int = 0) -> Tensor:
        """Returns [n, K] weights for batch `seed`, with zero for every pair that the loss may skip."""
        _, probs, is_source = self.create_inputs(seed).to_rows()
        seed_tensor = torch.tensor(seed, device=self.device)
        weights, _ = compute_pair_weights(Weighting(probs, None, None, seed_tensor, True, True, 0), is_source)
        if self.sampled:
            return sample_pairs(weights, PAIRS_PER_SAMPLE, seed_tensor).float()
        sorted_weights = weights.flatten().sort().values
        return weights.where(
            weights >= sorted_weights[(sorted_weights.cumsum(0) <= weights.sum() * 2**-24).sum()], 0
        ).float()

    def create_sparse_step(self, baseline: SparseBaseline, batches: int = BATCH_COUNT) -> Step:
        """Planning is not timed, and the optimizer updates only the parameters that have a gradient."""
        plans = []
        for seed in range(batches):
            inputs = self.create_inputs(seed)
            plan = baseline.create_plan(self.compute_pair_weights(seed), inputs.to_rows().is_source)
            parameters = baseline.get_active_parameters(plan)
            plans.append((inputs, plan, parameters, torch.optim.SGD(parameters, **SGD_SETTINGS, fused=True)))
        batch_cycle = itertools.cycle(plans)
        momentum_state = defaultdict(dict)
        for *_, parameters, optimizer in plans if self.sampled else ():
            optimizer.state = momentum_state
            momentum_state |= {
                p: {"momentum_buffer": torch.zeros_like(p)} for p in parameters if p not in momentum_state
            }

        def run_step() -> None:
            inputs, plan, parameters, optimizer = next(batch_cycle)
            inputs.features.grad = None
            with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
                loss = baseline(inputs.to_rows().features, plan)
            loss.backward()
            if self.sampled:
                optimizer.step()
            for parameter in parameters:
                parameter.grad = None

        return run_step

    def create_step(self, module: nn.Module, compiled: bool = False, batches: int = BATCH_COUNT) -> Step:
        optimizer: torch.optim.Optimizer | None = None
        parameters = list(module.parameters())
        if self.uses_selective_sgd and isinstance(module, SelectiveAdversarialLoss):
            optimizer = SelectiveSGD(module, **SGD_SETTINGS)
        elif self.optimizer == "AdamW":
            optimizer = torch.optim.AdamW(parameters, fused=True)
        elif self.sampled or self.optimizer:
            optimizer = torch.optim.SGD(parameters, **SGD_SETTINGS, fused=True)
        loss = torch.compile(module, dynamic=False) if compiled else module
        loss = torch.autocast(self.device, torch.bfloat16)(loss.__call__) if self.autocast else loss
        batch_cycle = itertools.cycle([self.create_inputs(seed) for seed in range(batches)])

        def run_step() -> None:
            inputs = next(batch_cycle)
            for leaf in (inputs.features, *parameters):
                leaf.grad = None
            loss(*inputs).backward()
            if optimizer:
                optimizer.step()

        return run_step


class InterleavedTimer:
    """Times steps round-robin, so that drift in the machine's speed affects all of them equally."""

    def __init__(
        self,
        steps: dict[str, Step],
        synchronize: Step = lambda: None,
        warm_up: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.steps = steps
        self.synchronize = synchronize
        self.clock = clock
        self.seconds: dict[str, list[float]] = {name: [] for name in steps}
        self.repeats = dict.fromkeys(steps, 1)
        if not warm_up:
            return
        for _ in range(2):  # The first round compiles, and the second calibrates `repeats`.
            self.run_round(steps)
        for name, seconds in self.seconds.items():
            self.repeats[name] = math.ceil(MIN_SAMPLE_SECONDS / seconds[-1])
            seconds.clear()

    def run_round(self, names: Iterable[str]) -> None:
        for name in names:
            step = self.steps[name]
            repeats = self.repeats[name]
            self.synchronize()
            start_time = self.clock()
            for _ in range(repeats):
                step()
            self.synchronize()
            self.seconds[name].append((self.clock() - start_time) / repeats)

    def get_median_milliseconds(self) -> dict[str, float]:
        return {name: round(1e3 * statistics.median(seconds), 4) for name, seconds in self.seconds.items()}
