"""The classifier that every method trains: backbone, standardizer, neck and head."""

from copy import copy
from typing import Self

import torch
from torch import Tensor, nn

from pda_fast.models.encoder import Encoder
from pda_fast.refinement.outliers import drop_outliers

BOTTLENECK_WIDTH = 256

# A column's standard deviation reflects its importance in an embedding, but only its unit in a table.
# Keeping the deviations, clamped to within this factor of their median, suits both.
MAX_DEVIATION_RATIO = 3.0
# In training, a row's root mean square is clamped to this, so that one row cannot dominate the gradient.
MAX_TRAINING_RMS = 10.0
ROWS_PER_BLOCK = 64  # Keeps the float64 temporaries in cache.


class Standardizer(nn.Module):
    """A fixed shift and scale of `width` columns, so that one learning rate suits features in any unit."""

    shift: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, source: Tensor, target: Tensor, per_column: bool) -> None:
        """Fits to `source` [n, width] and `target` [m, width]. Without `per_column`, all share one scale."""
        source = drop_outliers(source)
        target = drop_outliers(target)
        # Center on the source alone: the target's mean depends on which classes it holds.
        block_sums = [block.double().sum(0) for block in source.split(ROWS_PER_BLOCK)]
        shift = torch.stack(block_sums).sum(0) / len(source)
        deviation = ((_compute_mean_square(source, shift) + _compute_mean_square(target, shift)) / 2).sqrt()
        self.shift.copy_(shift)
        if not deviation.any():
            return
        median = deviation[deviation > 0].median()
        deviation = deviation.where(deviation > 0, median)
        output_deviation = deviation
        if per_column:
            output_deviation = deviation.clamp(median / MAX_DEVIATION_RATIO, median * MAX_DEVIATION_RATIO)
        self.scale.copy_(output_deviation / deviation / output_deviation.square().mean().sqrt())

    def forward(self, features: Tensor) -> Tensor:
        rows = (features - self.shift) * self.scale
        if not self.training:
            return rows
        rms = rows.detach().norm(dim=1, keepdim=True) / rows.shape[1] ** 0.5
        return rows * (MAX_TRAINING_RMS / rms).clamp(max=1)


def _compute_mean_square(rows: Tensor, shift: Tensor) -> Tensor:
    block_sums = [(block - shift).square().sum(0) for block in rows.split(ROWS_PER_BLOCK)]
    return torch.stack(block_sums).sum(0) / len(rows)


class Adapter(nn.Module):
    """A low-rank residual layer that starts as the identity.

    It gives an adversary parameters to train between a frozen backbone and its pretrained head.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, BOTTLENECK_WIDTH)
        self.up = nn.Linear(BOTTLENECK_WIDTH, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.up(self.down(features).relu())


class PretrainedHead(nn.Linear):
    """The backbone's own classifier, which trains at the backbone's learning rate."""


def build_bottleneck(in_width: int) -> nn.Module:
    """Returns a linear layer from `in_width` to `BOTTLENECK_WIDTH` units, followed by a ReLU."""
    return nn.Sequential(nn.Linear(in_width, BOTTLENECK_WIDTH), nn.ReLU())


class Network(nn.Module):
    """inputs → `backbone` → `standardizer` → `neck` → features [n, width] → `head` → logits [n, K].

    Parameters
    ----------
    in_width
        The width of the backbone's output, or of the inputs if there is no backbone.
    num_classes
        K, the number of source classes.
    backbone
        An encoder that is trained with the network.
    pretrained_head
        Whether the head will receive the backbone's own classifier, and so needs no bottleneck.
    linear
        Whether the network is a single linear layer on the standardized features.
    """

    def __init__(
        self,
        in_width: int,
        num_classes: int,
        backbone: Encoder | None = None,
        pretrained_head: bool = False,
        linear: bool = False,
    ) -> None:
        super().__init__()
        self.in_width = in_width
        self.num_classes = num_classes
        self.backbone = backbone
        self.linear = linear
        self.width = in_width if pretrained_head or linear or self.learns_from_scratch else BOTTLENECK_WIDTH
        self.standardizer = Standardizer(in_width)
        self.neck: nn.Module
        self.head: nn.Module
        if pretrained_head:
            self.neck = Adapter(in_width) if backbone is None else nn.Identity()
            self.head = PretrainedHead(in_width, num_classes)
        elif linear or self.learns_from_scratch:
            self.neck = nn.Identity()
            self.head = nn.Linear(in_width, num_classes)
        else:
            self.neck = build_bottleneck(in_width)
            self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(self.width, num_classes))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input row."""
        return (self.in_width,) if self.backbone is None else self.backbone.input_shape

    @property
    def learns_from_scratch(self) -> bool:
        """Whether the backbone starts from random weights."""
        return self.backbone is not None and self.backbone.from_scratch

    def with_backbone(self, backbone: Encoder | None) -> Self:
        """Returns a network that starts with `backbone`, and shares every later layer with this one."""
        network = copy(self)
        network._modules = self._modules.copy()
        network.backbone = backbone
        return network

    def extract(self, inputs: Tensor) -> Tensor:
        """Returns the backbone's output [n, in_width] for `inputs` [n, *input_shape]."""
        return inputs if self.backbone is None else self.backbone(inputs)

    def embed(self, inputs: Tensor) -> Tensor:
        """Returns the standardized embedding [n, in_width] of `inputs`."""
        return self.standardizer(self.extract(inputs))

    def classify(self, embedding: Tensor) -> Tensor:
        """Returns the logits [n, K] of `embedding` [n, in_width]."""
        return self.head(self.neck(embedding))

    def encode(self, inputs: Tensor) -> Tensor:
        """Returns the features [n, width] that the head and the discriminators receive."""
        return self.neck(self.embed(inputs))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encode(inputs)  # [n, width]
        return features, self.head(features)  # [n, K]
