"""Faults that other fused losses have shipped."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from pda_fast import SelectiveSGD
from pda_fast.ops import buffers
from tests.oracle import (
    ALL_BACKENDS,
    FUSED_BACKENDS,
    HAS_GPU,
    LossInputs,
    assert_close,
    assert_matches_oracle,
    compute_loss_and_grads,
    create_oracle,
    parametrize_backends,
    rehearse_without_gpu,
)


def compute_program_gradients(module, inputs, program):
    features = inputs.features.detach().to(module.weights[0].dtype).requires_grad_()
    torch.manual_seed(1)
    program(lambda x=features, **options: module(x, *inputs[1:], **options), features)
    return [features.grad, *(parameter.grad for parameter in module.parameters())]


def backward_twice_with_retain_graph(loss, features):
    value = loss()
    (2 * value).backward(retain_graph=True)
    value.backward()


def call_twice_before_backward(loss, features):
    (loss(reverse=0.5) - 3 * loss(2 * features, reverse=torch.tensor(2.0))).backward()


def modify_loss_in_place(loss, features):
    loss().div_(4).backward()


def run_checkpointed(loss, features):
    checkpoint(loss, features, use_reentrant=False).backward()


def run_checkpointed_reentrant(loss, features):
    checkpoint(loss, features, use_reentrant=True).backward()


@parametrize_backends(*FUSED_BACKENDS)
@pytest.mark.parametrize(
    "program",
    [
        backward_twice_with_retain_graph,
        call_twice_before_backward,
        modify_loss_in_place,
        run_checkpointed,
        run_checkpointed_reentrant,
    ],
)
def test_gradients_match_oracle_for_autograd_patterns(backend, program):
    module = backend.create_module(num_classes=2)
    inputs = backend.create_inputs(module)
    oracle = create_oracle(module)
    assert_close(
        compute_program_gradients(module, inputs, program), compute_program_gradients(oracle, inputs, program)
    )


@parametrize_backends(*FUSED_BACKENDS)
def test_backward_raises_after_inplace_parameter_update(backend):
    module = backend.create_module()
    loss = module(*backend.create_inputs(module))
    with torch.no_grad():
        module.weights[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@parametrize_backends(*FUSED_BACKENDS)
def test_create_graph_error_suggests_reference_backend(backend):
    module = backend.create_module()
    inputs = backend.create_inputs(module)
    with pytest.raises(RuntimeError, match='backend="reference"'):
        torch.autograd.grad(module(*inputs), inputs.features, create_graph=True)


@parametrize_backends("reference")
def test_reference_backend_has_a_second_derivative(backend):
    module = backend.create_module(3, 2, (4,), dropout=0).double()
    features, probs, is_source = backend.create_inputs(module, rows=4)
    features = features.detach().double().requires_grad_()
    (gradient,) = torch.autograd.grad(module(features, probs, is_source), features, create_graph=True)
    gradient.square().sum().backward()
    assert module.weights[0].grad.abs().sum() > 0


@parametrize_backends(*ALL_BACKENDS)
def test_no_gradient_reaches_probs_or_class_weights(backend):
    module = backend.create_module()
    features, probs, is_source = backend.create_inputs(module)
    gamma = torch.ones(4, device=backend.device, requires_grad=True)
    module(features, probs.requires_grad_(), is_source, gamma).backward()
    assert (probs.grad, gamma.grad) == (None, None)


@parametrize_backends(*FUSED_BACKENDS)
@pytest.mark.parametrize("frozen", ["features", "parameters", "first layer", "everything"])
def test_frozen_inputs_get_no_gradient(backend, frozen):
    module = backend.create_module(hidden=(6, 5), num_classes=2)
    inputs = backend.create_inputs(module)
    expected = compute_loss_and_grads(create_oracle(module), inputs)
    leaves = [inputs.features, *module.parameters()]
    for leaf in {"features": leaves[:1], "parameters": leaves[1:], "first layer": leaves[1:2]}.get(
        frozen, leaves
    ):
        leaf.requires_grad_(False)
    torch.manual_seed(1)
    loss = module(*inputs)
    assert_close([loss], expected[:1])
    if frozen != "everything":
        loss.backward()
    for leaf, gradient in zip(leaves, expected[1:], strict=True):
        assert leaf.grad is None if not leaf.requires_grad else assert_close([leaf.grad], [gradient]) is None


@parametrize_backends(*FUSED_BACKENDS)
@pytest.mark.parametrize("hidden", [(), (6,)])
def test_classes_without_rows_get_zero_gradients(backend, hidden):
    module = backend.create_module(hidden=hidden)
    gamma = torch.tensor([0.0, 1, 0, 0], device=backend.device)
    for gradient in compute_loss_and_grads(module, backend.create_inputs(module), class_weights=gamma)[2:]:
        assert gradient[1].any()
        assert not gradient[[0, 2, 3]].any()


@parametrize_backends(*ALL_BACKENDS)
@pytest.mark.parametrize(("rows", "balanced"), [(0, False), (0, True), (5, False)])
def test_zero_weight_batch_gives_zero_loss_and_gradients(backend, rows, balanced):
    module = backend.create_module(balance_domains=balanced)
    inputs = backend.create_inputs(module, rows)
    inputs.is_source.fill_(True)
    assert not any(value.any() for value in [*compute_loss_and_grads(module, inputs), *module.last_stats])


@parametrize_backends(*FUSED_BACKENDS)
@pytest.mark.parametrize("is_source", [True, False])
def test_single_domain_batch_with_explicit_class_weights_matches_oracle(backend, is_source):
    module = backend.create_module(balance_domains=True)
    inputs = backend.create_inputs(module)
    inputs.is_source.fill_(is_source)
    assert_matches_oracle(module, inputs, class_weights=inputs.probs[0])
    assert module.last_stats.total_weight.item() == pytest.approx(0.5)


@parametrize_backends(*ALL_BACKENDS)
@pytest.mark.parametrize("pairs_per_sample", [None, 1])
@pytest.mark.parametrize("corrupted_input", ["features", "infinite features", "probs", "class_weights"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_skipped_pair_propagates_to_loss(backend, pairs_per_sample, corrupted_input):
    module = backend.create_module(pairs_per_sample=pairs_per_sample)
    features, probs, is_source = backend.create_inputs(module)
    gamma = torch.tensor([1.0, 1, 1, 0], device=backend.device)
    probs[0] = 0
    probs[:, 3] = 0
    corrupted = {"probs": probs[0, 3:], "class_weights": gamma[3:]}.get(
        corrupted_input, features.detach()[0, 2:]
    )
    corrupted.fill_(torch.inf if corrupted_input == "infinite features" else torch.nan)
    loss, feature_grad, *_ = compute_loss_and_grads(
        module, LossInputs(features, probs, is_source), class_weights=gamma
    )
    assert loss.isnan()
    assert feature_grad.isnan().any()


@parametrize_backends(*FUSED_BACKENDS)
def test_float16_neither_overflows_nor_underflows_under_a_grad_scaler(backend):
    module = backend.create_module(dropout=0)
    inputs = backend.create_inputs(module)
    gamma = torch.full((4,), 1e-7, device=backend.device)  # Times probs / n, this is zero in float16.
    expected = compute_loss_and_grads(create_oracle(module), inputs, class_weights=gamma, upstream=2.0**24)
    with torch.autocast(backend.device, torch.float16):
        actual = compute_loss_and_grads(module, inputs, class_weights=gamma, upstream=2.0**24)
    assert_close(actual, expected, tolerance=4 * torch.finfo(torch.float16).eps)


@parametrize_backends("cpu", *(["triton", "cuda"] if HAS_GPU else []))
@pytest.mark.unpoisoned
@pytest.mark.huge
def test_parameter_offsets_beyond_int32_range(backend):
    classes = 2**13 + 2
    small = backend.create_module(2**11, 2, (2**7,), dropout=0, dtype=torch.bfloat16)
    module = copy.deepcopy(small)
    module.num_classes = classes
    for stacked in module.parameters():
        # Only the last two classes are touched, so the rest takes no memory on a CPU.
        last = stacked.data
        stacked.data = stacked.new_empty(classes, *stacked.shape[1:])
        stacked.data[-2:] = last
    assert module.weights[0][:-2].numel() == 2**31
    features, probs, is_source = backend.create_inputs(small)
    outputs = []
    for variant, padding in ((small, 0), (module, classes - 2)):
        optimizer = SelectiveSGD(variant, lr=5.0)
        torch.manual_seed(1)
        padded_probs = torch.nn.functional.pad(probs, (padding, 0))
        # Explicit class weights, since the default ones depend on the class count.
        loss = variant(features, padded_probs, is_source, padded_probs[~is_source].mean(0))
        feature_grad = torch.autograd.grad(loss, features, retain_graph=True)[0]
        loss.backward()
        optimizer.step()
        variant._lazy_state = None  # A flush would touch all 4 GB.
        outputs.append([loss, feature_grad, *(stacked[-2:] for stacked in variant.parameters())])
    assert_close(*outputs)


@parametrize_backends("cpu", *(["triton", "cuda"] if HAS_GPU else []))
def test_class_count_above_grid_dimension_limit(backend):
    module = backend.create_module(3, 70000, (2,))
    assert_matches_oracle(module, backend.create_inputs(module, rows=4))


@rehearse_without_gpu
@parametrize_backends("triton", "cuda")
def test_kernels_launch_on_current_stream(backend):
    module = backend.create_module(300, 20, (100,)) if HAS_GPU else backend.create_module()
    inputs = backend.create_inputs(module, rows=64 if HAS_GPU else 8)
    expected = compute_loss_and_grads(create_oracle(module), inputs)
    delayed_features = torch.zeros_like(inputs.features)
    compute_loss_and_grads(module, inputs)  # Compiles, which would hide a race.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual = compute_loss_and_grads(
            module, inputs._replace(features=delayed_features.copy_(inputs.features.detach()))
        )
    torch.cuda.synchronize()
    assert_close(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
@parametrize_backends("triton", "cuda")
def test_loss_runs_on_non_current_device(backend):
    backend = backend._replace(device="cuda:1" if HAS_GPU else "cpu")
    module = backend.create_module()
    assert_matches_oracle(module, backend.create_inputs(module))
    assert not HAS_GPU or torch.cuda.current_device() == 0


@parametrize_backends("cpu")
def test_concurrent_losses_are_thread_safe(backend):
    modules = [backend.create_module(200, classes, (150,), dropout=0) for classes in (20, 30)]
    jobs = [
        lambda module=module: compute_loss_and_grads(module, backend.create_inputs(module, rows=40))
        for module in modules
    ]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(job) for job in jobs * 10]
    for index, future in enumerate(futures):
        assert_close(future.result(), expected[index % 2], tolerance=1e-6)


@parametrize_backends("cpu")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_loss_runs_in_forked_data_loader_worker(backend, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # A child of a process with OpenMP threads hangs if it starts its own.
    module = backend.create_module(200, 20, (150,), dropout=0)
    inputs = backend.create_inputs(module, rows=40)
    expected = module(*inputs).item()
    loader = DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda _: module(*inputs).item(),
        timeout=300,
    )
    assert list(loader) == pytest.approx([expected])


def test_pooled_block_is_reused_only_after_all_views_are_freed():
    pool = buffers.get_shared_pool()

    def allocate_tensor():
        return buffers.allocate((37, 2**18), torch.float32, torch.device("cpu"))

    first = allocate_tensor()
    address = first.data_ptr()
    view = first[3].detach().numpy()
    del first
    second = allocate_tensor()
    assert second.data_ptr() != address
    del view
    gc.collect()
    assert allocate_tensor().data_ptr() == address
    del pool
