"""Backends, mixed precision and device synchronization. These run on a GPU if there is one."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pda_fast.criterion import module as criterion_module
from tests.criterion.helpers import (
    NUM_CLASSES,
    Model,
    create_arguments,
    create_batch,
    create_criterion,
    run_steps,
)
from tests.oracle import FUSED_BACKENDS, HAS_GPU, parametrize_backends, rehearse_without_gpu

DEVICE = "cuda" if HAS_GPU else "cpu"
SYNCHRONIZING_OPS = {
    "_local_scalar_dense",
    "is_nonzero",
    "nonzero",
    "masked_select",
    "bincount",
    "lift_fresh",
}


class RejectSynchronizingOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in SYNCHRONIZING_OPS
        return op(*args, **(kwargs or {}))


@contextmanager
def reject_gpu_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@parametrize_backends(*FUSED_BACKENDS)
def test_backend_matches_reference(backend):
    steps = range(2 if backend.is_emulated else 8)
    actual, expected = (
        run_steps(create_criterion(warmup_fraction=0, backend=name), steps, backend.device)
        for name in (backend.name, "reference")
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_grad_scaler_skips_only_the_overflowing_step(dtype):
    model = Model().to(DEVICE)
    criterion = create_criterion()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256)
    for step in range(8):
        source, labels, target = create_batch(step, device=DEVICE)
        with torch.autocast(DEVICE, dtype):
            loss = criterion(*model(source, labels, target * (torch.inf if step == 4 else 1)))
        assert loss.dtype == torch.float32
        assert loss.isfinite() == (step != 4)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 128
    assert all(tensor.isfinite().all() for tensor in (*model.parameters(), *criterion.state_dict().values()))


def test_step_calls_no_synchronizing_op(monkeypatch):
    """A CPU checks the labels and steps the discriminators on the host, so both are replaced here."""
    criterion = create_criterion(20)
    monkeypatch.setattr(criterion_module, "assert_tensor", lambda condition, message: None)
    monkeypatch.setattr(criterion._state.discriminators, "optimizers", {})
    calls = [create_arguments(step, target_count=300 if step == 9 else 9) for step in range(12)]
    with RejectSynchronizingOps():
        for arguments in calls:
            criterion(*arguments).backward()
    assert criterion.step_count == 12


@rehearse_without_gpu
@pytest.mark.parametrize("backend_name", ["auto", "triton"] if HAS_GPU else ["auto"])
def test_gpu_steps_never_synchronize_and_collapse_still_warns(backend_name):
    criterion = create_criterion(100, backend=backend_name).to(DEVICE)
    calls = [create_arguments(step, DEVICE, target_count=48, target_class_count=6) for step in range(100)]
    bias = 100 * torch.eye(NUM_CLASSES, device=DEVICE)[0]

    def train_until_collapse():
        for step, (*arguments, logits) in enumerate(calls):
            with reject_gpu_synchronization(), torch.autocast(DEVICE, torch.bfloat16):
                criterion(*arguments, logits + (step > 40) * bias).backward()
            torch.cuda.synchronize()  # Completes the monitor's copy, so that the warning is deterministic.

    with pytest.warns(UserWarning, match="collapsed"):
        train_until_collapse()


def test_state_moves_between_cpu_and_gpu():
    criterion = create_criterion()
    run_steps(criterion, range(4))
    run_steps(criterion, range(4, 6), DEVICE)
    assert criterion.class_weights.device.type == DEVICE
    resumed = create_criterion(seed=1)
    resumed.load_state_dict(criterion.state_dict())
    torch.testing.assert_close(run_steps(resumed, [6], DEVICE), run_steps(criterion, [6], DEVICE))
    assert run_steps(criterion, [7])[0][0].isfinite()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"] if HAS_GPU else [None])
def test_gpu_compiled_criterion_matches_eager(mode):
    compiler = "inductor" if HAS_GPU else "eager"  # On a CPU, Inductor takes half a minute.
    compiled = torch.compile(create_criterion(), fullgraph=True, backend=compiler, mode=mode)
    eager = create_criterion()
    for step in range(8):
        torch.compiler.cudagraph_mark_step_begin()
        actual = run_steps(compiled, [step], DEVICE)
        torch.testing.assert_close(actual, run_steps(eager, [step], DEVICE), rtol=1e-3, atol=1e-5)
