"""The default weights, labels, the gain, feature maps, and `.logits()` on the kernels."""

import pytest
import torch
from torch.nn import functional

from pda_fast import ClassWeights, SelectiveAdversarialLoss, SelectiveSGD
from pda_fast.ops.backends import load_backend
from tests.oracle import (
    ALL_BACKENDS,
    FUSED_BACKENDS,
    LossInputs,
    assert_close,
    compute_loss_and_grads,
    compute_relative_error,
    create_oracle,
    parametrize_backends,
)


@pytest.mark.parametrize("use_class_weights", [False, True])
@pytest.mark.parametrize("classes", [10, 1000])
def test_default_weights_balance_domains_and_give_feature_gradient(classes, use_class_weights):
    torch.manual_seed(0)
    features = torch.randn(72, 256).relu().requires_grad_()
    is_source = torch.arange(72) < 36
    logits = torch.nn.Linear(256, classes)(features)
    adversary = SelectiveAdversarialLoss(256, classes)
    gamma = ClassWeights(classes)
    gamma.update(logits[36:].softmax(1))
    losses = (
        adversary(features, logits.softmax(1), is_source, gamma() if use_class_weights else None),
        functional.cross_entropy(logits[:36], torch.randint(classes, (36,))),
    )
    adversary_norm, classifier_norm = (torch.autograd.grad(loss, features)[0].norm() for loss in losses)
    assert adversary_norm > 0.005 * classifier_norm
    assert adversary.last_stats.source_share.item() == pytest.approx(0.5)


@parametrize_backends(*ALL_BACKENDS)
def test_batch_without_target_rows_uses_uniform_class_weights(backend):
    module = backend.create_module()
    inputs = backend.create_inputs(module)
    inputs.is_source.fill_(True)
    expected = compute_loss_and_grads(
        create_oracle(module), inputs, class_weights=torch.ones(4, device=backend.device)
    )
    assert expected[0] > 0
    assert_close(compute_loss_and_grads(module, inputs), expected)


@parametrize_backends(*ALL_BACKENDS)
@pytest.mark.parametrize("form", ["every row", "source rows", "int32"])
def test_labels_assign_source_rows_to_true_class(backend, form):
    module = backend.create_module()
    _, probs, is_source = inputs = backend.create_inputs(module)
    source_labels = torch.tensor([3, -1, 0, 3], device=backend.device)
    one_hot_probs = probs.clone()
    one_hot_probs[is_source] = torch.eye(4, device=backend.device)[source_labels].where(
        source_labels[:, None] >= 0, probs[is_source]
    )
    labels = torch.full((8,), 99, device=backend.device).masked_scatter(is_source, source_labels)
    labels = {"every row": labels, "source rows": source_labels, "int32": labels.int()}[form]
    expected = compute_loss_and_grads(create_oracle(module), inputs._replace(probs=one_hot_probs))
    assert_close(compute_loss_and_grads(module, inputs, labels=labels), expected)


@parametrize_backends(*ALL_BACKENDS)
@pytest.mark.parametrize(
    ("labels", "message"),
    [([4] * 8, "num_classes or more"), ([0] * 3, "one for each source row"), ([0.0] * 8, "labels.long")],
)
def test_invalid_labels_raise(backend, labels, message):
    if backend.device == "cuda":
        pytest.skip("a device-side assertion would end the process")
    module = backend.create_module()
    with pytest.raises((ValueError, TypeError), match=message):
        module(*backend.create_inputs(module), labels=torch.tensor(labels))


@parametrize_backends(*ALL_BACKENDS)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_gain_scales_only_parameter_gradients(backend, as_tensor):
    module = backend.create_module()
    inputs = backend.create_inputs(module)
    loss, feature_grad, *others = compute_loss_and_grads(create_oracle(module), inputs)
    actual = compute_loss_and_grads(
        module, inputs, gain=torch.tensor(7.0, device=backend.device) if as_tensor else 7
    )
    assert_close(actual, [loss, feature_grad, *(7 * gradient for gradient in others)])


@parametrize_backends("cpu", "triton", "reference")
@pytest.mark.parametrize("position_shape", [(5,), (3, 2)])
def test_feature_map_positions_count_as_rows(backend, position_shape):
    module = backend.create_module()
    features = torch.randn(4, 9, *position_shape, device=backend.device)
    probs = torch.randn(4, 4, *position_shape, device=backend.device).softmax(1)
    is_source = torch.tensor([True, False, False, True], device=backend.device)
    labels = torch.randint(-1, 4, (4, *position_shape), device=backend.device)

    def to_rows(values):
        return torch.cat([image.flatten(1).T for image in values])

    flat = LossInputs(to_rows(features), to_rows(probs), is_source.repeat_interleave(labels[0].numel()))
    expected = compute_loss_and_grads(create_oracle(module), flat, labels=labels.flatten())
    for given_labels in (labels, labels[is_source]):
        loss, feature_grad, *others = compute_loss_and_grads(
            module, LossInputs(features, probs, is_source), labels=given_labels
        )
        assert_close([loss, to_rows(feature_grad), *others], expected)
    assert_close([to_rows(module.eval().logits(features))], [module.logits(flat.features)])


@parametrize_backends(*FUSED_BACKENDS)
@pytest.mark.parametrize(("hidden", "rows"), [((6,), 8), ((150,), 70), ((20, 140), 23), ((6,), 0)])
@pytest.mark.parametrize("chunked", [False, True])
def test_no_grad_logits_use_kernels(backend, hidden, rows, chunked, monkeypatch):
    module = backend.create_module(hidden=hidden).eval()
    kernels = load_backend(backend.name.replace("cuda", "triton"))
    features = backend.create_inputs(module, rows).features
    calls = []
    expected = create_oracle(module).logits(features)
    name = "compute_logit_matrix" if backend.name == "cpu" else "compute_logits"
    compute = getattr(kernels, name)
    monkeypatch.setattr(kernels, name, lambda *args: calls.append(1) or compute(*args))
    if chunked and backend.name != "cpu":
        monkeypatch.setattr(kernels, "LOGIT_CHUNK_BYTES", 2500)
    with torch.no_grad():
        assert_close([module.logits(features)], [expected])
    assert calls or not rows


@parametrize_backends("reference")
def test_chunked_library_logits_match_dense_logits(backend, monkeypatch):
    monkeypatch.setattr("pda_fast.ops.logits._LIBRARY_CHUNK_ELEMENTS", 150)
    module = backend.create_module().eval()
    expected = module.logits(features := backend.create_inputs(module).features)
    with torch.no_grad():
        assert_close([module.logits(features)], [expected])


@parametrize_backends("cpu", "triton")
@torch.no_grad()
def test_kernel_logits_apply_autocast_dropout_and_pending_updates(backend):
    module = backend.create_module(hidden=(40,), num_classes=3)
    optimizer = SelectiveSGD(module, 0.5, 0.9, 0.1)
    inputs = backend.create_inputs(module)
    with torch.enable_grad():
        for gamma in torch.eye(3, device=backend.device):
            module(*inputs, gamma).backward()
            optimizer.step()
    same_row = inputs.features[:1].expand(600, 9)
    dropped = module.logits(same_row)
    logits = module.eval().logits(inputs.features)
    oracle = create_oracle(module)
    assert_close([logits], [oracle.logits(inputs.features)])
    assert (dropped.mean(0) - logits[0]).abs().le(5 * dropped.std(0) / 600**0.5).all()
    assert dropped.std(0).tolist() == pytest.approx(oracle.train().logits(same_row).std(0).tolist(), rel=0.25)
    with torch.autocast(backend.device, torch.bfloat16):
        rounded = module.logits(inputs.features)
    assert rounded.dtype == torch.bfloat16
    assert compute_relative_error(rounded, logits) < 0.02
