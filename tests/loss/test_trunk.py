"""Layers that all classes share, the `seed` argument, and `SelectiveSGD.minimize`."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

from pda_fast import SelectiveAdversarialLoss, SelectiveSGD
from tests.oracle import (
    ALL_BACKENDS,
    assert_close,
    assert_matches_oracle,
    compute_loss_and_grads,
    parametrize_backends,
)
from tests.selective_sgd.reference_pair import ReferencePair


@parametrize_backends("cpu", "triton", "reference")
@pytest.mark.parametrize("hidden", [(), (6,)])
def test_trunk_matches_plain_pytorch(backend, hidden):
    module = backend.create_module(hidden=hidden, trunk=(7, 5), dropout=0, balance_domains=False)
    features, probs, is_source = inputs = backend.create_inputs(module)
    class_weights = torch.ones(4, device=backend.device)
    activations = features
    for layer in module.trunk_layers:
        activations = layer(activations).relu()
    activations = activations.expand(4, -1, -1)
    for index, (weight, bias) in enumerate(zip(module.weights, module.biases, strict=True)):
        activations = (activations.relu() if index else activations) @ weight.mT + bias[:, None]
    logits = activations[..., 0].T
    domains = is_source[:, None].expand_as(logits).float()
    loss = functional.binary_cross_entropy_with_logits(logits, domains, probs / 8, reduction="sum")
    feature_grad, *gradients = torch.autograd.grad(loss, [features, *module.parameters()])
    expected = [loss, -0.3 * feature_grad, *(5 * gradient for gradient in gradients[:-4]), *gradients[-4:]]
    assert_close(
        compute_loss_and_grads(module, inputs, class_weights=class_weights, reverse=0.3, gain=5), expected
    )
    with torch.no_grad():
        assert_close([module.logits(features)], [logits])


@parametrize_backends(*ALL_BACKENDS)
def test_sampled_trunk_with_dropout_matches_oracle(backend):
    module = backend.create_module(trunk=(12,), pairs_per_sample=2)
    assert_matches_oracle(module, backend.create_inputs(module), seed=3)


@parametrize_backends("cpu")
def test_seed_replaces_global_generator(backend):
    module = backend.create_module(trunk=(12,), pairs_per_sample=2)
    inputs = backend.create_inputs(module)
    rng_state = torch.get_rng_state()
    assert module(*inputs, seed=5) == module(*inputs, seed=torch.tensor(5)) != module(*inputs, seed=6)
    assert torch.equal(torch.get_rng_state(), rng_state)
    with pytest.raises(ValueError, match="0-d int64"):
        module(*inputs, seed=torch.ones(()))


@parametrize_backends("cpu", "reference")
@pytest.mark.parametrize("settings", [{"nesterov": True}, {"momentum": 0}, {"max_grad_norm": 0.01}], ids=str)
def test_selective_sgd_steps_trunk_and_resumes(backend, settings):
    def create_pair():
        return ReferencePair(backend, backend.create_module(num_classes=3, trunk=(7,), dropout=0), **settings)

    pair = create_pair().step(count=3)
    assert pair.has_pending_updates() == (backend.name == "cpu")
    resumed = create_pair()
    resumed.module.load_state_dict(pair.module.state_dict())
    resumed.optimizer.load_state_dict(pair.optimizer.state_dict())
    pair.module, pair.optimizer = pickle.loads(pickle.dumps((resumed.module, resumed.optimizer)))
    pair.step(count=2).assert_equal_state()


def test_trunk_is_rejected_with_process_group_and_from_modules():
    with pytest.raises(ValueError, match="omit process_group="):
        SelectiveAdversarialLoss(3, 2, trunk=(4,), process_group=object())
    with pytest.raises(ValueError, match="from_modules"):
        SelectiveAdversarialLoss.from_modules([torch.nn.Linear(3, 1)], trunk=(4,))


def call_in_custom_op(function, features):
    """The body of a custom op runs below the Autograd dispatch key."""

    @torch.library.custom_op("pda_fast_test::call", mutates_args={"counter"})
    def call_function(features: torch.Tensor, counter: torch.Tensor) -> list[torch.Tensor]:
        return list(function(features))

    return call_function(features.detach(), torch.zeros(()))


def call_in_inference_mode(function, features):
    with torch.inference_mode():
        return function(features.clone())


@parametrize_backends("cpu", "reference")
@pytest.mark.parametrize("call", [call_in_custom_op, call_in_inference_mode])
def test_minimize_equals_backward_and_step_and_skips_nan(backend, call):
    module = backend.create_module(trunk=(7,), dropout=0)
    baseline = copy.deepcopy(module)
    optimizer = SelectiveSGD(module, 0.5, 0.9, 0.05)
    sgd = torch.optim.SGD(baseline.parameters(), 0.5, 0.9, weight_decay=0.05)
    for step in range(3):
        features, *others = backend.create_inputs(module, seed=step)
        sgd.zero_grad()
        (loss := baseline(features, *others)).backward()
        sgd.step()

        def minimize(features, others=others):
            return optimizer.minimize(features, *others)

        assert_close(call(minimize, features), [loss, features.grad])
        assert call(minimize, features * torch.inf)[0].isnan()
    assert_close(module.parameters(), baseline.parameters())


@parametrize_backends("cpu")
def test_stored_tensors_resume_bit_for_bit(backend):
    pair, resumed = (
        ReferencePair(backend, backend.create_module(num_classes=3, trunk=(7,), dropout=0)) for _ in range(2)
    )
    saved = pair.step(count=4).optimizer.get_stored_tensors()
    for name, tensor in resumed.optimizer.get_stored_tensors().items():
        tensor.copy_(saved[name])
    resumed.step_count = pair.step_count
    assert_close(
        resumed.step(count=2).module.parameters(), pair.step(count=2).module.parameters(), tolerance=0
    )
