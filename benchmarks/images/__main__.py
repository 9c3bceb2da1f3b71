"""Compares SAN fine-tuning runs with a plain PyTorch script, on Office-31 and an ImageNet-sized tree.

Each run is a fresh process. Results are stored in results.jsonl, and the tables of docs/images.md rewritten.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from benchmarks.doc_tables import format_number, format_table, write_sections
from benchmarks.images.generated_tree import link_tree, write_jpegs
from benchmarks.images.plain_script import BATCH_SIZE

RESULTS = Path(__file__).with_name("results.jsonl")
# The ten classes that Office-31 shares with Caltech-256: the standard partial target.
TARGET_CLASS_INDICES = (0, 1, 5, 10, 11, 12, 15, 16, 17, 22)
HAS_GPU = torch.cuda.is_available()
# A CPU would take hours over ResNet-50 at 224 pixels.
DEFAULTS = ("resnet50.tv_in1k", 224, 1000) if HAS_GPU else ("resnet18.a1_in1k", 32, 100)
TRAIN = ["pda_fast", "train", "--finetune", "--method", "san", "--option", "balance_domains=false"]
COMMANDS = {
    "plain script": ["benchmarks.images.plain_script"],
    "pda_fast": [*TRAIN, "--no-compile"],
    "pda_fast, resident tensors": ["--resident", *TRAIN, "--no-compile"],
    "pda_fast, no image cache": ["--no-image-cache", *TRAIN, "--no-compile"],
    "pda_fast, compiled": [*TRAIN, "--compile"],
}


def link_office_target(office: Path, domain: str, target: Path) -> Path:
    """Creates the directory `target` of links to the ten target classes of `domain`."""
    class_directories = sorted(path for path in (office / domain).iterdir() if path.is_dir())
    target.mkdir()
    for index in TARGET_CLASS_INDICES:
        (target / class_directories[index].name).symlink_to(class_directories[index].resolve())
    return target


def create_task(name: str, office: Path, directory: Path) -> tuple[Path, Path]:
    """Returns the source and target directories of the task `name`."""
    if name == "office31":
        return office / "amazon", link_office_target(office, "webcam", directory / "target")
    files = write_jpegs(directory / "jpegs", 200 + 252)
    link_tree(directory / "source", files[:200], class_count=1000, images_per_class=1281)
    link_tree(directory / "target", files[200:], class_count=84, images_per_class=3)
    return directory / "source", directory / "target"


def measure_tree_bytes(process: psutil.Process) -> int:
    """Returns the proportional set size of `process` and its workers, which counts shared pages once."""
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        for tree_process in (process, *process.children(recursive=True)):
            total_bytes += tree_process.memory_full_info().pss
    return total_bytes


def measure_run(command: list[str], directory: Path) -> dict[str, float]:
    events_path = directory / "events.json"
    if "train" in command:
        command = [*command, "--out", str(directory / "run"), "--overwrite"]
    start_time = time.time()
    process = psutil.Popen(
        [sys.executable, "-m", "benchmarks.images.probe", "--result", events_path, *command],
        stdout=subprocess.DEVNULL,
    )
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, measure_tree_bytes(process))
        with suppress(psutil.TimeoutExpired):
            process.wait(3)
    events = json.loads(events_path.read_text())
    if process.returncode:
        raise RuntimeError(f"{command} exited with code {process.returncode}.")
    first_batch, first_step, warm_step, last_step, end_event = (
        events[name] for name in ("first_batch", "first_step", "warm_step", "last_step", "end")
    )
    image_count = 2 * BATCH_SIZE * (last_step["step"] - warm_step["step"])
    return {
        "images_per_second": image_count / (last_step["time"] - warm_step["time"]),
        "images_per_cpu_second": image_count / (last_step["cpu_seconds"] - warm_step["cpu_seconds"]),
        "first_batch_seconds": first_batch["time"] - start_time,
        "first_batch_cpu_seconds": first_batch["cpu_seconds"],
        "first_batch_gb": first_batch["peak_rss_bytes"] / 1e9,
        "first_step_seconds": first_step["time"] - start_time,
        "first_step_cpu_seconds": first_step["cpu_seconds"],
        "first_step_gb": first_step["peak_rss_bytes"] / 1e9,
        "total_seconds": end_event["time"] - start_time,
        "total_cpu_seconds": end_event["cpu_seconds"],
        "peak_gb": max(peak_bytes, end_event["peak_rss_bytes"]) / 1e9,
        "peak_gpu_gb": end_event["peak_gpu_bytes"] / 1e9,
    }


def write_tables() -> None:
    """Writes the latest result of each run. On a CPU, a run has one thread and its times are CPU times."""
    results = map(json.loads, RESULTS.read_text().splitlines())
    latest_results = {(result["device"], result["task"], result["run"]): result for result in results}
    sections = {}
    for section, unit in (("cpu-runs", "cpu_second"), ("gpu-runs", "second")):
        keys = {
            "Images/s": f"images_per_{unit}",
            "First batch, s": f"first_batch_{unit}s",
            "First step, s": f"first_step_{unit}s",
            "Whole run, s": f"total_{unit}s",
            "Peak memory, GB": "peak_gb",
        } | ({"GPU memory, GB": "peak_gpu_gb"} if section == "gpu-runs" else {})
        columns = {"Task": lambda row: row["task"], "Run": lambda row: row["run"]}
        columns |= {heading: lambda row, key=key: format_number(row[key]) for heading, key in keys.items()}
        if rows := [
            row for row in latest_results.values() if (row["device"] == "cpu") == (section == "cpu-runs")
        ]:
            sections[section] = format_table(rows, columns)
    write_sections(sections, "images.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("office", type=Path, help="Office-31: {amazon,webcam}/<class>/*.jpg")
    parser.add_argument(
        "--tasks", nargs="*", choices=["office31", "generated"], default=["office31", "generated"]
    )
    parser.add_argument(
        "--runs", nargs="+", choices=COMMANDS, default=list(COMMANDS)[: None if HAS_GPU else 2]
    )
    parser.add_argument("--backbone", default=DEFAULTS[0])
    parser.add_argument("--image-size", type=int, default=DEFAULTS[1])
    parser.add_argument("--steps", type=int, default=DEFAULTS[2])
    arguments = parser.parse_args()
    settings = {"backbone": arguments.backbone, "image-size": arguments.image_size, "steps": arguments.steps}
    device = torch.cuda.get_device_name() if HAS_GPU else "cpu"
    if not HAS_GPU:
        os.environ["OMP_NUM_THREADS"] = "1"
    for task in arguments.tasks:
        with TemporaryDirectory() as directory:
            source, target = create_task(task, arguments.office, Path(directory))
            flags = [
                f"--{name} {value}".split(" ", 1)
                for name, value in ({"source": source, "target": target} | settings).items()
            ]
            for run in arguments.runs:
                measurements = measure_run(
                    [*COMMANDS[run], *(argument for flag in flags for argument in flag)], Path(directory)
                )
                result = {"device": device, "torch": torch.__version__, "task": task, "run": run} | settings
                result |= {name: round(value, 2) for name, value in measurements.items()}
                print(json.dumps(result), flush=True)
                with RESULTS.open("a") as stream:
                    print(json.dumps(result), file=stream)
    write_tables()


if __name__ == "__main__":
    main()
