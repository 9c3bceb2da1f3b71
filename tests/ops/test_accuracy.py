"""Each backend against the float64 oracle, and the oracle against the formula."""

from functools import partial

import pytest
import torch
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from torch.nn import functional

from benchmarks.checks import find_borderline_relus
from pda_fast.ops import cpu, execution_plan
from tests.oracle import (
    CPU_VARIANTS,
    FUSED_BACKENDS,
    HAS_GPU,
    LossInputs,
    assert_close,
    assert_matches_oracle,
    compute_loss_and_grads,
    compute_relative_error,
    create_oracle,
    parametrize_backends,
)


def generate_cases(classes, rows, width):
    return st.fixed_dictionaries(
        {
            "in_features": st.integers(1, width),
            "num_classes": st.integers(1, classes),
            "hidden": st.lists(st.integers(1, width), max_size=3),
            "dropout": st.sampled_from([0, 0.2, 0.5]),
            "pairs_per_sample": st.sampled_from([None, None, 1, 4]),
            "balance_domains": st.booleans(),
            "rows": st.integers(2, rows),
            "sharpness": st.sampled_from([0.0, 2.0, 12.0]),
            "weighted": st.booleans(),
            "strided": st.booleans(),
        }
    )


def check_case(backend, rows, sharpness=2.0, weighted=False, strided=False, **options):
    module = backend.create_module(**options)
    inputs = backend.create_inputs(module, rows, seed=rows, sharpness=sharpness)
    gamma = torch.rand(2 * module.num_classes, device=backend.device)[::2] if weighted else None
    if strided:
        inputs = LossInputs(*(torch.stack([tensor, tensor], -1)[..., 1] for tensor in inputs))
        inputs = inputs._replace(features=inputs.features.T.contiguous().T)
    options = {"class_weights": gamma, "reverse": 0.7, "upstream": -3.0}
    expected = compute_loss_and_grads(create_oracle(module), inputs, **options)
    assert_close(
        compute_loss_and_grads(module, inputs, **options),
        expected,
        tolerance=compute_tolerances(module, inputs, options, expected),
    )


def compute_tolerances(module, inputs, options, expected):
    """1e-5, except for a gradient of one element, where the two domains' terms can cancel to nearly nothing.

    No float32 sum is accurate relative to such a remainder, so that one is held to 1e-5 of its terms.
    """
    tolerances = [1e-5] * len(expected)
    if module.num_classes == 1:
        one_sided = inputs._replace(is_source=torch.ones_like(inputs.is_source))
        gamma = inputs.probs[0] if options["class_weights"] is None else options["class_weights"]
        terms = compute_loss_and_grads(create_oracle(module), one_sided, **options | {"class_weights": gamma})
        for index, (total, term) in enumerate(zip(expected, terms, strict=True)):
            if index > 1 and total.numel() == 1 and total != 0:
                tolerances[index] *= max(1, (term / total).abs().item())
    return tolerances


@parametrize_backends(*CPU_VARIANTS)
@settings(max_examples=80)
@given(case=generate_cases(classes=12, rows=90, width=150) | generate_cases(classes=1100, rows=24, width=20))
@example(case={"in_features": 301, "num_classes": 1, "hidden": [270, 130], "rows": 600})
@example(case={"in_features": 1030, "num_classes": 300, "hidden": [], "rows": 200})
@example(case={"in_features": 512, "num_classes": 1100, "hidden": [], "rows": 70, "pairs_per_sample": 2})
@example(case={"in_features": 17, "num_classes": 1500, "hidden": [5, 3], "rows": 9})
@example(case={"in_features": 1025, "num_classes": 40, "hidden": [129], "rows": 30, "sharpness": 9.0})
@example(case={"in_features": 1024, "num_classes": 40, "hidden": [128], "rows": 130, "sharpness": 6.0})
def test_cpu_matches_oracle(backend, case):
    check_case(backend, **case)


@pytest.fixture
def force_bit_mask(monkeypatch):
    monkeypatch.setattr(execution_plan, "_should_use_bit_mask", lambda _, __, widths: len(widths) > 2)


@parametrize_backends(*CPU_VARIANTS)
@settings(max_examples=30)
@given(case=generate_cases(classes=12, rows=150, width=150))
@example(case={"in_features": 301, "num_classes": 2, "hidden": [20, 270], "rows": 600})
@example(case={"in_features": 700, "num_classes": 40, "hidden": [65], "rows": 90, "sharpness": 12.0})
def test_bit_mask_layout_matches_oracle(backend, force_bit_mask, case):
    check_case(backend, **case)


@parametrize_backends("cpu")
@pytest.mark.parametrize("is_chunked", [False, True])
def test_bit_mask_layout_is_accurate_in_bfloat16(backend, force_bit_mask, is_chunked, monkeypatch):
    if is_chunked:
        monkeypatch.setattr(execution_plan, "MAX_SAVED_FACTOR_BYTES", 0)
        monkeypatch.setattr(execution_plan, "MAX_CHUNK_FACTOR_BYTES", 2000)
    compare_with_eager(backend, backend.create_module(45, 5, (37,)), torch.bfloat16, False, rows=80)


@parametrize_backends("cpu")
def test_bit_mask_shrinks_saved_memory_of_tall_batches(backend):
    module = backend.create_module(8, 16, (256,))
    loss = module(*backend.create_inputs(module, rows=512))
    activation_bytes = 4 * 512 * 16 * 256
    assert loss.grad_fn.saved_tensors[0].nbytes < activation_bytes / 10


@parametrize_backends(*CPU_VARIANTS)
@pytest.mark.parametrize("hidden", [(), (70,), (33, 20)])
@pytest.mark.parametrize("threads", [1, 2])
def test_tall_batch_split_by_rows_matches_oracle(backend, hidden, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    module = backend.create_module(21, 4, hidden)
    inputs = backend.create_inputs(module, rows=4200, sharpness=9.0)
    inputs.probs[find_borderline_relus(module, inputs.features, 1e-5)] = 0
    assert_matches_oracle(module, inputs)
    assert_close(compute_loss_and_grads(module, inputs), compute_loss_and_grads(module, inputs), tolerance=0)
    with torch.no_grad():
        assert_close([module.eval().logits(inputs.features)], [create_oracle(module).logits(inputs.features)])


@parametrize_backends(*CPU_VARIANTS)
@pytest.mark.parametrize(("in_features", "hidden"), [(1100, (21,)), (1100, ()), (38, (70, 9)), (45, (37,))])
def test_bfloat16_dot_products_are_accurate(backend, in_features, hidden, monkeypatch):
    if cpu._get_context()[0] == 0 and cpu.INSTRUCTION_SETS[0] == "avx512" and not cpu.HAS_BFLOAT16:
        pytest.skip("this processor lacks AVX512-BF16")
    monkeypatch.setattr(cpu, "_use_bfloat16_dot", True)
    module = backend.create_module(in_features, 5, hidden, dtype=torch.bfloat16)
    features = backend.create_inputs(module, rows=90).features.detach().bfloat16()
    with torch.no_grad():
        expected = create_oracle(module).eval().logits(features)
        assert_close([module.eval().logits(features)], [expected], tolerance=torch.finfo(torch.bfloat16).eps)
    compare_with_eager(backend, module.train(), torch.bfloat16, False, rows=50)


@parametrize_backends(*CPU_VARIANTS)
@pytest.mark.parametrize("shape", [(2, 19, 600), (1, 270, 259), (3, 1, 5), (0, 4, 4)])
def test_transpose_kernel_matches_torch(backend, shape):
    matrices = torch.randn(shape, requires_grad=True)
    transposed = cpu.TransposeMatrices.apply(matrices)
    assert transposed.is_contiguous()
    assert torch.equal(transposed, matrices.mT)
    upstream = torch.randn(shape).mT
    assert torch.equal(torch.autograd.grad(transposed, matrices, upstream)[0], upstream.mT)


@parametrize_backends("cpu")
def test_large_feature_maps_match_oracle(backend):
    module = backend.create_module(40, 3, ())
    inputs = LossInputs(
        torch.randn(2, 40, 31, 33), torch.randn(2, 3, 31, 33).softmax(1), torch.tensor([True, False])
    )
    assert_matches_oracle(module, inputs)


@parametrize_backends("triton", "cuda")
@pytest.mark.parametrize("shard", range(4))  # A GPU compiles each shape, so spread them over workers.
def test_gpu_backends_match_oracle(backend, shard):
    @seed(shard)
    @settings(max_examples=4 if HAS_GPU else 8, derandomize=False, database=None)
    @given(case=generate_cases(classes=5, rows=40, width=70))
    def check_generated_case(case):
        check_case(backend, **case)

    check_generated_case()


@parametrize_backends("triton", "cuda")
@pytest.mark.parametrize(
    "case",
    [
        {"in_features": 67, "num_classes": 2, "hidden": [70, 9, 33], "rows": 140},
        {"in_features": 132, "num_classes": 3, "hidden": [68], "rows": 5},
        {"in_features": 5, "num_classes": 1030, "hidden": [3], "rows": 4, "sharpness": 25.0},
    ],
    ids=["deep", "few rows", "over 1024 classes"],
)
def test_gpu_backends_match_oracle_at_tile_boundaries(backend, case):
    check_case(backend, **case)


@parametrize_backends("cpu")
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_result_is_correct_and_deterministic_at_any_thread_count(backend, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    for classes, hidden in ((1, (200, 50)), (7, (120,)), (700, ())):
        module = backend.create_module(200, classes, hidden)
        inputs = backend.create_inputs(module, rows=150)
        expected = compute_loss_and_grads(create_oracle(module), inputs)
        torch.set_num_threads(threads)
        assert_close(compute_loss_and_grads(module, inputs), expected)
        assert_close(
            compute_loss_and_grads(module, inputs), compute_loss_and_grads(module, inputs), tolerance=0
        )


@parametrize_backends("cpu", "triton", "cuda")
@pytest.mark.parametrize("hidden", [(), (7, 5)])
def test_factors_over_memory_budget_are_recomputed_in_chunks(backend, hidden, monkeypatch):
    monkeypatch.setattr(execution_plan, "MAX_SAVED_FACTOR_BYTES", 0)
    monkeypatch.setattr(execution_plan, "MAX_CHUNK_FACTOR_BYTES", 2 * 8 * (324 if hidden else 4))
    check_case(backend, rows=8, num_classes=5, hidden=hidden)


@parametrize_backends("triton")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dense_feature_gradient_accumulates_over_chunks(backend, dtype, monkeypatch):
    monkeypatch.setattr(execution_plan, "MAX_SAVED_FACTOR_BYTES", 0)
    monkeypatch.setattr(execution_plan, "MAX_CHUNK_FACTOR_BYTES", 2 * 24 * 164)
    compare_with_eager(backend, backend.create_module(45, 5, (21,)), dtype, autocast=True, rows=24)


@parametrize_backends("reference")
@pytest.mark.parametrize("balanced", [False, True])
def test_oracle_matches_per_class_formula(backend, balanced):
    module = backend.create_module(5, 3, (4, 2), dropout=0, balance_domains=balanced).double()
    features, probs, is_source = backend.create_inputs(module, rows=7)
    features = features.detach().double().requires_grad_()
    weights = probs.double()[~is_source].mean(0) * probs / 7
    if balanced:
        for domain in (is_source, ~is_source):
            weights[domain] *= 0.5 / weights[domain].sum()
    loss = 0
    for k in range(3):
        x = features
        for layer in range(3):
            x = functional.linear(x.relu() if layer else x, module.weights[layer][k], module.biases[layer][k])
        loss += functional.binary_cross_entropy(
            x[:, 0].sigmoid(), is_source.double(), weights[:, k], reduction="sum"
        )
    feature_grad, *others = torch.autograd.grad(loss, [features, *module.parameters()])
    actual = compute_loss_and_grads(module, LossInputs(features, probs, is_source), reverse=0.3)
    assert_close(actual, [loss, -0.3 * feature_grad, *others], tolerance=1e-12)


@parametrize_backends(*FUSED_BACKENDS)
@pytest.mark.parametrize("logit", [-200.0, -30.0, -8.0, -2.0, 0.0, 1e-3, 3.0, 17.0, 60.0])
def test_bce_is_accurate_at_any_logit(backend, logit):
    module = backend.create_module(1, 1, ())
    with torch.no_grad():
        module.weights[0].zero_()
        module.biases[0].fill_(logit)
    ones = torch.ones(1, 1, device=backend.device)
    assert_matches_oracle(module, LossInputs(ones, ones, ones[0].bool()), class_weights=ones[0])


@parametrize_backends(*CPU_VARIANTS, "triton", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True], ids=["parameters", "autocast"])
def test_low_precision_error_is_at_most_twice_eager_error(backend, dtype, autocast):
    module = backend.create_module(45, 3, (37, 21))
    compare_with_eager(backend, module, dtype, autocast, rows=24)


@parametrize_backends("triton")
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float16, True)])
@pytest.mark.parametrize(
    ("rows", "shape", "pairs_per_sample"),
    [
        (300, (264, 3, (272, 136)), None),
        (150, (77, 5, (50,)), None),
        (90, (136, 9, (40, 24)), 2),
        (40, (70, 9, ()), 2),
    ],
    ids=["tall", "ragged", "sparse", "linear"],
)
def test_tensor_core_kernels_are_accurate_for_each_tile_config(
    backend, dtype, autocast, rows, shape, pairs_per_sample
):
    module = backend.create_module(*shape, pairs_per_sample=pairs_per_sample)
    gamma = (torch.arange(shape[1], device=backend.device) != 1).float()
    compare_with_eager(backend, module, dtype, autocast, rows, class_weights=gamma)


@parametrize_backends("triton", "cuda")
@pytest.mark.parametrize(("hidden", "pairs_per_sample"), [((24,), None), ((24, 8), 2), ((), 2)])
def test_deterministic_mode_is_correct_and_reproducible(backend, hidden, pairs_per_sample, request):
    module = backend.create_module(40, 200 if HAS_GPU else 9, hidden, pairs_per_sample=pairs_per_sample)
    inputs = backend.create_inputs(module, rows=300 if HAS_GPU else 20)
    expected = compute_loss_and_grads(create_oracle(module), inputs)
    request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True)
    assert_close(first := compute_loss_and_grads(module, inputs), expected)
    assert_close(compute_loss_and_grads(module, inputs), first, tolerance=0)


@parametrize_backends("cpu")
@pytest.mark.parametrize("autocast", [False, True], ids=["parameters", "autocast"])
def test_linear_discriminators_are_accurate_in_bfloat16(backend, autocast):
    module = backend.create_module(300, 203, (), balance_domains=True)
    compare_with_eager(backend, module, torch.bfloat16, autocast, rows=50)


def compare_with_eager(backend, module, dtype, autocast, rows, **options):
    inputs = backend.create_inputs(module, rows)
    if not autocast:
        module = module.to(dtype)
        inputs = inputs._replace(features=inputs.features.to(dtype))
    inputs.probs[find_borderline_relus(module, inputs.features, torch.finfo(dtype).eps)] = 0
    assert inputs.probs.count_nonzero() > inputs.probs.numel() / 10
    options |= {"upstream": 300.0, "reverse": 0.7}
    expected = compute_loss_and_grads(create_oracle(module), inputs, **options)
    with torch.autocast(backend.device, dtype, enabled=autocast):
        actuals = compute_loss_and_grads(module, inputs, **options)
        module.backend = "reference"
        eager = compute_loss_and_grads(module, inputs, **options)
    for index, actual in enumerate(actuals):
        assert actual.dtype == eager[index].dtype
        # Eager's error on one tensor can be small by chance, so the bound is at least one rounding error.
        bound = max(2 * compute_relative_error(eager[index], expected[index]), torch.finfo(dtype).eps / 2)
        assert compute_relative_error(actual, expected[index]) <= bound, index
