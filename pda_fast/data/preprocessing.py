"""Convert decoded images to a backbone's input: resize each, then crop and normalize whole batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

from pda_fast.data.images import DECODER_VERSION

# Longer images are cropped before resizing: a strip one pixel high would be enlarged to gigabytes.
MAX_ASPECT_RATIO = 8


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop a square of `size` pixels, and normalize. The defaults are the papers'."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    crop_fraction: float = 224 / 256
    interpolation: str = "bilinear"
    keep_aspect: bool = False  # Resize the shorter edge to `side`, instead of both edges.
    decoder_version: int = DECODER_VERSION  # See `pda_fast.data.images`.

    def __post_init__(self) -> None:
        # JSON gives lists, and equal preprocessing must have an equal key in the feature cache.
        vars(self).update(mean=tuple(self.mean), std=tuple(self.std))

    @property
    def side(self) -> int:
        """The length of the shorter edge after resizing, in pixels."""
        return (math.floor if self.keep_aspect else round)(self.size / self.crop_fraction)

    def resize_image(self, pixels: np.ndarray) -> Tensor:
        """Resizes uint8 `pixels` [height, width, 3] to a contiguous tensor whose shorter edge is `side`."""
        height = width = self.side
        if self.keep_aspect:
            shorter_edge = min(pixels.shape[:2])
            top, left = (
                max(0, edge_length - MAX_ASPECT_RATIO * shorter_edge) // 2 for edge_length in pixels.shape[:2]
            )
            pixels = pixels[top : pixels.shape[0] - top, left : pixels.shape[1] - left]
            height, width = (self.side * edge_length // shorter_edge for edge_length in pixels.shape[:2])
        # torch's filters are three times as fast as Pillow's, which earlier decoders used, and round a few
        # values in a thousand differently.
        if self.decoder_version >= 3 and self.interpolation in ("bilinear", "bicubic"):
            batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
            resized_batch = interpolate(batch, (height, width), mode=self.interpolation, antialias=True)
            return resized_batch[0].permute(1, 2, 0).contiguous()
        resampling = Image.Resampling[self.interpolation.upper()]
        return torch.from_numpy(np.array(Image.fromarray(pixels).resize((width, height), resampling)))

    def build_batch(self, images: Sequence[Tensor], seeds: Sequence[int] | None = None) -> Tensor:
        """Crops and normalizes resized `images` on their device, to channels-last float32 [n, 3, size, size].

        Without `seeds`, the crops are centered. Otherwise each 32-bit seed encodes a crop and flip.
        """
        if seeds is None:
            crops = [self._crop_image(image, None) for image in images]
        else:
            crops = [self._crop_image(image, seed) for image, seed in zip(images, seeds, strict=True)]
            if flip_indices := [index for index, seed in enumerate(seeds) if seed & 1]:
                flipped_crops = torch.stack([crops[index] for index in flip_indices]).flip(2)
                for index, flipped_crop in zip(flip_indices, flipped_crops.unbind(), strict=True):
                    crops[index] = flipped_crop
        scale, shift = _get_normalization(self, images[0].device)
        shape = (len(crops), self.size, self.size, 3)
        pixels = torch.stack(crops, out=_allocate_tensor(shape, "uint8", scale.device))
        batch = _allocate_tensor(shape, "float32", scale.device).copy_(pixels)
        return torch.addcmul(shift, batch, scale, out=batch).permute(0, 3, 1, 2)

    def transform_image(self, image: Image.Image) -> Tensor:
        """Returns the float32 input [3, size, size] of one PIL `image`, without augmentation."""
        return self.build_batch([self.resize_image(np.array(image.convert("RGB")))])[0].contiguous()

    def _crop_image(self, image: Tensor, seed: int | None) -> Tensor:
        if self.side < self.size:  # A few timm models have a crop fraction above 1, which pads with black.
            padding_height, padding_width = (
                max(0, self.size - edge_length) for edge_length in image.shape[:2]
            )
            image = pad(
                image,
                (
                    0,
                    0,
                    padding_width // 2,
                    (padding_width + 1) // 2,
                    padding_height // 2,
                    (padding_height + 1) // 2,
                ),
            )
        max_top = image.shape[0] - self.size
        max_left = image.shape[1] - self.size
        if seed is None:
            top, left = round(max_top / 2), round(max_left / 2)
        else:  # Bit 0 is the flip, bits 1 to 15 the row, and bits 16 to 31 the column.
            top = (seed & 0xFFFF) // 2 * (max_top + 1) >> 15
            left = (seed >> 16) * (max_left + 1) >> 16
        return image[top : top + self.size, left : left + self.size]


def _allocate_tensor(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    """Allocates CPU memory with NumPy, whose huge pages cause fewer page faults than torch's pages."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, dtype))
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


@lru_cache(maxsize=8)
def _get_normalization(preprocessing: Preprocessing, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the scale and shift [size, 3] of uint8 values. A row vectorizes better than 3 channels."""
    mean, std = (
        torch.tensor(values).expand(preprocessing.size, 3)
        for values in (preprocessing.mean, preprocessing.std)
    )
    return (1 / (255 * std)).contiguous().to(device), (-mean / std).contiguous().to(device)
