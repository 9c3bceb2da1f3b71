"""Encoders of arrays: a small CNN for signals and small images, or a custom module."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from pda_fast.data.augmentation import apply_random_warp
from pda_fast.models.encoder import Encoder, build_custom_module, is_custom_name

SMALL_CNN = "small_cnn"
BLOCK_CHANNELS = (16, 32, 64)  # Any further block has the last channel count.
MAX_OUTPUT_SIZE = 4  # Maximum size of the final feature map along each spatial axis.


class SmallCNN(nn.Module):
    """Maps [n, channels, length] or [n, channels, height, width] to [n, features].

    Its input has two copies of each row: one normalized by the source's statistics, and one by its own,
    which is invariant to gain and offset.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        channels, *spatial_sizes = input_shape
        spatial_sizes = [1, *spatial_sizes][-2:]  # A signal is treated as an image of height 1.
        self.register_buffer("shift", torch.zeros(channels, 1, 1))
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        # A 1-D block has as many taps, and reduces the input as much, as a 2-D one.
        kernel_length, stride = (9, 4) if min(spatial_sizes) == 1 else (3, 2)
        kernel_size = [kernel_length if axis_size > 1 else 1 for axis_size in spatial_sizes]
        blocks: list[nn.Module] = []
        in_channels = 2 * channels
        while max(spatial_sizes) > MAX_OUTPUT_SIZE or len(blocks) < len(BLOCK_CHANNELS):
            pool_size = [stride if axis_size > MAX_OUTPUT_SIZE else 1 for axis_size in spatial_sizes]
            out_channels = BLOCK_CHANNELS[min(len(blocks), len(BLOCK_CHANNELS) - 1)]
            blocks.append(_build_block(in_channels, out_channels, kernel_size, pool_size))
            in_channels = out_channels
            spatial_sizes = [
                math.ceil(axis_size / factor)
                for axis_size, factor in zip(spatial_sizes, pool_size, strict=True)
            ]
        self.blocks = nn.Sequential(*blocks).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def fit_normalization(self, source: Tensor) -> None:
        """Sets each channel's shift and scale from the rows `source` [n, channels, ...]."""
        deviation, mean = torch.std_mean(source.double().transpose(0, 1).flatten(1), dim=1, correction=0)
        self.shift.copy_(mean[:, None, None])
        self.scale.copy_(1 / deviation.where(deviation > 0, 1)[:, None, None])

    def forward(self, inputs: Tensor) -> Tensor:
        rows = ((inputs[:, :, None] if inputs.ndim == 3 else inputs) - self.shift) * self.scale
        # asinh keeps one outlier from dominating the batch statistics.
        channels = torch.cat([rows.asinh(), layer_norm(rows, rows.shape[1:])], 1)
        return self.blocks(channels.contiguous(memory_format=torch.channels_last)).flatten(1)


def _build_block(
    in_channels: int, out_channels: int, kernel_size: list[int], pool_size: list[int]
) -> nn.Module:
    """Pooling precedes the batch norm and the ReLU, which then process a quarter of the values."""
    height, width = kernel_size
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, (height, width), padding=(height // 2, width // 2), bias=False),
        nn.MaxPool2d((pool_size[0], pool_size[1]), ceil_mode=True),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class ArrayEncoder(Encoder):
    """Encodes rows of `input_shape`. `name` is `SMALL_CNN` or a "module:Class", which may be `pretrained`."""

    def __init__(self, name: str, input_shape: Sequence[int], pretrained: bool) -> None:
        pretrained = pretrained and is_custom_name(name)
        body = build_custom_module(name) if is_custom_name(name) else SmallCNN(input_shape)
        super().__init__(name, body, input_shape, pretrained, from_scratch=not pretrained)
        self.has_spatial_inputs = len(input_shape) > 1

    def augment(self, inputs: Tensor) -> Tensor:
        return apply_random_warp(inputs) if self.has_spatial_inputs else inputs
