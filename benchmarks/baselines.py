"""The loss in plain PyTorch: dense over all pairs, and sparse over only those that pda_fast computes."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import WorkloadInputs
from pda_fast import SelectiveAdversarialLoss
from pda_fast.ops.pair_weights import compute_class_damping


class _GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return -gradient


def _compute_weighted_bce(logits: Tensor, probs: Tensor, is_source: Tensor) -> Tensor:
    source_mask = is_source.to(probs.dtype)
    class_sums = torch.stack([1 - source_mask, source_mask]) @ probs
    gamma = class_sums[0] * compute_class_damping(class_sums)
    row_totals = probs @ gamma
    scales = 0.5 / torch.where(is_source, source_mask @ row_totals, (1 - source_mask) @ row_totals)
    weights = probs * gamma * scales[:, None]
    labels = is_source.float()[:, None].expand_as(logits)
    return functional.binary_cross_entropy_with_logits(
        logits.float(), labels, weights.float(), reduction="sum"
    )


class DenseBaseline(nn.Module):
    """One addmm over the stacked first layers, then baddbmm, laid out so that no gradient is copied.

    With `grouped`, hidden-to-hidden layers use grouped_mm, which does not apply to the other layers.
    """

    def __init__(self, module: SelectiveAdversarialLoss, grouped: bool = False) -> None:
        super().__init__()
        self.dropout = module.dropout
        self.classes = module.num_classes
        self.grouped = grouped
        first_weight, *later_weights = (weight.detach() for weight in module.weights)
        self.first = nn.Parameter(first_weight.flatten(0, 1).clone())
        self.later = nn.ParameterList(
            weight.mT.clone(memory_format=torch.contiguous_format) for weight in later_weights
        )
        self.first_bias = nn.Parameter(module.biases[0].detach().flatten().clone())
        self.later_biases = nn.ParameterList(
            bias.detach()[:, None].clone() for bias in list(module.biases)[1:]
        )

    def forward(self, features: Tensor, probs: Tensor, is_source: Tensor) -> Tensor:
        features, probs, is_source = WorkloadInputs(features, probs, is_source).to_rows()
        return _compute_weighted_bce(self.compute_logits(_GradientReversal.apply(features)), probs, is_source)

    def compute_logits(self, features: Tensor) -> Tensor:
        x = torch.addmm(self.first_bias, features, self.first.T)
        if len(self.later):
            x = x.view(len(x), self.classes, -1).transpose(0, 1)
            for weight, bias in zip(self.later, self.later_biases, strict=True):
                x = functional.dropout(x.relu(), self.dropout, self.training)
                if self.grouped and weight.shape[2] > 1:
                    x = functional.grouped_mm(x.contiguous(), weight) + bias
                else:
                    x = torch.baddbmm(bias, x, weight)
            x = x.squeeze(2).T
        return x


class PairPlan(NamedTuple):
    """The selected pairs, sorted by class."""

    classes: Tensor
    rows: Tensor
    weights: Tensor
    labels: Tensor
    rows_by_class: dict[int, Tensor]  # The row indices of each class that has pairs.
    ends: Tensor  # [K] int32


class SparseBaseline(nn.Module):
    """Computes only the pairs of a `PairPlan`."""

    ALIGNMENT = 1  # Each class's pairs are padded to a multiple of this.

    def __init__(self, module: SelectiveAdversarialLoss) -> None:
        super().__init__()
        self.dropout = module.dropout

    def create_plan(self, weights: Tensor, is_source: Tensor) -> PairPlan:
        is_selected = functional.pad(weights.T > 0, (0, self.ALIGNMENT))
        padding = -is_selected.sum(1, keepdim=True) % self.ALIGNMENT
        is_selected[:, len(weights) :] = torch.arange(self.ALIGNMENT, device=weights.device) < padding
        classes, padded_rows = is_selected.nonzero().T.contiguous()
        rows = padded_rows % len(weights)
        pair_counts = is_selected.sum(1)
        rows_by_class = {
            k: class_rows for k, class_rows in enumerate(rows.split(pair_counts.tolist())) if len(class_rows)
        }
        pair_weights = weights[rows, classes] * (padded_rows == rows)
        return PairPlan(
            classes, rows, pair_weights, is_source[rows].float(), rows_by_class, pair_counts.cumsum(0).int()
        )

    def forward(self, features: Tensor, plan: PairPlan) -> Tensor:
        logits = self.compute_logits(_GradientReversal.apply(features), plan).float()
        return functional.binary_cross_entropy_with_logits(logits, plan.labels, plan.weights, reduction="sum")

    def apply_activation(self, x: Tensor) -> Tensor:
        return functional.dropout(x.relu(), self.dropout, self.training)

    def compute_logits(self, features: Tensor, plan: PairPlan) -> Tensor:
        raise NotImplementedError

    def get_active_parameters(self, plan: PairPlan) -> list[nn.Parameter]:
        return list(self.parameters())


class LoopedBaseline(SparseBaseline):
    """The CPU baseline: it has parameters for each class, and loops over the classes that have pairs."""

    def __init__(self, module: SelectiveAdversarialLoss, gather_once: bool) -> None:
        super().__init__(module)
        self.gather_once = gather_once
        self.layers = [
            [
                (nn.Parameter(weight[k].detach().clone()), nn.Parameter(bias[k].detach().clone()))
                for weight, bias in zip(module.weights, module.biases, strict=True)
            ]
            for k in range(module.num_classes)
        ]

    def get_active_parameters(self, plan: PairPlan) -> list[nn.Parameter]:
        return [parameter for k in plan.rows_by_class for layer in self.layers[k] for parameter in layer]

    def compute_logits(self, features: Tensor, plan: PairPlan) -> Tensor:
        if self.gather_once:
            inputs = features.index_select(0, plan.rows).split(
                [len(class_rows) for class_rows in plan.rows_by_class.values()]
            )
        else:
            inputs = (features.index_select(0, class_rows) for class_rows in plan.rows_by_class.values())
        logits = []
        for k, x in zip(plan.rows_by_class, inputs, strict=True):
            for depth, layer in enumerate(self.layers[k]):
                x = functional.linear(self.apply_activation(x) if depth else x, *layer)
            logits.append(x)
        return torch.cat(logits)[:, 0]


class GroupedBaseline(SparseBaseline):
    """The GPU baseline: one grouped_mm for each hidden layer. Every width must be a multiple of 8."""

    ALIGNMENT = 8  # grouped_mm's backward requires 16-byte alignment.

    def __init__(self, module: SelectiveAdversarialLoss) -> None:
        super().__init__(module)
        self.weights = deepcopy(module.weights)
        self.biases = deepcopy(module.biases)

    def compute_logits(self, features: Tensor, plan: PairPlan) -> Tensor:
        device = features.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
        x = features.index_select(0, plan.rows)
        *hidden_layers, (head, head_bias) = zip(self.weights, self.biases, strict=True)
        for weight, bias in hidden_layers:
            x = functional.grouped_mm(x.to(dtype), weight.to(dtype).mT, offs=plan.ends)
            x = self.apply_activation(x + bias.index_select(0, plan.classes))
        return (x * head[:, 0].index_select(0, plan.classes)).sum(1) + head_bias[:, 0].index_select(
            0, plan.classes
        )
