"""The arguments of a backend. csrc/common/ mirrors the tuples that the C++ kernels read by field name.

Shapes use n for rows, D for `in_features` and K for classes. A pair is one row at one class's discriminator.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Indices into `loss_stats`, the float32 vector that a forward pass accumulates.
LOSS, CORRECT_WEIGHT, PLANNED_WEIGHT, SOURCE_WEIGHT, TARGET_WEIGHT = range(5)
LOSS_STATS_SIZE = 5

# See `pair_weights.compute_class_damping`. csrc/cpu/pair_weights.h repeats these constants.
MIN_DAMPED_OVERLAP = 0.1  # This exceeds the sampling noise of a uniform source batch.
DAMPING_SLOPE = 256.0

# Error messages that every backend shares.
NEGATIVE_PROBS = "probs has negative entries; pass logits.softmax(1), not logits or log-probabilities."
NEGATIVE_CLASS_WEIGHTS = "class_weights has negative entries; pass weights of zero or more."
UNKNOWN_LABEL = "labels has an entry of num_classes or more on a source row; mark an unknown class with -1."


def get_widest_float(device: torch.device) -> torch.dtype:
    """Returns float64, or float32 on MPS, which has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def compute_dropout_cutoff(rate: float) -> int:
    """Returns `Dropout.cutoff` for a dropout `rate` in [0, 1), which is rounded to 16 bits."""
    return min(round(rate * 2**16), 2**16 - 1) << 16


def draw_seed(reference: Tensor, is_needed: bool) -> Tensor:
    """Returns a 0-d int64 seed on the device of `reference`, uninitialized unless `is_needed`.

    The seed is drawn outside the custom ops, or torch.compile would deduplicate two identical calls.
    """
    if is_needed:
        return torch.randint(2**62, (), device=reference.device)
    return reference.new_empty(size=(), dtype=torch.int64)


def to_kernel_scalar(value: Tensor | float) -> Tensor | float:
    """Converts a scalar to a float or, if it is a GPU tensor, to a 0-d float32 tensor on that GPU."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.detach().float().reshape(())
    return float(value)


class UpstreamGrads(NamedTuple):
    """The gradients are scaled by `loss_grad`; the features' also by −`reverse`, the others by `gain`."""

    loss_grad: Tensor
    reverse: Tensor | float
    gain: Tensor | float


class Layout(NamedTuple):
    """The layer widths, and each hidden layer's column offsets in `Factors.matrix`."""

    widths: tuple[int, ...]  # in_features, *hidden, 1
    activations: tuple[int, ...]
    preactivation_grads: tuple[int, ...]
    row_stride: int
    has_bit_mask: bool = False  # See `compute_bit_mask_layout`.


@cache
def compute_layout(widths: tuple[int, ...], on_cpu: bool) -> Layout:
    """Returns the factor layout for layer `widths`, each padded to a multiple of 16 columns."""
    padded_widths = [-(-width // 16) * 16 for width in widths[1:-1]]
    *offsets, end_column = accumulate(padded_widths * 2, initial=0)
    # On a CPU, `row_stride` is an odd number of cache lines, or all rows would map to the same cache sets.
    row_stride = end_column + 16 if padded_widths and on_cpu else end_column
    return Layout(
        widths, tuple(offsets[: len(padded_widths)]), tuple(offsets[len(padded_widths) :]), row_stride
    )


@cache
def compute_bit_mask_layout(widths: tuple[int, ...]) -> Layout:
    """Returns a float32 layout whose last hidden layer is one bit per unit, in 32-bit words.

    The bits mark the units that ReLU and dropout keep, and start at column `activations[-1]`. Computing the
    gradients from them also requires the parameters.
    """
    prefix_layout = compute_layout((*widths[:-2], 1), on_cpu=False)
    end_column = prefix_layout.row_stride
    word_count = -(-widths[-2] // 32)
    row_stride = (end_column + word_count + 15) // 16 * 16 | 16 if end_column else word_count
    return Layout(
        widths,
        (*prefix_layout.activations, end_column),
        (*prefix_layout.preactivation_grads, end_column),
        row_stride,
        True,
    )


@cache
def compute_forward_layout(widths: tuple[int, ...], on_cpu: bool) -> Layout:
    """Returns the layout for logits only: no gradients and, on a GPU, no last hidden layer."""
    layout = compute_layout(widths, on_cpu)
    row_stride = layout.preactivation_grads[0] | 16 if on_cpu else layout.activations[-1]
    return layout._replace(row_stride=row_stride)


def get_widths(parameters: Sequence[Tensor]) -> tuple[int, ...]:
    """Returns `Layout.widths` for stacked `parameters`: the weights [K, out, in], then the biases."""
    return (*(int(weight.shape[2]) for weight in parameters[: len(parameters) // 2]), 1)


class Discriminators(NamedTuple):
    """The stacked discriminators, contiguous and of one dtype."""

    parameters: Sequence[Tensor]  # The weights [K, out, in], then the biases [K, out].
    momenta: Sequence[Tensor]  # One buffer per parameter; empty without momentum.
    pending: Tensor | None  # [K, 2, 2] float64: maps stored (weight, momentum) to their current values.
    layout: Layout

    @property
    def class_count(self) -> int:
        return self.parameters[0].shape[0]

    @property
    def dtype_code(self) -> int:
        return KERNEL_DTYPES.index(self.parameters[0].dtype)

    def select_classes(self, classes: range) -> "Discriminators":
        """Returns a view of the discriminators of `classes`."""
        if len(classes) == self.class_count:
            return self
        class_slice = slice(classes.start, classes.stop)
        return Discriminators(
            [parameter.detach()[class_slice] for parameter in self.parameters],
            [momentum[class_slice] for momentum in self.momenta],
            None if self.pending is None else self.pending[class_slice],
            self.layout,
        )


class BatchInputs(NamedTuple):
    features: Tensor  # [n, D], contiguous, in the backend's compute dtype
    is_source: Tensor  # [n] bool


class Weighting(NamedTuple):
    """The inputs that decide which pairs are computed, and at what weight."""

    probs: Tensor  # [n, K]
    class_weights: Tensor | None  # [K]
    labels: Tensor | None  # [n]: a source row with a label of 0 or more counts at that class only.
    seed: Tensor  # 0-d int64
    balance_domains: bool
    skip_negligible: bool
    pairs_per_sample: int  # 0 for exact mode


class Pairs(NamedTuple):
    """The selected pairs in CSR form: class k has offsets[k] to offsets[k + 1], rows ascending."""

    offsets: Tensor  # [K + 1] int64
    rows: Tensor  # [capacity] int32; entries past offsets[K] are padding.
    weights: Tensor | None  # [capacity] float32. None requests logits in `Factors.logit_grads`.


class Factors(NamedTuple):
    """The factors of the parameter gradients. Row p belongs to pair offsets[0] + p.

    A layer's weight gradient is Σ logit_grad · preactivation_gradsᵀ · layer inputs, over the class's pairs.
    """

    matrix: Tensor  # [capacity, row_stride]: each hidden layer's activations, and d logit / d preactivation
    logit_grads: Tensor  # [capacity] float32: d loss / d logit

    @property
    def preactivation_grads_are_scaled(self) -> bool:
        """bfloat16 gradients are premultiplied by `logit_grads` for tensor cores; float16 would underflow."""
        return self.matrix.dtype == torch.bfloat16


class Dropout(NamedTuple):
    seed: Tensor  # 0-d int64
    first_class: int
    cutoff: int  # The dropout rate times 2³²; a multiple of 2¹⁶.

    @property
    def scale(self) -> float:
        return 2**32 / (2**32 - self.cutoff)


class PassArgs(NamedTuple):
    """A batch's pairs for a range of classes, and the buffers for their factors."""

    batch: BatchInputs
    pairs: Pairs
    factors: Factors
    dropout: Dropout
    # `store_gradients` reads `discriminators` if the layout has a bit mask.
    discriminators: Discriminators | None = None


class SavedBuffers(NamedTuple):
    """The tensors saved for backward. The inputs are copies, so the caller may modify the originals."""

    features: Tensor
    is_source: Tensor
    seed: Tensor
    # `feature_grad` assumes an upstream gradient of 1 and is not reversed. It is empty if not needed.
    feature_grad: Tensor
    offsets: Tensor
    rows: Tensor
    weights: Tensor
    matrix: Tensor  # `matrix` and `logit_grads` are empty if backward recomputes the factors.
    logit_grads: Tensor

    @property
    def batch(self) -> BatchInputs:
        return BatchInputs(self.features, self.is_source)
