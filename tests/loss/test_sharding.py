"""Two gloo ranks on loopback against one process on the same global batch."""

import copy
from functools import partial
from operator import itemgetter

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from pda_fast import SelectiveSGD
from tests.gloo import run_on_ranks
from tests.oracle import BackendUnderTest, LossInputs, assert_close, compute_loss_and_grads

CPU = BackendUnderTest("cpu", "cpu")


def get_local_rows(inputs, split):
    return LossInputs(*(tensor.detach().split(split)[distributed.get_rank()] for tensor in inputs))


def check_sharded_loss_matches_one_process():
    for backend_name, pairs_per_sample, split in (
        ("cpu", None, [5, 3]),
        ("cpu", 2, [8, 0]),
        ("reference", 2, [0, 8]),
    ):
        options = {"num_classes": 5, "pairs_per_sample": pairs_per_sample, "balance_domains": True}
        backend = BackendUnderTest(backend_name, "cpu")
        unsharded = backend.create_module(**options)
        sharded = backend.create_module(**options, process_group=distributed.group.WORLD)
        inputs = backend.create_inputs(unsharded)
        loss, feature_grad, *gradients = compute_loss_and_grads(unsharded, inputs)
        # Twice the feature gradient, which DistributedDataParallel halves again.
        expected = [
            loss,
            2 * feature_grad.split(split)[distributed.get_rank()],
            *map(sharded.shard.select_local_classes, gradients),
        ]
        assert_close(compute_loss_and_grads(sharded, get_local_rows(inputs, split)), expected)
        assert_close(sharded.last_stats, unsharded.last_stats)
        logits = unsharded.eval().logits(inputs.features).split(split)[distributed.get_rank()]
        assert_close([sharded.eval().logits(get_local_rows(inputs, split).features)], [logits])


def check_training_resumes_on_another_world_size():
    def build_module_and_optimizer(**options):
        module = CPU.create_module(num_classes=5, pairs_per_sample=2, **options)
        return module, SelectiveSGD(module, 0.5, 0.9, 0.01, max_grad_norm=0.02)

    def train(module, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            inputs = CPU.create_inputs(module, seed=step)
            module(*(get_local_rows(inputs, [3, 5]) if module.shard else inputs)).backward()
            optimizer.step()

    uninterrupted = build_module_and_optimizer()
    resumed = build_module_and_optimizer(process_group=distributed.group.WORLD)
    train(*uninterrupted, range(6))
    for start, group in ((0, None), (2, distributed.group.WORLD), (4, None)):
        train(*resumed, range(start, start + 2))
        states = [owner.full_state_dict() for owner in resumed]
        resumed = build_module_and_optimizer(process_group=group)
        for owner, state in zip(resumed, states, strict=True):
            owner.load_state_dict(state)
    assert_close(resumed[0].parameters(), uninterrupted[0].parameters())


def check_shard_state_loads_only_on_its_rank():
    module = CPU.create_module(process_group=distributed.group.WORLD)
    for owner in (module, SelectiveSGD(module, 0.1, 0.9)):
        states = [None, None]
        distributed.all_gather_object(states, owner.state_dict())
        owner.load_state_dict(states[distributed.get_rank()])
        with pytest.raises(ValueError, match="full_state_dict"):
            owner.load_state_dict(states[1 - distributed.get_rank()])


def check_ddp_averages_dense_gradients():
    for pairs_per_sample, split in ((None, [5, 3]), (2, [8, 0])):
        module = CPU.create_module(pairs_per_sample=pairs_per_sample)
        unwrapped = copy.deepcopy(module)
        inputs = get_local_rows(CPU.create_inputs(module), split)
        wrapped = DistributedDataParallel(module)
        torch.manual_seed(1)
        with wrapped.no_sync():
            wrapped(*inputs).backward()
        torch.manual_seed(1)
        wrapped(*inputs).backward()
        sums = compute_loss_and_grads(unwrapped, inputs)[2:]
        for gradient in sums:
            distributed.all_reduce(gradient)
        assert_close([parameter.grad for parameter in module.parameters()], sums)


def apply_replicate(module):
    from torch.distributed._composable.replicate import replicate

    replicate(module)(torch.ones(1, 2))
    return module


def apply_fsdp(module):
    return fully_shard(module, mesh=init_device_mesh("cpu", (2,)))


def check_wrappers_are_rejected_in_either_order():
    def build_parent(**options):
        module = nn.Linear(2, 2)
        module.adversary = CPU.create_module(**options)  # The parent's forward never calls it.
        return module

    def expect_wrapper_error():
        return pytest.raises((RuntimeError, TypeError), match="process_group=")

    with expect_wrapper_error():
        SelectiveSGD(DistributedDataParallel(CPU.create_module()))
    for wrap in (DistributedDataParallel, apply_replicate, apply_fsdp):
        wrapped_first = build_parent()
        optimizer_first = build_parent()
        sharded = build_parent(process_group=distributed.group.WORLD)
        wrapper = wrap(wrapped_first)
        optimizer = SelectiveSGD(optimizer_first.adversary)
        with expect_wrapper_error():
            SelectiveSGD(wrapped_first.adversary)
        for owner in (optimizer_first, sharded):
            with expect_wrapper_error():
                wrap(owner), owner.adversary(*CPU.create_inputs(owner.adversary))
        del wrapper, optimizer
    released = CPU.create_module()
    SelectiveSGD(released).release()
    DistributedDataParallel(released)


def check_fsdp_averages_dense_gradients():
    module = CPU.create_module()
    unwrapped = copy.deepcopy(module)
    inputs = get_local_rows(CPU.create_inputs(module), [5, 3])
    apply_fsdp(module)
    for _ in range(2):  # The gathered parameters are freed, and are reallocated at other addresses.
        module.zero_grad()
        torch.manual_seed(1)
        module(*inputs).backward()
    sums = compute_loss_and_grads(unwrapped, inputs)[2:]
    for gradient in sums:
        distributed.all_reduce(gradient)
    assert_close([2 * parameter.grad.full_tensor() for parameter in module.parameters()], sums)
    with pytest.raises(TypeError, match="DTensors"):
        module.logits(inputs.features)


def check_dtensors_raise():
    mesh = init_device_mesh("cpu", (2,))
    module = CPU.create_module()
    arguments = CPU.create_inputs(module)._asdict() | {
        "class_weights": torch.ones(4),
        "reverse": torch.ones(()),
    }
    module(**arguments)
    for name, value in arguments.items():
        with pytest.raises(TypeError, match=f"{name} is a DTensor"):
            module(**arguments | {name: distribute_tensor(value.detach(), mesh)})
    distribute_module(module, mesh)
    for use in (lambda: module(**arguments), lambda: SelectiveSGD(module)):
        with pytest.raises(TypeError, match="DTensors"):
            use()


def check_sharded_loss_with_labels_and_ddp_encoder():
    unsharded = CPU.create_module()
    sharded = CPU.create_module(process_group=distributed.group.WORLD)
    inputs = CPU.create_inputs(unsharded)
    labels = torch.arange(8) % 4
    encoder = nn.Linear(9, 9)
    wrapped = DistributedDataParallel(copy.deepcopy(encoder))
    local_inputs = get_local_rows(inputs, [5, 3])
    for owner, module, rows, row_labels in (
        (encoder, unsharded, inputs, labels),
        (wrapped, sharded, local_inputs, labels.split([5, 3])[distributed.get_rank()]),
    ):
        torch.manual_seed(1)
        module(owner(rows.features), *rows[1:], labels=row_labels).backward()
    assert_close([wrapped.module.weight.grad], [encoder.weight.grad])


def check_distributed_checkpoint_saves_every_shard(directory):
    def build_state(seed):
        module = CPU.create_module(num_classes=5, process_group=distributed.group.WORLD)
        optimizer = SelectiveSGD(module, 0.5, 0.9)
        module(*CPU.create_inputs(module, seed=seed)).backward()
        optimizer.step()
        return {"model": nn.Sequential(module), "optimizer": optimizer}

    saved = build_state(seed=0)
    restored = build_state(seed=1)
    checkpoint.save(saved, checkpoint_id=directory)
    checkpoint.load(restored, checkpoint_id=directory)
    for name, get_owner in (
        ("model", lambda state: state["model"][0]),
        ("optimizer", itemgetter("optimizer")),
    ):
        actual, expected = (get_owner(state).full_state_dict() for state in (restored, saved))
        torch.testing.assert_close(actual.get("state", actual), expected.get("state", expected), msg=name)
    with pytest.raises(AttributeError, match="full_state_dict"):
        get_model_state_dict(saved["model"])


def check_format_2_shard_states_load():
    module = CPU.create_module(process_group=distributed.group.WORLD)
    optimizer = SelectiveSGD(module, 0.1, 0.9)
    ones = {name: torch.ones_like(parameter) for name, parameter in module.named_parameters()}
    momenta = {index: {"momentum_buffer": value} for index, value in enumerate(ones.values())}

    def load_states(bounds):
        old_format = {"format_version": 2, "classes": bounds, "state": momenta}
        optimizer.load_state_dict(optimizer.state_dict() | old_format)
        module.load_state_dict(ones | {"class_range": torch.tensor(bounds)})

    load_states([module.classes.start, module.classes.stop])
    buffers = [entry["momentum_buffer"] for entry in optimizer.state.values()]
    assert_close([*module.parameters(), *buffers], [*ones.values()] * 2)
    with pytest.raises(ValueError, match="full_state_dict"):
        load_states([1, 3])


def check_clipping_uses_global_norm_or_raises():
    for build_optimizer in (SelectiveSGD, lambda module: torch.optim.Adam(module.parameters(), fused=True)):
        unsharded = CPU.create_module(dropout=0)
        sharded = CPU.create_module(dropout=0, process_group=distributed.group.WORLD)
        inputs = CPU.create_inputs(unsharded)
        optimizers = [build_optimizer(module) for module in (unsharded, sharded)]
        unsharded(*inputs).backward()
        expected_norm = nn.utils.clip_grad_norm_(unsharded.parameters(), 0.01)
        sharded(*get_local_rows(inputs, [5, 3])).backward()
        for foreach in (True, False):
            with pytest.raises(RuntimeError, match="max_grad_norm"):
                nn.utils.clip_grad_norm_(sharded.parameters(), 0.01, foreach=foreach)
        assert_close([sharded.clip_grad_norm_(0.01)], [expected_norm])
        assert_close(
            [sharded.weights[0].grad.clone()],
            [sharded.shard.select_local_classes(unsharded.weights[0].grad.clone())],
        )
        for optimizer in optimizers:
            optimizer.step()
        assert_close(sharded.parameters(), map(sharded.shard.select_local_classes, unsharded.parameters()))


def run_all_checks(directory):
    check_distributed_checkpoint_saves_every_shard(directory)
    check_format_2_shard_states_load()
    check_clipping_uses_global_norm_or_raises()
    check_sharded_loss_matches_one_process()
    check_training_resumes_on_another_world_size()
    check_shard_state_loads_only_on_its_rank()
    check_ddp_averages_dense_gradients()
    check_wrappers_are_rejected_in_either_order()
    check_fsdp_averages_dense_gradients()
    check_dtensors_raise()
    check_sharded_loss_with_labels_and_ddp_encoder()


def test_sharding_on_two_ranks(tmp_path):
    """One test, since starting the ranks takes longer than the checks."""
    run_on_ranks(partial(run_all_checks, tmp_path / "checkpoint"), 2, tmp_path)
