"""Checks of replayed GPU steps, over the stub driver. Run as a program: the stub patches globals."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.stub_gpu import StubGpu
from pda_fast import SelectiveAdversarialLoss, SelectiveSGD
from pda_fast.ops import buffers, execution_plan, launch_recorder
from pda_fast.ops import triton as backend

gpu = StubGpu()
recorded = []
launch_recorder.record = lambda *arguments, real=launch_recorder.record: (
    recorded.append(arguments[0].func.__name__) or real(*arguments)
)


def create_module(hidden=(16,), dtype=torch.bfloat16, **options):
    return SelectiveAdversarialLoss(16, 8, hidden, backend="triton", dtype=dtype, **options)


def create_inputs(rows=72, dtype=torch.bfloat16):
    return (
        torch.zeros(rows, 16, dtype=dtype, requires_grad=True),
        torch.ones(rows, 8),
        torch.ones(rows).bool(),
    )


class BumpAllocator:
    """Allocates sequentially from a fixed arena, so that two steps' launches are comparable byte for byte.

    Temporaries use a second arena, where a replay's one allocation has the addresses of the separate ones.
    """

    arenas = torch.empty(2, 2**24, dtype=torch.uint8)
    used = (0, 0)

    def allocate_like(self, like, arena):
        start = self.used[arena]
        self.used = [*self.used]
        self.used[arena] += buffers.align_size(like.nbytes)
        memory = self.arenas[arena, start : start + like.nbytes].numpy()
        return torch.from_numpy(memory).view(like.dtype).view(like.shape) if like.numel() else like


def log_at_fixed_addresses(run_step):
    arena = BumpAllocator()
    factories = {name: getattr(torch, name) for name in ("empty", "empty_like", "randint")}
    new_empty = torch.Tensor.new_empty

    def wrap_factory(factory):
        def allocate(*args, **kwargs):
            is_scratch = any(
                frame.f_code.co_name in ("allocate_scratch", "replay")
                for frame, _ in traceback.walk_stack(None)
            )
            return arena.allocate_like(factory(*args, **kwargs), int(is_scratch))

        return allocate

    with (
        mock.patch.multiple(torch, **{name: wrap_factory(factory) for name, factory in factories.items()}),
        mock.patch.object(torch.Tensor, "new_empty", wrap_factory(new_empty)),
    ):
        return gpu.log_launches(run_step)


def check_replay_matches_direct_launch(hidden, pairs_per_sample, lazy):
    module = create_module(hidden, pairs_per_sample=pairs_per_sample)
    inputs = create_inputs()
    upstream = torch.ones(())
    optimizer, labels = (SelectiveSGD(module, 0.1, 0.9), torch.zeros(72).long()) if lazy else (None, None)

    def run_step(reverse=0.3, gain=7.0, rate=0.02, stream=5):
        module.zero_grad()
        inputs[0].grad = None
        gpu.stream = stream
        module(*inputs, reverse=reverse, labels=labels, gain=gain).backward(upstream)
        if optimizer:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()

    with forbid_operators_while_recording():
        run_step(1.0, 1.0, 0.1, stream=0)  # Records with different scalars, stream and addresses.
    recorded.clear()
    with ThreadPoolExecutor() as threads:  # A new thread has no CUDA context.
        in_thread = threads.submit(log_at_fixed_addresses, run_step).result()
    replayed = log_at_fixed_addresses(run_step)
    assert not recorded
    with mock.patch.object(backend, "get_replay_key", return_value=None):
        unrecorded = log_at_fixed_addresses(run_step)
    assert len(unrecorded) > 200
    assert replayed == unrecorded == in_thread


def forbid_operators_while_recording():
    class OperatorGuard(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.is_view or op is torch.ops.aten.empty.memory_format, op
            return op(*args, **(kwargs or {}))

    def record(*arguments, real=launch_recorder.record):
        with OperatorGuard():
            sequence = real(*arguments)
        assert sequence
        return sequence

    return mock.patch.object(launch_recorder, "record", record)


def check_each_key_field_causes_cache_miss():
    def is_cache_miss(module, inputs, **options):
        recorded.clear()
        module(*inputs, **options)
        return bool(recorded)

    execution_plan.plan_cache.clear()
    base = create_module()
    features, probs, is_source = create_inputs()
    inputs = (features, probs, is_source)
    shifted = torch.ones(72 * 8 + 1)[1:].view(72, 8)
    assert is_cache_miss(base, inputs)
    assert not is_cache_miss(base, create_inputs())
    assert not is_cache_miss(create_module(), inputs, reverse=0.1)
    frozen = create_module().requires_grad_(False)
    lazy = create_module()
    optimizer = SelectiveSGD(lazy)
    changes = [
        (base, create_inputs(rows=73)),
        (base, create_inputs(dtype=torch.float32)),
        (base, (features.detach(), probs, is_source)),
        (base, (features, shifted, is_source)),
        (base, (*inputs, torch.ones(8))),
        (create_module((16, 16)), inputs),
        (create_module().eval(), inputs),
        (create_module(pairs_per_sample=1), inputs),
        (create_module(balance_domains=False), inputs),
        (create_module(skip_negligible=False), inputs),
        (frozen, inputs),
        (lazy, inputs),
    ]
    for index, change in enumerate(changes):
        assert [is_cache_miss(*change), is_cache_miss(*change)] == [True, False], index
    optimizer.param_groups[0]["momentum"] = 0.9
    optimizer.step()
    assert is_cache_miss(lazy, inputs)
    assert is_cache_miss(base, inputs, labels=torch.zeros(72).long())
    float32_case = create_module(dtype=torch.float32), create_inputs(dtype=torch.float32)
    assert is_cache_miss(*float32_case)
    with torch.autocast("cpu", torch.bfloat16):
        assert is_cache_miss(*float32_case)
    torch.set_float32_matmul_precision("high")
    assert is_cache_miss(*float32_case)
    torch.set_float32_matmul_precision("highest")
    assert not is_cache_miss(*float32_case)
    parameter = mock.Mock(shape=(8, 1, 16), dtype=torch.float32)
    options = next(iter(execution_plan.plan_cache.values())).args[0].options
    by_device = set()
    for device in ("cpu", "meta"):
        parameter.device = torch.device(device)
        by_device.add(execution_plan.get_execution_plan(options, 72, [parameter] * 2))
    assert len(by_device) == 2
    torch.use_deterministic_algorithms(True)
    assert backend.get_replay_key(torch.bfloat16) is None
    torch.use_deterministic_algorithms(False)


def check_two_forwards_use_separate_buffers():
    module = create_module()
    inputs = create_inputs()
    module(*inputs).backward()
    losses = [module(*inputs) for _ in range(2)]
    first, second = (loss.grad_fn.saved_tensors[0] for loss in losses)
    assert abs(first.data_ptr() - second.data_ptr()) >= first.nbytes
    for loss, own_buffer, other_buffer in zip(losses, (first, second), (second, first), strict=True):
        logged_words = gpu.log_launches(loss.backward)
        assert [
            any(0 <= word - memory.data_ptr() < memory.nbytes for word in logged_words)
            for memory in (own_buffer, other_buffer)
        ] == [True, False]


def check_new_batch_sizes_do_not_recompile():
    module = create_module()
    for rows in (72, 128):
        module(*create_inputs(rows)).backward()
    gpu.loaded_kernels.clear()
    for rows in range(65, 129):
        module(*create_inputs(rows)).backward()
    assert not gpu.loaded_kernels, gpu.loaded_kernels


if __name__ == "__main__":
    for case in (((16,), None, False), ((16,), 1, True), ((16, 16), None, True)):
        check_replay_matches_direct_launch(*case)
    check_each_key_field_causes_cache_miss()
    check_two_forwards_use_separate_buffers()
    check_new_batch_sizes_do_not_recompile()
