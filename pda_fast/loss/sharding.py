"""Discriminators sharded by class over ranks, which then exchange features, never parameter gradients."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.utils.weak import WeakTensorKeyDictionary

from pda_fast.ops.kernel_args import LOSS, PLANNED_WEIGHT
from pda_fast.ops.loss_args import LossArgs
from pda_fast.ops.pair_weights import apply_labels
from pda_fast.optim.deferred_gradient import mark_sharded_gradient
from pda_fast.storage.shard_keys import SHARD_NAME_PREFIX


class Shard:
    """This rank's range of classes. All ranks must call the methods that gather, sum or reduce."""

    def __init__(self, group: distributed.ProcessGroup, num_classes: int) -> None:
        self.group = group
        self.num_classes = num_classes
        self.rank = distributed.get_rank(group)
        self.world_size = distributed.get_world_size(group)
        if num_classes < self.world_size:
            raise ValueError(
                f"num_classes is {num_classes}, but process_group has {self.world_size} ranks; omit "
                "process_group= and wrap the loss in DistributedDataParallel."
            )
        class_boundaries = [num_classes * rank // self.world_size for rank in range(self.world_size + 1)]
        self.class_counts = [stop - start for start, stop in pairwise(class_boundaries)]
        self.classes = range(class_boundaries[self.rank], class_boundaries[self.rank + 1])
        self._tracked_parameters = WeakTensorKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A process group cannot be copied.

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint.state_dict looks up each part of a state's keys as an attribute."""
        if name.startswith(SHARD_NAME_PREFIX):
            raise AttributeError(
                "get_state_dict() and set_state_dict() cannot gather a loss built with process_group=. Pass "
                "its own state_dict() to torch.distributed.checkpoint, or save full_state_dict()."
            )
        raise AttributeError(f"'Shard' object has no attribute {name!r}")

    def track_gradients(self, parameters: list[Tensor]) -> None:
        """Makes clipping the gradients of `parameters` by their local norm raise."""
        for parameter in parameters:
            is_trained = parameter.is_leaf and parameter.requires_grad
            if self.world_size > 1 and is_trained and parameter not in self._tracked_parameters:
                self._tracked_parameters[parameter] = True
                parameter.register_post_accumulate_grad_hook(mark_sharded_gradient)

    def select_local_classes(self, stacked: Tensor) -> Tensor:
        """Returns this rank's slice of `stacked` [num_classes, ...]."""
        return stacked[self.classes.start : self.classes.stop]

    def gather_classes(self, stacked: Tensor) -> Tensor:
        """Returns [num_classes, ...] from each rank's `stacked` [len(classes), ...]."""
        return _AllGather.apply(stacked, self.class_counts, self)

    def sum_over_ranks(self, value: Tensor) -> Tensor:
        """Returns the detached sum of each rank's `value`."""
        value = value.detach().clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(value, group=self.group)
        return value

    def gather_rows(self, args: LossArgs) -> LossArgs:
        """Returns `args` with all ranks' rows, in rank order, and with the first rank's seed."""
        probs = apply_labels(args.probs.detach(), args.is_source, args.labels)
        header = torch.stack([args.seed.new_tensor(len(args.features)), args.seed])
        headers = _AllGather.apply(header[None], [1] * self.world_size, self)
        row_counts = headers[:, 0].tolist()
        return args._replace(
            features=_AllGather.apply(args.features, row_counts, self),
            probs=_AllGather.apply(probs, row_counts, self),
            is_source=_AllGather.apply(args.is_source, row_counts, self),
            labels=None,
            seed=headers[0, 1].clone(),
            reverse=args.reverse
            * self.world_size,  # DistributedDataParallel averages the encoder's gradient.
        )

    def reduce_loss(self, loss: Tensor, loss_stats: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss and `loss_stats` of all classes, from those of this rank's classes."""
        summed_slice = slice(LOSS, PLANNED_WEIGHT + 1)  # The other entries already cover all classes.
        reduced_stats = self.sum_over_ranks(torch.cat([loss.reshape(1), loss_stats[summed_slice]]))
        return reduced_stats[0] + (loss - loss.detach()), torch.cat(
            [reduced_stats[1:].float(), loss_stats[summed_slice.stop :]]
        )

    def compute_logits(self, features: Tensor, compute_local_logits: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns [n, K] for this rank's `features`. `compute_local_logits` covers this rank's classes."""
        row_count = torch.tensor([len(features)], device=features.device)
        row_counts = _AllGather.apply(row_count, [1] * self.world_size, self).tolist()
        local_logits = compute_local_logits(_AllGather.apply(features, row_counts, self))
        return self.gather_classes(local_logits.T).T.split(row_counts)[self.rank]


class _AllGather(torch.autograd.Function):
    """Concatenates the ranks' tensors, of `lengths` rows. Backward sums the gradients over ranks."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, lengths: list[int], shard: Shard) -> Tensor:
        ctx.lengths = lengths
        ctx.shard = shard
        padded_rows = local.new_zeros(max(lengths), *local.shape[1:])
        padded_rows[: len(local)] = local
        gathered_rows = [torch.empty_like(padded_rows) for _ in lengths]
        distributed.all_gather(gathered_rows, padded_rows, group=shard.group)
        return torch.cat([rows[:length] for rows, length in zip(gathered_rows, lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A sharded loss has no second derivative; omit process_group= for create_graph=True."
            )
        return ctx.shard.sum_over_ranks(gradient).split(ctx.lengths)[ctx.shard.rank], None, None
