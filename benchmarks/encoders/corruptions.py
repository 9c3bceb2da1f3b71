"""Corruptions of a photograph of 256 × 256 pixels."""

import numpy as np
from PIL import Image, ImageFilter


def _add_noise(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image)
    return Image.fromarray((pixels + rng.normal(0, 40, pixels.shape)).clip(0, 255).astype(np.uint8))


def _apply_blur(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(3.5))


def _apply_frosted_glass(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image)
    grid = np.indices(pixels.shape[:2])
    rows, columns = (grid + rng.integers(-4, 5, grid.shape)).clip(0, len(pixels) - 1)
    return Image.fromarray(pixels[rows, columns])


def _add_stripes(image: Image.Image, _: np.random.Generator) -> Image.Image:
    pixels = np.array(image)
    pixels[np.arange(len(pixels)) % 16 < 4] //= 3
    return Image.fromarray(pixels)


def _apply_dithering(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.convert("1").convert("RGB")


CORRUPTIONS = {
    "noise": _add_noise,
    "blur": _apply_blur,
    "frosted_glass": _apply_frosted_glass,
    "blinds": _add_stripes,
    "dither": _apply_dithering,
}
