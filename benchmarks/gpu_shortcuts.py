"""Times an eager GPU step with each host-side shortcut replaced by the public way of doing the same."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor, nn

from benchmarks.comparison import Case, InterleavedTimer, Step
from benchmarks.gpu_cases import BACKENDS, BATCH_COUNT, HAS_GPU, synchronize

STEPS_PER_PATCH = 50 if HAS_GPU else 1  # Amortizes the cost of patching.


def index_parameter_lists(module: nn.Module, list_names: tuple[str, ...], _keys: object) -> list[Tensor]:
    return [parameter for name in list_names for parameter in getattr(module, name)]


def disable_replay() -> ExitStack:
    stack = ExitStack()
    for backend in BACKENDS:
        stack.enter_context(mock.patch(f"pda_fast.ops.{backend}.get_replay_key", return_value=None))
    return stack


PATCHES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "nothing": nullcontext,
    "launch replay": disable_replay,
    "direct `.grad` assignment": partial(
        mock.patch, "pda_fast.optim.lazy_state.will_only_assign_grad", lambda *_: False
    ),
    "unwrapped `step`": partial(mock.patch, "pda_fast.selective_sgd.has_step_hooks", lambda _: True),
    "direct parameter lookup": partial(
        mock.patch, "pda_fast.loss.module.get_list_parameters", index_parameter_lists
    ),
}


def time_shortcuts(case: Case) -> dict[str, Any]:
    """Returns the milliseconds per step of `case`, by the name of the shortcut that is disabled."""
    step = case.create_step(case.create_module(BACKENDS[-1]), batches=BATCH_COUNT)

    def run_patched_steps(patch: Callable[[], AbstractContextManager[Any]]) -> None:
        with patch():
            for _ in range(STEPS_PER_PATCH):
                step()

    steps: dict[str, Step] = {name: partial(run_patched_steps, patch) for name, patch in PATCHES.items()}
    timer = InterleavedTimer(steps, synchronize, warm_up=False)
    for _ in range(21 if HAS_GPU else 1):
        timer.run_round(steps)
    milliseconds = {
        name: round(ms / STEPS_PER_PATCH, 4) for name, ms in timer.get_median_milliseconds().items()
    }
    return {"group": "shortcuts", "shape": str(case.shape), "milliseconds": milliseconds}
