"""CPU time per image of the training loader, compared with torchvision's ImageFolder, on one thread."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.doc_tables import format_table, write_sections
from benchmarks.images.generated_tree import write_jpegs
from pda_fast.data.decode_pool import DecodePool
from pda_fast.data.image_loader import ImageLoader
from pda_fast.data.loaders import split_indices
from pda_fast.data.preprocessing import Preprocessing

BATCH_SIZE = 36
IMAGE_COUNT = 4 * BATCH_SIZE
REPEATS = 7
PREPROCESSING = Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), keep_aspect=True)
BASELINE = "`ImageFolder`: `Resize(256)`, `RandomCrop(224)`, flip, normalize"


def build_torchvision_epoch(root: Path, *geometry: Callable) -> Callable[[], Iterable]:
    transform = transforms.Compose(
        [
            *geometry,
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(PREPROCESSING.mean, PREPROCESSING.std),
        ]
    )
    return DataLoader(ImageFolder(root, transform), BATCH_SIZE, shuffle=True).__iter__


def build_epoch(files: list[str], cache_bytes: int) -> Callable[[], Iterable]:
    loader = ImageLoader(files, DecodePool(PREPROCESSING, torch.device("cpu"), 0), cache_bytes)
    rng = np.random.default_rng(0)
    return lambda: loader.load_batches(
        split_indices(rng.permutation(len(files)), BATCH_SIZE),
        split_indices(rng.integers(2**32, size=len(files)), BATCH_SIZE),
    )


def measure_milliseconds(epochs: dict[str, Callable[[], Iterable]]) -> dict[str, float]:
    """Returns each loader's median CPU time per image, over interleaved epochs after the first."""
    times: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(1 + REPEATS):
        for name, start_epoch in epochs.items():
            start_time = time.process_time()
            for _ in start_epoch():
                pass
            times[name].append(1000 * (time.process_time() - start_time) / IMAGE_COUNT)
    return {name: median(values[1:]) for name, values in times.items()}


def main() -> None:
    torch.set_num_threads(1)
    with TemporaryDirectory() as directory:
        root = Path(directory)
        files = write_jpegs(root / "class", IMAGE_COUNT)
        times = measure_milliseconds(
            {
                BASELINE: build_torchvision_epoch(root, transforms.Resize(256), transforms.RandomCrop(224)),
                "`ImageFolder`: `RandomResizedCrop(224)`, flip, normalize": build_torchvision_epoch(
                    root, transforms.RandomResizedCrop(224)
                ),
                "pda_fast, each image read once": build_epoch(files, 0),
                "pda_fast, cached images": build_epoch(files, 2**26),
            }
        )
    columns = {
        "Loader": lambda row: row["name"],
        "CPU ms per image": lambda row: f"{row['time']:.2f}",
        "Speedup": lambda row: f"{times[BASELINE] / row['time']:.1f}×",
    }
    rows = [{"name": name, "time": milliseconds} for name, milliseconds in times.items()]
    write_sections({"loader": format_table(rows, columns)}, "images.md")


if __name__ == "__main__":
    main()
