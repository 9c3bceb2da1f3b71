"""The value-independent configuration of a call, computed once and cached."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pda_fast.ops import buffers, launch_recorder
from pda_fast.ops.backends import BACKENDS, load_backend
from pda_fast.ops.kernel_args import (
    KERNEL_DTYPES,
    Discriminators,
    SavedBuffers,
    compute_bit_mask_layout,
    compute_layout,
    get_widths,
)

T = TypeVar("T")

# 512 rows × 1,000 classes × 256 hidden units need 1 GiB of factors; 4,096 rows would need 8 GiB.
MAX_SAVED_FACTOR_BYTES = 2 * 2**30
MAX_CHUNK_FACTOR_BYTES = 2**29
MAX_CACHED_PLANS = 256
MIN_BIT_MASK_ACTIVATIONS = 2**19  # Below this count, the activations fit in cache.

# The key is the call signature. An eager call (loss/dispatch.py) and a custom op each look up one entry.
plan_cache: dict[Hashable, Any] = {}


def add_to_plan_cache(key: Hashable, value: T) -> T:
    """Stores and returns `value`. A cache of `MAX_CACHED_PLANS` entries is emptied first."""
    if len(plan_cache) >= MAX_CACHED_PLANS:
        plan_cache.clear()
    plan_cache[key] = value
    return value


class PlanOptions(NamedTuple):
    """The constants of a call. All are integers, so that a custom op can take them as one list."""

    backend_index: int
    dtype_index: int  # The index in `KERNEL_DTYPES` of the GEMM input dtype.
    feature_dtype_index: int
    total_class_count: int  # The number of classes over all ranks.
    first_class: int  # The first class index of this rank's shard.
    dropout_cutoff: int
    pairs_per_sample: int
    balance_domains: int
    skip_negligible: int
    need_feature_grad: int
    need_parameter_grads: int
    can_defer_gradients: int  # SelectiveSGD will consume the parameter gradients.


class ExecutionPlan:
    """The backend, buffer layout and recorded launches for calls with `row_count` rows.

    Only the shapes, dtype and device of `parameters` are read. `row_count` is symbolic during tracing.
    """

    def __init__(self, options: PlanOptions, row_count: int, parameters: Sequence[Tensor]) -> None:
        widths = get_widths(parameters)
        self.options = options
        self.row_count = row_count
        self.class_count = int(parameters[0].shape[0])
        self.device = parameters[0].device
        self.backend = load_backend(BACKENDS[options.backend_index])
        self.dtype = KERNEL_DTYPES[options.dtype_index]
        self.parameter_dtype = parameters[0].dtype
        self.feature_dtype = KERNEL_DTYPES[options.feature_dtype_index]
        self.parameter_shapes = [
            *((self.class_count, out_width, in_width) for in_width, out_width in pairwise(widths)),
            *((self.class_count, out_width) for out_width in widths[1:]),
        ]
        self.feature_grad_shape = (row_count if options.need_feature_grad else 0, widths[0])

        max_pairs = options.total_class_count
        pair_capacity = row_count * min(options.pairs_per_sample or max_pairs, max_pairs)
        if _should_use_bit_mask(options, pair_capacity, widths):
            self.layout = compute_bit_mask_layout(widths)
        else:
            self.layout = compute_layout(widths, self.device.type == "cpu")
        self._pair_bytes = self.layout.row_stride * self.dtype.itemsize + 4
        factor_bytes = pair_capacity * self._pair_bytes
        budget_bytes = MAX_SAVED_FACTOR_BYTES * _get_memory_budget_factor(self.device)
        self.saves_factors = bool(options.need_parameter_grads and factor_bytes <= budget_bytes)
        self.is_chunked = not self.saves_factors and factor_bytes > MAX_CHUNK_FACTOR_BYTES
        # Recomputed factors would be wrong if the parameters changed between backward and the step.
        self.defers_gradients = bool(options.can_defer_gradients) and self.saves_factors
        self.stores_gradients = bool(options.need_parameter_grads) and not self.defers_gradients

        saved_pair_count = pair_capacity if self.saves_factors else 0
        self._buffer_specs = {
            "features": ((row_count, widths[0]), self.dtype),
            "is_source": ((row_count,), torch.bool),
            "seed": ((), torch.int64),
            "feature_grad": (self.feature_grad_shape, torch.float32),
            "offsets": ((options.total_class_count + 1,), torch.int64),
            "rows": ((pair_capacity,), torch.int32),
            "weights": ((pair_capacity,), torch.float32),
            "matrix": ((saved_pair_count, self.layout.row_stride), self.dtype),
            "logit_grads": ((saved_pair_count,), torch.float32),
        }
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._buffer_specs.values()]
        *self._offsets, self.saved_bytes = accumulate(map(buffers.align_size, self._sizes), initial=0)
        self._launch_sequences: dict[Hashable, launch_recorder.LaunchSequence] = {}

    def unpack_buffers(self, memory: Tensor) -> SavedBuffers:
        """Returns typed views of `memory`, a call's single allocation of `saved_bytes` bytes."""
        regions = zip(self._buffer_specs.items(), self._offsets, self._sizes, strict=True)
        return SavedBuffers(
            **{
                name: memory[offset : offset + byte_count].view(dtype).view(shape)
                for (name, (shape, dtype)), offset, byte_count in regions
            }
        )

    def build_discriminators(
        self, stacked: Sequence[Tensor], pending: Tensor | None = None
    ) -> Discriminators:
        """Builds `Discriminators` from `stacked`: the parameters, followed by any momentum buffers."""
        parameter_count = len(self.parameter_shapes)
        return Discriminators(stacked[:parameter_count], stacked[parameter_count:], pending, self.layout)

    def split_classes(self) -> list[range]:
        """Returns the ranges of classes whose factors fit in `MAX_CHUNK_FACTOR_BYTES`."""
        if not self.is_chunked:
            return [range(self.class_count)]
        return split_range(self.class_count, MAX_CHUNK_FACTOR_BYTES // (self.row_count * self._pair_bytes))

    def run_kernels(self, function: Callable[..., None], *arguments: launch_recorder.Value) -> None:
        """Calls `function(self, *arguments)`, or replays the launches that an earlier call recorded.

        The first argument is a tensor. All tensors are contiguous, and match this plan's shapes and dtypes.
        """
        replay_key = self.backend.get_replay_key(self.dtype)
        # Do not replay chunked calls: eager chunks reuse one scratch buffer, and a replay would not.
        if replay_key is None or self.is_chunked:
            return function(self, *arguments)
        argument_kinds, argument_values = launch_recorder.read_values(arguments)
        cache_key = (function, replay_key, argument_kinds)
        if launch_sequence := self._launch_sequences.get(cache_key):
            return launch_sequence.replay(argument_values)
        if launch_sequence := launch_recorder.record(partial(function, self), arguments):
            self._launch_sequences[cache_key] = launch_sequence


def get_execution_plan(options: PlanOptions, row_count: int, parameters: Sequence[Tensor]) -> ExecutionPlan:
    """Returns the cached plan for a custom op's call, or a new one if `row_count` is symbolic."""
    if not isinstance(row_count, int):
        return ExecutionPlan(options, row_count, parameters)
    first_weight = parameters[0]
    cache_key = (
        options,
        row_count,
        int(first_weight.shape[0]),
        get_widths(parameters),
        first_weight.dtype,
        first_weight.device,
    )
    return plan_cache.get(cache_key) or add_to_plan_cache(
        cache_key, ExecutionPlan(options, row_count, parameters)
    )


def split_range(count: int, chunk_size: int) -> list[range]:
    """Splits `range(count)` into ranges of `chunk_size` elements, or of one if `chunk_size` is 0."""
    chunk_size = max(chunk_size, 1)
    return [range(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


def _should_use_bit_mask(options: PlanOptions, pair_capacity: int, widths: tuple[int, ...]) -> bool:
    """Returns whether storing the last hidden layer's activations costs more than reading its weights again.

    Deferred gradients cannot use a bit mask, since they outlive the parameter values that it requires.
    """
    if BACKENDS[options.backend_index] != "cpu" or options.can_defer_gradients or len(widths) < 3:
        return False
    has_many_pairs = 2 * pair_capacity >= options.total_class_count * widths[-3]
    return bool(has_many_pairs and pair_capacity * widths[-2] >= MIN_BIT_MASK_ACTIVATIONS)


@cache
def _get_memory_budget_factor(device: torch.device) -> float:
    """Returns the multiplier of `MAX_SAVED_FACTOR_BYTES` for `device`, from 1 to 4.

    A large GPU saves factors of up to 1/16 of its memory, as long as pair indices fit in 32 bits.
    """
    total_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return min(max(total_bytes / 2**35, 1), 4)
