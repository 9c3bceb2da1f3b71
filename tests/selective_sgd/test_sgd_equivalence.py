"""Whatever a program does with gradients, parameters and state, it gets what torch.optim.SGD would give."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from pda_fast import SelectiveSGD
from pda_fast.optim import lazy_state
from tests.oracle import assert_close, parametrize_backends
from tests.selective_sgd.reference_pair import ReferencePair


def get_parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def map_gradients(change):
    return lambda optimizer: [change(parameter.grad) for parameter in get_parameters(optimizer)]


def assign_gradients(make_gradient):
    def assign_all(optimizer):
        for parameter in get_parameters(optimizer):
            parameter.grad = make_gradient(parameter)

    return assign_all


def clip_with_other_parameter(optimizer, **options):
    other = nn.Parameter(torch.zeros_like(get_parameters(optimizer)[-1]))
    other.grad = torch.full_like(other, 0.1)
    nn.utils.clip_grad_norm_([other, *get_parameters(optimizer)], 0.01, **options)
    assert other.grad.max() < 0.01


def scale_by_changing_tensor(optimizer):
    factor = torch.tensor(1.0)
    for parameter in get_parameters(optimizer):
        parameter.grad.mul_(factor.mul_(0.5))


FACTORED_OPERATIONS = {
    "clip by norm": lambda optimizer: nn.utils.clip_grad_norm_(get_parameters(optimizer), 0.01),
    "clip with another parameter": clip_with_other_parameter,
    "clip one by one": lambda optimizer: clip_with_other_parameter(optimizer, foreach=False),
    "multiply": map_gradients(lambda gradient: gradient.mul_(-0.3)),
    "divide the data": map_gradients(lambda gradient: gradient.data.div_(4)),
    "assign a multiple": assign_gradients(lambda parameter: parameter.grad.clone() * 2),
    "assign to the data": map_gradients(lambda gradient: setattr(gradient, "data", gradient.data * 3)),
    "log": map_gradients(lambda gradient: (gradient.detach().norm().item(), repr(gradient))),
}
DENSE_OPERATIONS = {
    "clip by value": lambda optimizer: nn.utils.clip_grad_value_(get_parameters(optimizer), 0.003),
    "clip by the largest": lambda optimizer: nn.utils.clip_grad_norm_(
        get_parameters(optimizer), 0.003, "inf"
    ),
    "clip one": lambda optimizer: nn.utils.clip_grad_norm_(get_parameters(optimizer)[0], 0.003),
    "clip each": lambda optimizer: [
        nn.utils.clip_grad_norm_(value, 0.003) for value in get_parameters(optimizer)
    ],
    "changing factor": scale_by_changing_tensor,
    "drop one": lambda optimizer: setattr(get_parameters(optimizer)[1], "grad", None),
    "zero": lambda optimizer: optimizer.zero_grad(set_to_none=False),
    "write through a view": map_gradients(lambda gradient: gradient[0].fill_(0.1)),
    "write through numpy": map_gradients(lambda gradient: gradient.cpu().numpy().fill(0.1)),
    "assign dense data": map_gradients(lambda gradient: setattr(gradient, "data", gradient.sin() + 1)),
    "add a penalty": assign_gradients(lambda parameter: parameter.grad + 0.1 * parameter.detach()),
}


@parametrize_backends("cpu")
@pytest.mark.parametrize("name", [*FACTORED_OPERATIONS, *DENSE_OPERATIONS])
def test_gradient_modification_matches_sgd(backend, name):
    pair = (
        ReferencePair(backend)
        .step(count=2)
        .step(count=3, after_backward=(FACTORED_OPERATIONS | DENSE_OPERATIONS)[name])
    )
    assert pair.has_pending_updates() == (name in FACTORED_OPERATIONS)
    pair.assert_equal_state()


@parametrize_backends("cpu", "triton", "cuda")
@pytest.mark.parametrize("hidden", [(), (6, 5)])
def test_deferred_gradient_values_and_norms_match_oracle(backend, hidden):
    pair = ReferencePair(backend, backend.create_module(num_classes=3, hidden=hidden))
    for module in (pair.module, pair.oracle):
        (pair.compute_loss(module) - 2 * pair.compute_loss(module, 1)).backward()
    actual, expected = (
        [value.grad for value in module.parameters()] for module in (pair.module, pair.oracle)
    )
    assert_close([value.norm() for value in actual], [value.norm() for value in expected])
    assert_close(pickle.loads(pickle.dumps(actual)), expected)
    assert_close(actual, expected)


def discard_by_none(loss, module):
    loss(1).backward()
    for parameter in module.parameters():
        parameter.grad = None
    loss().backward()


def discard_by_zeroing(loss, module):
    loss(1).backward()
    nn.Sequential(module).zero_grad(set_to_none=False)
    loss().backward()


def assign_from_autograd_grad(loss, module):
    parameters = list(module.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss(), parameters), strict=True):
        assert parameter.grad is None
        parameter.grad = gradient


def backward_with_tensor_hooks(loss, module):
    handles = [value.register_hook(lambda gradient: gradient * 3) for value in module.parameters()]
    loss().backward()
    for handle in handles:
        handle.remove()


def backward_with_post_accumulate_hooks(loss, module):
    def halve_gradient(parameter):
        parameter.grad.mul_(0.5)

    handles = [value.register_post_accumulate_grad_hook(halve_gradient) for value in module.parameters()]
    loss().backward()
    for handle in handles:
        handle.remove()


def backward_with_retained_graph(loss, module):
    module.retained_loss = loss()
    module.retained_loss.backward(retain_graph=True)


BACKWARD_VARIANTS = {
    "all as inputs": lambda loss, module: loss().backward(inputs=list(module.parameters())),
    "discard by None": discard_by_none,
    "discard by zeroing": discard_by_zeroing,
    "autograd.grad": assign_from_autograd_grad,
    "hooks": backward_with_tensor_hooks,
    "hooks after accumulating": backward_with_post_accumulate_hooks,
    "some as inputs": lambda loss, module: loss().backward(inputs=list(module.weights)),
    "retained graph": backward_with_retained_graph,
    "a penalty": lambda loss, module: (loss() + 0.1 * module.weights[0].square().sum()).backward(),
}


@parametrize_backends("cpu")
@pytest.mark.parametrize("name", BACKWARD_VARIANTS)
def test_backward_variant_matches_sgd(backend, name):
    pair = ReferencePair(backend).step(count=2)
    pair.step(
        lambda module: BACKWARD_VARIANTS[name](
            lambda batch_index=0: pair.compute_loss(module, batch_index), module
        ),
        count=3,
    )
    assert pair.has_pending_updates() == (name not in ("some as inputs", "a penalty"))
    pair.assert_equal_state()


def replace_first_buffer(optimizer):
    first = get_parameters(optimizer)[0]
    optimizer.state[first]["momentum_buffer"] = torch.full_like(first, 0.1)


STATE_CHANGES = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "replace": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "delete one": lambda optimizer: optimizer.state.pop(get_parameters(optimizer)[0]),
    "halve": lambda optimizer: [entry["momentum_buffer"].mul_(0.5) for entry in optimizer.state.values()],
    "replace a buffer": replace_first_buffer,
    "clamp the parameters": lambda optimizer: [
        value.data.clamp_(-0.1, 0.1) for value in get_parameters(optimizer)
    ],
    "new data": lambda optimizer: [
        setattr(value, "data", value.data * 0.5) for value in get_parameters(optimizer)
    ],
}


@parametrize_backends("cpu")
@pytest.mark.parametrize("name", STATE_CHANGES)
def test_state_or_parameter_modification_matches_sgd(backend, name):
    pair = ReferencePair(backend).step(count=2)
    STATE_CHANGES[name](pair.optimizer)
    STATE_CHANGES[name](pair.sgd)
    assert pair.step(count=3).has_pending_updates()
    pair.assert_equal_state()


@parametrize_backends("cpu")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "get_tensors",
    [
        lambda module: list(module.parameters()),
        lambda module: [value.data for value in module.parameters()],
        lambda module: list(module.state_dict().values()),
    ],
    ids=["parameters", "data", "state_dict"],
)
def test_moving_average_of_held_tensors_matches_sgd(backend, get_tensors, when):
    module = backend.create_module(num_classes=3)
    held_tensors = get_tensors(module)
    pair = ReferencePair(backend, module)
    if when == "after":
        del held_tensors
        held_tensors = get_tensors(pair.step().module)
    lists = held_tensors, get_tensors(pair.oracle)
    averages = [[value.detach().clone() for value in tensors] for tensors in lists]
    for _ in range(4):
        pair.step()
        with torch.no_grad():
            for average, tensors in zip(averages, lists, strict=True):
                torch._foreach_lerp_(average, tensors, 0.3)
    assert_close(*averages)
    del held_tensors, lists, tensors
    assert pair.step(count=2).has_pending_updates()


@parametrize_backends("cpu")
def test_second_optimizer_on_same_parameters_matches_sgd(backend):
    pair = ReferencePair(backend).step(count=2)
    for module in (pair.module, pair.oracle):
        module.zero_grad()
        pair.compute_loss(module).backward()
        torch.optim.SGD(module.parameters(), 0.3, weight_decay=0.1).step()
    pair.step(count=2).assert_equal_state()


@parametrize_backends("cpu")
def test_functional_call_with_replaced_parameter(backend):
    pair = ReferencePair(backend).step(count=2)
    inputs = backend.create_inputs(pair.module)
    losses = [
        torch.func.functional_call(
            value.eval(), {"biases.0": torch.ones_like(value.biases[0])}, tuple(inputs)
        )
        for value in (pair.module, pair.oracle)
    ]
    assert_close(losses[:1], losses[1:])


@parametrize_backends("cpu")
def test_dtype_change_converts_momentum_buffers(backend):
    pair = ReferencePair(backend).step(count=2)
    pair.module.double().backend = "auto"
    pair.step()
    pair.module.float()
    assert pair.step(count=2).has_pending_updates()
    pair.assert_equal_state()


@parametrize_backends("cpu")
def test_step_runs_hooks_and_is_profiled(backend):
    pair = ReferencePair(backend)
    calls = []
    with pair.optimizer.register_step_pre_hook(lambda *_: calls.append("pre_hook")):
        pair.step()
    with register_optimizer_step_post_hook(lambda optimizer, *_: calls.append(type(optimizer))):
        pair.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        pair.step()
    assert calls == ["pre_hook", SelectiveSGD, torch.optim.SGD]
    assert "Optimizer.step#SelectiveSGD.step" in {event.key for event in trace.key_averages()}


@parametrize_backends("cpu")
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda optimizer: optimizer.param_groups[0].update(maximize=True), "maximize"),
        (lambda optimizer: optimizer.param_groups[0]["params"].pop(), "no longer owns"),
        (
            lambda optimizer: optimizer.state[get_parameters(optimizer)[0]].update(
                momentum_buffer=torch.ones(2)
            ),
            "momentum_buffer 0 has shape",
        ),
    ],
)
def test_unsupported_state_change_raises(backend, corrupt, message):
    pair = ReferencePair(backend).step()
    pair.compute_loss(pair.module).backward()
    corrupt(pair.optimizer)
    with pytest.raises((ValueError, RuntimeError), match=message):
        pair.optimizer.step()


@parametrize_backends("cpu")
def test_copies_and_state_dicts_contain_plain_tensors(backend):
    pair = ReferencePair(backend).step(count=2)
    assert b"pda_fast.optim" not in pickle.dumps((pair.module, pair.optimizer, pair.optimizer.state_dict()))
    assert {type(value) for value in copy.deepcopy(pair.module).parameters()} == {nn.Parameter}


@parametrize_backends("cpu")
def test_dense_fallback_matches_sgd(backend, monkeypatch):
    monkeypatch.setattr(lazy_state, "CAN_DEFER", False)
    pair = ReferencePair(backend).step(count=3)
    assert not pair.has_pending_updates()
    pair.assert_equal_state()
