"""Times the public entry points other than the loss, at 1× and 10× a typical input size.

python -m benchmarks.interfaces [GROUP ...]. Only a run of all the groups rewrites docs/performance.md.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import scipy.io
import timm
import torch
from PIL import Image
from sklearn.datasets import dump_svmlight_file

import pda_fast
from benchmarks.comparison import InterleavedTimer, Step
from benchmarks.doc_tables import format_number, format_table, write_sections
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.inference.embedding import build_image_loaders
from pda_fast.models.backbone import load_backbone
from pda_fast.training.config import DEFAULT_BACKBONE

Group = Callable[[Path, int], dict[str, Step]]  # Builds steps from an empty directory and a scale.
Domains = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
SCALES = (1, 10)
ROUNDS = 3


def make_domains(rows: int, *shape: int) -> Domains:
    """Returns the features and labels of a 50-class source, then those of a shifted 15-class target."""
    rng = np.random.default_rng(0)
    centers = 0.3 * rng.normal(size=(50, *shape))
    labels = rng.integers([[50], [15]], size=(2, rows))
    features = centers[labels] + rng.normal(size=(2, rows, *shape))
    features[1] += 0.2 * rng.normal(size=shape)
    source, target = features.astype(np.float32)
    return source, labels[0], target, labels[1]


def build_command_steps(directory: Path, scale: int) -> dict[str, Step]:
    def make_step(*arguments: object) -> Step:
        command = [sys.executable, "-m", "pda_fast", *map(str, arguments)]
        return partial(subprocess.run, command, check=True, capture_output=True, cwd=directory)

    source, labels, target, target_labels = make_domains(1000 * scale, 384)
    np.savez(directory / "source.npz", features=source, labels=labels)
    np.savez(directory / "target.npz", features=target)
    annotations = (f"{row},,{target_labels[row]}\n" for row in range(20))
    (directory / "annotations.csv").write_text("item,guess,label\n" + "".join(annotations))
    train = partial(make_step, "train", "--source=source.npz", "--target=target.npz", "--overwrite")
    return {
        "`train`, 1,000 × 384 a domain": train("--out=run"),
        "With 20 labels": train("--out=labelled", "--labelled-target=annotations.csv"),
        "`predict`": make_step("predict", "run", "target.npz"),
        "`export`": make_step("export", "run", "--overwrite"),
    }


def build_estimator_steps(_: Path, scale: int) -> dict[str, Step]:
    *arrays, _ = make_domains(1000 * scale, 384)
    adapter = pda_fast.PartialAdapter()
    return {
        "`PartialAdapter.fit`, the same": partial(adapter.fit, *arrays),
        "Its `predict`": partial(adapter.predict, arrays[2]),
        "`fit` with `san`": partial(pda_fast.PartialAdapter("san").fit, *arrays),
        "`fit`, 1,000 signals of 128": partial(
            pda_fast.PartialAdapter().fit, *make_domains(1000 * scale, 1, 128)[:3]
        ),
    }


def build_library_steps(_: Path, scale: int) -> dict[str, Step]:
    class_count = 100 * scale
    adversary = pda_fast.SelectiveAdversarialLoss(2048, class_count, pairs_per_sample=16)
    optimizer = pda_fast.SelectiveSGD(adversary, 0.01, 0.9)
    gamma = pda_fast.ClassWeights(class_count)
    features = torch.randn(72, 2048)
    probs = (5 * torch.randn(72, class_count) - torch.arange(class_count)).softmax(1)
    labels = torch.arange(class_count).repeat(100)

    def run_step(clip: bool) -> None:
        adversary(features, probs, torch.arange(72) < 36).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(adversary.parameters(), 1.0)
        optimizer.step()

    return {
        "A sampled step, 100 × 2048→128→1": partial(run_step, False),
        "With `clip_grad_norm_`": partial(run_step, True),
        "With `state_dict()`": lambda: (run_step(False), adversary.state_dict()),
        "`ClassWeights.update` and `draw`": lambda: (gamma.update(probs), gamma.draw(labels, 36)),
    }


def build_reading_steps(directory: Path, scale: int) -> dict[str, Step]:
    features, labels, *_ = make_domains(10_000 * scale, 50)
    names = [f"images/class {label}/{row}.jpg" for row, label in enumerate(labels)]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    (directory / "list.txt").write_text(
        "".join(f"{name} {y}\n" for name, y in zip(names, labels, strict=True))
    )
    columns = {f"f{index}": column for index, column in enumerate(features.T)} | {"label": labels}
    table = np.column_stack([features, labels])
    np.savetxt(directory / "a.csv", table, ["%.5f"] * 50 + ["%d"], ",", header=",".join(columns), comments="")
    rows = (json.dumps({"vector": row[:-1], "label": int(row[-1])}) + "\n" for row in table.round(5).tolist())
    (directory / "a.jsonl").write_text("".join(rows))
    pyarrow.parquet.write_table(pa.table(columns), directory / "a.parquet")
    scipy.io.savemat(directory / "a.mat", {"features": features, "labels": labels})
    dump_svmlight_file(features, labels, str(directory / "a.svm"))
    formats = {
        "Reading a directory of 10,000 files": "images",
        "A list": "list.txt",
        "CSV, 10,000 × 50": "a.csv",
    }
    formats |= {"JSON lines": "a.jsonl", "svmlight": "a.svm", "Parquet": "a.parquet", "`.mat`": "a.mat"}
    return {title: partial(read_dataset, directory / name) for title, name in formats.items()}


def build_embedding_steps(directory: Path, scale: int) -> dict[str, Step]:
    rng = np.random.default_rng(0)
    noise_image = Image.effect_noise((640, 480), 30).convert("RGB")
    for index in range(16 * scale):  # Smooth colors plus noise give a photograph's file size.
        colors = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).resize(noise_image.size)
        Image.blend(colors, noise_image, 0.2).save(directory / f"{index}.jpg", quality=90)
    inputs = read_dataset(directory).inputs
    backbone, _ = load_backbone(DEFAULT_BACKBONE, False, 224)
    timm_model = timm.create_model(DEFAULT_BACKBONE, num_classes=0, img_size=224).eval()
    transform = timm.data.create_transform(224)

    def embed_images(is_cached: bool) -> None:
        if not is_cached:
            os.environ["PDA_FAST_CACHE"] = tempfile.mkdtemp(dir=directory)
        build_image_loaders([inputs], backbone, torch.device("cpu"), None, frozen=True)

    @torch.inference_mode()
    def run_timm_loop() -> None:
        for start in range(0, len(inputs.files), 32):
            files = inputs.files[start : start + 32]
            timm_model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))

    return {
        "Embedding 16 JPEGs, DINOv2-S": partial(embed_images, False),
        "From the cache": partial(embed_images, True),
        "By a plain timm loop": run_timm_loop,
    }


GROUPS: dict[str, Group] = {
    "command": build_command_steps,
    "estimator": build_estimator_steps,
    "library": build_library_steps,
    "reading": build_reading_steps,
    "embedding": build_embedding_steps,
}


def measure_group(group: Group, scale: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["PDA_FAST_CACHE"] = str(Path(directory, ".cache"))
        timer = InterleavedTimer(steps := group(Path(directory), scale), warm_up=group is build_library_steps)
        for _ in range(ROUNDS):
            timer.run_round(steps)
    print(scale, timer.get_median_milliseconds(), flush=True)
    return timer.get_median_milliseconds()


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)
    rows = []
    for group_name, group in GROUPS.items():
        if group_name in (sys.argv[1:] or GROUPS):
            base_times, scaled_times = (measure_group(group, scale) for scale in SCALES)
            rows += [{"name": name, 1: base_times[name], 10: scaled_times[name]} for name in base_times]
    columns = {
        "What": lambda row: row["name"],
        "ms": lambda row: format_number(row[1]),
        "Ten times the size": lambda row: format_number(row[10]),
    }
    if not sys.argv[1:]:
        write_sections({"interfaces": format_table(rows, columns)})


if __name__ == "__main__":
    main()
