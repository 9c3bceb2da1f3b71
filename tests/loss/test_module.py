import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from pda_fast import SelectiveAdversarialLoss
from tests.oracle import (
    ALL_BACKENDS,
    assert_close,
    assert_matches_oracle,
    compute_loss_and_grads,
    create_oracle,
    parametrize_backends,
    rehearse_without_gpu,
)


def test_parameter_shapes_and_initialization():
    module = SelectiveAdversarialLoss(9, 4, (6, 5))
    assert {name: list(value.shape) for name, value in module.state_dict().items()} == {
        **{"weights.0": [4, 6, 9], "weights.1": [4, 5, 6], "weights.2": [4, 1, 5]},
        **{"biases.0": [4, 6], "biases.1": [4, 5], "biases.2": [4, 1]},
    }
    assert 0.3 < module.weights[0].abs().max() <= 1 / 3


@parametrize_backends("cpu")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copied_module_gives_identical_results(backend, clone):
    module = backend.create_module()
    inputs = backend.create_inputs(module)
    assert_close(
        compute_loss_and_grads(module, inputs), compute_loss_and_grads(clone(module), inputs), tolerance=0
    )


@parametrize_backends("cpu")
def test_adam_trains_discriminators(backend):
    module = backend.create_module(dropout=0.1)
    inputs = backend.create_inputs(module, rows=40)
    inputs.features.data[inputs.is_source] += 2
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        module(*inputs).backward()
        optimizer.step()
    assert module.last_stats.accuracy > 0.97


@parametrize_backends(*ALL_BACKENDS)
def test_logits_and_last_stats_match_loss(backend):
    module = backend.create_module(balance_domains=False).eval()
    module.pairs_per_sample = 10**6 if backend.name == "cuda" else None
    features, probs, is_source = inputs = backend.create_inputs(module)
    assert module.last_stats is None
    loss = module(*inputs)
    logits = module.logits(features)
    weights = probs[~is_source].mean(0) * probs / 8
    labels = is_source[:, None].expand(8, 4)
    expected_loss = functional.binary_cross_entropy_with_logits(
        logits, labels.float(), weights, reduction="sum"
    )
    total = weights.sum()
    expected = [
        expected_loss,
        weights[(logits > 0) == labels].sum() / total,
        total,
        weights[is_source].sum() / total,
    ]
    assert_close([loss, *module.last_stats], expected)
    assert not any(value.requires_grad for value in module.last_stats)
    assert_close(torch.autograd.grad(loss, features), torch.autograd.grad(-expected_loss, features))


@parametrize_backends("cpu", "triton")
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_matches_oracle(backend, grad_mode):
    module = backend.create_module().eval()
    inputs = backend.create_inputs(module)
    with grad_mode():
        assert_close([module(*inputs)], [create_oracle(module)(*inputs)])


@parametrize_backends("cpu")
def test_noncontiguous_parameters_match_oracle(backend):
    module = backend.create_module()
    module.weights[0].data = module.weights[0].data.mT.contiguous().mT
    assert_matches_oracle(module, backend.create_inputs(module))


def test_float64_uses_reference_backend():
    module = SelectiveAdversarialLoss(3, 2).double()
    assert module(torch.ones(2, 3), torch.ones(2, 2), torch.tensor([True, False])).dtype == torch.float64


@parametrize_backends("cpu", "reference")
@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("features", lambda x: x[:, 1:], "8 columns but in_features is 9"),
        ("features", lambda x: x[..., None], r"flatten\(1\)"),
        ("features", lambda x: x.long(), r"features.float\(\)"),
        ("features", lambda x: x.double(), r"call .double\(\) on the module"),
        ("features", lambda x: x.to("meta"), "features is on meta"),
        ("features", lambda x: x.to_sparse(), "to_dense"),
        ("features", lambda x: x.tolist(), "must be a tensor"),
        ("probs", lambda x: x[:, 1:], "3 columns but num_classes is 4"),
        ("probs", lambda x: x[1:], "features has 8 rows"),
        ("probs", lambda x: x.to("meta"), "probs is on meta"),
        ("is_source", lambda x: x.float(), r"is_source.bool\(\)"),
        ("is_source", lambda x: x[:, None], "one flag per row"),
        ("class_weights", lambda _: torch.ones(5), "class_weights"),
        ("reverse", lambda _: torch.ones(2), "0-d tensor"),
        ("reverse", lambda _: "1", "0-d tensor"),
    ],
)
def test_invalid_argument_error_names_cause_and_fix(backend, name, corrupt, message):
    module = backend.create_module()
    arguments = backend.create_inputs(module)._asdict()
    with pytest.raises((ValueError, TypeError), match=message):
        module(**arguments | {name: corrupt(arguments.get(name))})


@parametrize_backends(*ALL_BACKENDS)
def test_negative_weights_raise(backend):
    if backend.device == "cuda":
        pytest.skip("a device-side assertion would end the process")
    module = backend.create_module()
    features, probs, is_source = backend.create_inputs(module)
    with pytest.raises(ValueError, match=r"class_weights has negative"):
        module(features, probs, is_source, -probs[0])
    probs[5, 2] = -1e-30
    with pytest.raises(ValueError, match=r"logits.softmax\(1\)"):
        module(features, probs, is_source)


@parametrize_backends("cpu")
@pytest.mark.parametrize("replacement", [torch.zeros(4, 5), torch.zeros(4, 6).half(), torch.zeros(3, 6)])
def test_invalid_replaced_parameter_raises(backend, replacement):
    module = backend.create_module()
    module.biases[0] = nn.Parameter(replacement)
    with pytest.raises((ValueError, TypeError), match=r"shapes|convert the whole module"):
        module(*backend.create_inputs(module))


@pytest.mark.parametrize(
    "options",
    [
        *({"in_features": 0}, {"num_classes": 2.5}, {"hidden": 128}, {"hidden": (4, 0)}),
        *({"dropout": 1}, {"pairs_per_sample": 0}, {"backend": "gpu"}),
    ],
)
def test_invalid_option_error_names_option(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SelectiveAdversarialLoss(**{"in_features": 3, "num_classes": 2} | options)


@rehearse_without_gpu
@parametrize_backends("triton", "cuda")
def test_call_does_not_synchronize_with_gpu(backend):
    module = backend.create_module()
    inputs = backend.create_inputs(module)
    compute_loss_and_grads(module, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        module(*inputs).backward()
        assert module.last_stats.accuracy.device.type == backend.device
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


CALL_LOSS = (
    "import sys, torch, pda_fast; one = torch.ones(1, 1); "
    "pda_fast.SelectiveAdversarialLoss(1, 1)(one, one, one[0] > 0)"
)


def test_import_loads_no_adapter_dependency_and_leaves_torch_unchanged():
    result = run_python("""
import sys, torch
from torch.nn.modules.module import _global_module_registration_hooks as hooks
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types
modules_before, types_before = set(sys.modules), list(foreach_types)
from pda_fast import ClassWeights, SelectiveAdversarialLoss, SelectiveSGD
one = torch.ones(1, 1)
SelectiveAdversarialLoss(1, 1)(one, one, one[0] > 0).backward()
packages = {name.partition(".")[0] for name in set(sys.modules) - modules_before}
packages -= {*sys.stdlib_module_names, "torch", "pda_fast"}
assert not packages, packages
assert not hooks and foreach_types == types_before
""")
    assert result.returncode == 0, result.stderr


def test_missing_extension_raises():
    result = run_python("import sys; sys.modules['pda_fast._cpu'] = None; " + CALL_LOSS)
    assert "C++ extension could not be loaded" in result.stderr


@parametrize_backends(*ALL_BACKENDS)
@pytest.mark.parametrize("name", ["reverse", "gain"])
def test_nonfinite_scalar_makes_loss_nan(backend, name):
    module = backend.create_module()
    inputs = backend.create_inputs(module)
    for value in (torch.nan, -torch.inf, torch.tensor(torch.nan, device=backend.device)):
        assert module(*inputs, **{name: value}).isnan()
    assert module(*inputs, **{name: 2.0}).isfinite()
