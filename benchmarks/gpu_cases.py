"""The GPU benchmark's cases, and the functions that check and time one case."""

import gc
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.baselines import DenseBaseline, GroupedBaseline
from benchmarks.checks import check_against_oracle, check_baselines
from benchmarks.comparison import SGD_SETTINGS, Case, InterleavedTimer, Step
from benchmarks.gpu_roofline import profile_phases
from benchmarks.workloads import IMAGENET, OFFICE, STANDARD, Shape
from pda_fast import SelectiveSGD

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
BACKENDS = ["triton", "cuda"] if HAS_GPU and importlib.util.find_spec("pda_fast._cuda") else ["triton"]
BATCH_COUNT = 4 if HAS_GPU else 1
# No tile size was tuned on these shapes.
UNTUNED = (
    Shape("untuned", 65, 768, (512, 256), rows=256),
    Shape("untuned", 345, 1024, (192,), rows=1000),
    Shape("untuned", 600, 384, (96,), rows=2000),
    Shape("untuned", 126, 1001, (61,), rows=900),
)


def list_cases() -> list[Case]:
    if not HAS_GPU:
        shape = Shape("rehearsal", 2, 16, (16,), 4)
        return [Case("exact", shape), Case("sampled", shape, sampled=True)]
    create_case = partial(Case, dtype=torch.bfloat16, device=DEVICE)
    row_counts = (72, 512, 4096)
    return [
        *(
            create_case("exact", replace(shape, rows=row_count))
            for row_count in row_counts
            for shape in STANDARD
        ),
        *(
            create_case("sampled", replace(IMAGENET, rows=row_count), sampled=True)
            for row_count in row_counts
        ),
        create_case("sampled", IMAGENET, sampled=True, dtype=torch.float32, autocast=True),
        *(create_case("other", shape) for shape in UNTUNED),
        create_case("other", replace(IMAGENET, rows=512), uniform=True),
        *(
            create_case("other", replace(shape, rows=512), dtype=torch.float32, autocast=autocast)
            for autocast in (True, False)
            for shape in (OFFICE, IMAGENET)
        ),
    ]


def synchronize() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


def capture_graphs(step: Step) -> Step:
    """Captures one graph per batch. With one batch, a sampled step would have no pending updates."""
    if not HAS_GPU:
        return step
    stream = torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()
    graphs = [torch.cuda.CUDAGraph() for _ in range(BATCH_COUNT)]
    synchronize()
    with torch.cuda.stream(stream):
        step()
        for graph in graphs:
            graph.capture_begin(pool)
            step()
            graph.capture_end()
    synchronize()
    graph_cycle = itertools.cycle(graphs)
    return lambda keep_alive=step: next(graph_cycle).replay()


def get_step_factories(case: Case) -> dict[str, Callable[[], Step]]:
    def create_fused_step(backend: str) -> Step:
        return case.create_step(case.create_module(backend), batches=BATCH_COUNT)

    def create_dense_step(compiled: bool = False, grouped: bool = False) -> Step:
        return case.create_step(
            DenseBaseline(case.create_module(), grouped), compiled and HAS_GPU, BATCH_COUNT
        )

    factories = {
        backend: partial(create_fused_step, backend) for backend in (BACKENDS if case.sampled else ["triton"])
    }
    factories |= {"eager": partial(create_dense_step), "compiled": partial(create_dense_step, compiled=True)}
    if not HAS_GPU or (len(case.shape.hidden) > 1 and case.precision == "bfloat16"):
        factories["grouped_mm"] = partial(create_dense_step, grouped=True)
    if supports_grouped_mm(case):
        factories["same pairs"] = lambda: case.create_sparse_step(
            GroupedBaseline(case.create_module()), BATCH_COUNT
        )
    return factories


def supports_grouped_mm(case: Case) -> bool:
    return not any(width % 8 for width in case.shape.widths[:-1]) and (
        case.precision != "float32" or not HAS_GPU
    )


def check_accuracy(case: Case) -> dict[str, float]:
    module = case.create_module()
    check_baselines(
        case, module, DenseBaseline(module), *([GroupedBaseline(module)] if supports_grouped_mm(case) else [])
    )
    return {
        name: check_against_oracle(case, case.create_module(name))
        for name in get_step_factories(case)
        if name in BACKENDS
    }


def warm_up(case: Case) -> dict[str, float]:
    """Fills the compilers' caches, and returns the errors against the oracle."""
    for create_step in get_step_factories(case).values():
        create_step()()
    errors = check_accuracy(case)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return errors


def measure_peak_mib(create_step: Callable[[], Step]) -> tuple[Step, int]:
    """Returns the step and its peak MiB, including the inputs, the parameters and the optimizer's state."""
    if not HAS_GPU:
        return create_step(), 0
    gc.collect()
    baseline_bytes = torch.cuda.memory_allocated()
    (step := create_step())()
    torch.cuda.reset_peak_memory_stats()
    step()
    return step, (torch.cuda.max_memory_allocated() - baseline_bytes) // 2**20


def time_case(case: Case) -> dict[str, Any]:
    torch.compiler.reset()
    steps = {}
    peak_mib = {}
    for name, create_step in get_step_factories(case).items():
        steps[name], peak_mib[name] = measure_peak_mib(create_step)
    kernels = {
        name: profile_phases(case, step, BATCH_COUNT) for name, step in steps.items() if name in BACKENDS
    }
    steps |= {f"{name}, graphed": capture_graphs(step) for name, step in steps.items()}
    timer = InterleavedTimer(steps, synchronize, warm_up=HAS_GPU)
    for _ in range(3 if HAS_GPU else 1):
        timer.run_round(steps)
    return {
        "group": case.group,
        "name": "uniform" if case.uniform else case.shape.name,
        "shape": str(case.shape),
        "rows": case.shape.rows,
        "precision": case.precision,
        "milliseconds": timer.get_median_milliseconds(),
        "peak_mib": peak_mib,
        "kernels": kernels,
    }


def time_fine_tuning() -> dict[str, Any]:
    """Times a ResNet-50 step without discriminators, and with 1,000 sampled discriminators."""
    from torchvision.models import resnet18, resnet50

    shape = IMAGENET if HAS_GPU else Shape("rehearsal", 3, 512, (4,), rows=2)
    case = Case("fine-tuning", shape, sampled=True, device=DEVICE)
    image_size = 224 if HAS_GPU else 32
    backbone = (resnet50 if HAS_GPU else resnet18)().to(DEVICE, memory_format=torch.channels_last)
    head = backbone.fc
    backbone.fc = torch.nn.Identity()
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], **SGD_SETTINGS, fused=True)
    images = torch.randn(shape.rows, 3, image_size, image_size, device=DEVICE).to(
        memory_format=torch.channels_last
    )
    labels = torch.randint(1000, (shape.rows,), device=DEVICE)
    _, probs, is_source = case.create_inputs()  # An untrained head's `probs` would be uniform.

    def create_step(backend: str | None) -> Step:
        adversary = case.create_module(backend) if backend else None
        optimizers = [optimizer, *([SelectiveSGD(adversary, **SGD_SETTINGS)] if adversary else [])]

        def run_step() -> None:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
                features = backbone(images)
                loss = torch.nn.functional.cross_entropy(head(features), labels)
                loss = loss + adversary(features, probs, is_source) if adversary else loss
            loss.backward()
            for step_optimizer in optimizers:
                step_optimizer.step()
                step_optimizer.zero_grad()

        return run_step

    steps = {backend or "without": create_step(backend) for backend in (None, *BACKENDS)}
    for step in steps.values():
        step()
    steps |= {f"{name}, graphed": capture_graphs(step) for name, step in steps.items()}
    timer = InterleavedTimer(steps, synchronize, warm_up=HAS_GPU)
    for _ in range(15 if HAS_GPU else 1):
        timer.run_round(steps)
    assert head.weight.isfinite().all(), "Training diverged, and a batch that is not finite has no pairs."
    return {"group": case.group, "shape": str(shape), "milliseconds": timer.get_median_milliseconds()}
