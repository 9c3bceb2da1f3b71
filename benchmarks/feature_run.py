"""Times the default method on Office-31's Amazon → Webcam features, interleaved with another checkout.

python -m benchmarks.feature_run FEATURES_DIRECTORY BASELINE_CHECKOUT
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer

TARGET_CLASSES = (0, 1, 5, 10, 11, 12, 15, 16, 17, 22)
COMMAND = "-m pda_fast train --source=source.npz --target=target.npz --out=run --overwrite"
ESTIMATOR_SCRIPT = """
import time, numpy, pda_fast
source, target = numpy.load("source.npz"), numpy.load("target.npz")
adapter = pda_fast.PartialAdapter()
start, cpu_start = time.perf_counter(), time.process_time()
adapter.fit(source["features"], source["labels"], target["features"]).predict(target["features"])
print(time.perf_counter() - start, time.process_time() - cpu_start)
"""


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_python(arguments: list[str], checkout: Path, directory: str) -> tuple[dict[str, float], str]:
    """Returns the wall-clock and CPU seconds, and the output, of an interpreter importing `checkout`."""
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    cpu_start = get_child_cpu_seconds()
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], cwd=directory, env=environment, text=True)
    return {"wall": time.perf_counter() - start_time, "CPU": get_child_cpu_seconds() - cpu_start}, output


def main(features: Path, baseline: Path, repeats: int = 3) -> None:
    checkouts = {"baseline": baseline, "current": Path(__file__).parents[1]}
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "source.npz"), **np.load(features / "amazon.npz"))
        webcam = np.load(features / "webcam.npz")
        rows = np.isin(webcam["labels"], TARGET_CLASSES)
        np.savez(Path(directory, "target.npz"), features=webcam["features"][rows])
        for _ in range(repeats):
            for name, checkout in checkouts.items():
                command_seconds, _ = time_python(COMMAND.split(), checkout, directory)
                script_seconds, output = time_python(["-c", ESTIMATOR_SCRIPT], checkout, directory)
                fit_seconds = dict(zip(("wall", "CPU"), map(float, output.split()), strict=True))
                for title, by_clock in {
                    "command": command_seconds,
                    "estimator script": script_seconds,
                    "fit": fit_seconds,
                }.items():
                    for clock, value in by_clock.items():
                        seconds[f"{title}, {clock}"][name].append(value)
    for title, by_checkout in seconds.items():
        baseline_seconds, current_seconds = (np.median(by_checkout[name]) for name in checkouts)
        print(
            f"{title}: {baseline_seconds:.2f} s -> {current_seconds:.2f} s, "
            f"{baseline_seconds / current_seconds:.2f}×"
        )


if __name__ == "__main__":
    typer.run(main)
