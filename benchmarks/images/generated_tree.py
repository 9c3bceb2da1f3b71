"""Generate a class-directory tree of ImageNet's shape from hard links to a few 500 × 375 JPEGs."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

JPEG_SIZE = (500, 375)


def write_jpegs(directory: Path, count: int) -> list[str]:
    """Writes `count` images of multi-scale noise, of about ImageNet's mean file size (110 kB)."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    files = [str(directory / f"{index}.jpg") for index in range(count)]
    for file in files:
        octaves = (
            Image.fromarray(rng.integers(256, size=(height, height * 4 // 3, 3), dtype=np.uint8))
            for height in (3, 12, 48, 192)
        )
        pixels = np.mean([octave.resize(JPEG_SIZE, Image.Resampling.BICUBIC) for octave in octaves], 0)
        Image.fromarray(pixels.astype(np.uint8)).save(file, quality=95)
    return files


def link_tree(root: Path, files: list[str], class_count: int, images_per_class: int) -> None:
    """Creates `class_count` class directories under `root`, whose entries cycle through `files`."""
    for class_index in range(class_count):
        name = f"n{class_index:08d}"
        (root / name).mkdir(parents=True)
        for index in range(images_per_class):
            file = files[(class_index * images_per_class + index) % len(files)]
            os.link(file, f"{root}/{name}/{name}_{index}.JPEG")
