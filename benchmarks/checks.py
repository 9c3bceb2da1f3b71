"""Checks each implementation against the float64 oracle, at the size that is timed and over every class."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.baselines import DenseBaseline, SparseBaseline
from benchmarks.comparison import SGD_SETTINGS, Case
from benchmarks.workloads import WorkloadInputs
from pda_fast import SelectiveAdversarialLoss, SelectiveSGD
from pda_fast.loss.feature_maps import flatten_positions
from pda_fast.ops.execution_plan import split_range
from pda_fast.ops.hashing import compute_dropout_mask
from pda_fast.ops.kernel_args import Dropout, Weighting, compute_dropout_cutoff
from pda_fast.ops.loss_args import LossArgs
from pda_fast.ops.reference import compute_reference_loss

# The maximum element count of the oracle's parameters or activations. Unchunked, 4,096 rows take 40 GB.
CHUNK_ELEMENTS = 2**23
FLOAT32_MARGIN = 16 * torch.finfo(torch.float32).eps  # A sum of thousands of terms is rounded many times.


def _iterate_class_chunks(module: SelectiveAdversarialLoss, rows: int) -> Iterator[tuple[slice, Dropout]]:
    """Yields class ranges, each with the dropout arguments of a call after torch.manual_seed(1)."""
    torch.manual_seed(1)
    seed = torch.randint(2**62, (), device=module.weights[0].device)
    cutoff = compute_dropout_cutoff(module.dropout)
    elements_per_class = max(rows, module.in_features) * max(module.hidden, default=1)
    for chunk in split_range(module.num_classes, CHUNK_ELEMENTS // elements_per_class):
        yield slice(chunk.start, chunk.stop), Dropout(seed, chunk.start, cutoff)


@torch.no_grad()
def find_borderline_relus(module: SelectiveAdversarialLoss, features: Tensor, margin: float) -> Tensor:
    """Returns an [n, K] mask of the pairs with a pre-activation within `margin` standard deviations of 0.

    Rounding can flip such a ReLU, and the resulting gradient error of up to 10% could mask a bug.
    """
    is_borderline = torch.zeros(module.num_classes, len(features), dtype=torch.bool, device=features.device)
    for classes, dropout in _iterate_class_chunks(module, len(features)):
        x = features.float()
        for layer in range(len(module.hidden)):
            x = x @ module.weights[layer][classes].float().mT + module.biases[layer][classes, None]
            dropout_mask = compute_dropout_mask(dropout, layer, x.shape)
            is_borderline[classes] |= (dropout_mask & (x.abs() < margin * x.std())).any(2)
            x = x.relu() * dropout_mask * dropout.scale
    return is_borderline.T


def _get_tolerance(case: Case) -> float:
    """The tests bound low-precision error by eager PyTorch's; this bound detects only large errors."""
    return 1e-5 if case.precision == "float32" else 0.1


def check_against_oracle(case: Case, module: SelectiveAdversarialLoss) -> float:
    """Checks the loss, every gradient and any optimizer step. Returns the largest relative error."""
    inputs = case.create_inputs()
    is_borderline = find_borderline_relus(module, inputs.to_rows().features, FLOAT32_MARGIN)
    assert is_borderline.float().mean() < 0.05
    inputs.probs.movedim(1, -1)[is_borderline.view_as(inputs.probs.movedim(1, -1))] = 0

    module_copy = copy.deepcopy(module)
    optimizer = SelectiveSGD(module_copy, **SGD_SETTINGS) if case.uses_selective_sgd else None
    torch.manual_seed(1)
    with torch.autocast(case.device, torch.bfloat16, enabled=case.autocast):
        loss = module_copy(*inputs)
    loss.backward()
    actual_tensors = [parameter.grad for parameter in module_copy.parameters()]
    if optimizer:
        optimizer.step()
        actual_tensors = [
            *(entry["momentum_buffer"] for entry in optimizer.state.values()),
            *module_copy.parameters(),
        ]

    rows = inputs.to_rows()
    features = rows.features.detach().double().requires_grad_()
    expected_loss = 0.0
    # Row 0 holds the squared norms of the errors, and row 1 those of the expected values.
    squared_norms = features.new_zeros(2, len(actual_tensors))
    for classes, chunk_loss, expected in _iterate_oracle_chunks(
        case, module, rows._replace(features=features)
    ):
        expected_loss += chunk_loss
        for index, (actual, expected_chunk) in enumerate(zip(actual_tensors, expected, strict=True)):
            squared_norms[:, index] += (
                torch.stack([actual.detach()[classes] - expected_chunk, expected_chunk])
                .flatten(1)
                .square()
                .sum(1)
            )
    errors = [
        _compute_relative_error(loss, expected_loss),
        _compute_relative_error(flatten_positions(inputs.features.grad), features.grad),
    ]
    errors += (squared_norms[0] / squared_norms[1]).sqrt().tolist()
    assert all(error <= _get_tolerance(case) for error in errors), f"{case}: relative errors {errors}"
    return max(errors)


def _iterate_oracle_chunks(
    case: Case, module: SelectiveAdversarialLoss, rows: WorkloadInputs
) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
    """Yields each class range, its part of the loss, and its gradients or SelectiveSGD's state."""
    for classes, dropout in _iterate_class_chunks(module, len(rows.features)):
        parameters = [p.detach()[classes].double().requires_grad_() for p in module.parameters()]
        weighting = Weighting(rows.probs, None, None, dropout.seed, True, True, module.pairs_per_sample or 0)
        loss, _ = compute_reference_loss(
            LossArgs(*rows, None, None, dropout.seed, 1.0, 1.0, parameters), weighting, dropout
        )
        loss.backward()
        expected = [parameter.grad for parameter in parameters]
        if case.uses_selective_sgd:
            (optimizer := torch.optim.SGD(parameters, **SGD_SETTINGS)).step()
            expected = [*(entry["momentum_buffer"] for entry in optimizer.state.values()), *parameters]
        yield classes, loss.detach(), [tensor.detach() for tensor in expected]


@torch.no_grad()
def check_baselines(
    case: Case, module: SelectiveAdversarialLoss, dense: DenseBaseline, *sparse: SparseBaseline
) -> None:
    """Checks that the baselines compute the same loss as `module`, without dropout."""
    inputs = case.create_inputs()
    pair_weights = case.compute_pair_weights()
    features, _, is_source = inputs.to_rows()
    logits = module.eval().logits(features).float()
    labels = is_source.float()[:, None].expand_as(logits)
    sparse_loss = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, labels, pair_weights, reduction="sum"
    )
    pairs_per_sample = module.pairs_per_sample
    module.pairs_per_sample = None
    assert _compute_relative_error(dense.eval()(*inputs), module(*inputs)) <= _get_tolerance(case)
    for baseline in sparse:
        with torch.autocast(case.device, torch.bfloat16, enabled=case.autocast):
            assert _compute_relative_error(
                baseline.eval()(features, baseline.create_plan(pair_weights, is_source)), sparse_loss
            ) <= _get_tolerance(case)
    module.pairs_per_sample = pairs_per_sample
    for model in (module, dense, *sparse):
        model.train()


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.detach().double() - expected).norm() / expected.norm()).item()
