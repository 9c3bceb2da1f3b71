"""Runs methods × tasks × seeds on a benchmark, and writes its tables and figures."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pda_fast.data.dataset import Dataset
from pda_fast.exceptions import InputError
from pda_fast.methods import METHODS
from pda_fast.report.figures import draw_curves, draw_tsne
from pda_fast.reproduce.benchmarks import BENCHMARKS, Benchmark, TransferTask
from pda_fast.reproduce.published import PUBLISHED
from pda_fast.reproduce.runs import Experiment, RunRecord
from pda_fast.reproduce.tables import ResultsTable
from pda_fast.storage.atomic_write import check_writable, stage_files, write_csv
from pda_fast.storage.output_directory import lock_directory
from pda_fast.training.config import MethodChoice, TrainingConfig
from pda_fast.training.trainer import can_run, check_method

TABLE_FILE = "results.md"
ERROR_FIGURE = "error_over_training.png"
TSNE_FIGURE = "tsne.png"
SWEEP_FIGURE = "accuracy_by_target_classes.png"
# The methods in the SAN paper's figures 3(a), 3(b) and 4, with the unadapted baseline added to the first two.
SWEEP_METHODS = ("source_only", "dann", "san")
CURVE_METHODS = ("source_only", "dan", "dann", "rtn", "san")
TSNE_METHODS = ("dan", "dann", "rtn", "san")
SWEEP_POINT_COUNT = 6
UNBALANCED_SAN = MethodChoice("san", {"balance_domains": False})  # the paper's equations, as printed


@dataclass(frozen=True)
class Study:
    """The runs of `pda-fast reproduce`, whose options docs/cli.md describes."""

    benchmark_name: str
    data_directory: Path
    output_directory: Path
    settings: TrainingConfig
    methods: Sequence[MethodChoice] = ()  # Empty selects every runnable method.
    tasks: Sequence[str] = ()  # Empty selects every task.
    seeds: int = 3
    figures: bool = True
    log: Callable[[str], None] = print

    def run(self) -> None:
        """Runs every cell that has no record yet, and writes the results to `output_directory`."""
        plan = self._build_plan()
        with lock_directory(self.output_directory):
            self._run_plan(*plan)

    def _run_plan(
        self, benchmark: Benchmark, transfers: list[TransferTask], methods: list[MethodChoice]
    ) -> None:
        records = {}
        for transfer in transfers:
            experiment = self._build_experiment(transfer, *benchmark.load(transfer, self.data_directory))
            records[transfer.name] = self._run_methods(experiment, methods)
        self._write_tables(benchmark, records)
        if self.figures:
            first_task = transfers[0]
            domains = benchmark.load(first_task, self.data_directory)
            self._plot_training_curves(
                first_task, self._build_experiment(first_task, *domains), records[first_task.name], methods
            )
            self._plot_class_count_sweep(first_task, *domains, _select_methods(SWEEP_METHODS, methods))

    def _build_plan(self) -> tuple[Benchmark, list[TransferTask], list[MethodChoice]]:
        """Validates every option before the first run, and returns the benchmark, tasks and methods."""
        if self.benchmark_name not in BENCHMARKS:
            raise InputError(
                f"There is no benchmark {self.benchmark_name!r}. Choose from {', '.join(BENCHMARKS)}."
            )
        benchmark = BENCHMARKS[self.benchmark_name]
        task_by_name = {_get_file_stem(transfer): transfer for transfer in benchmark.transfers}
        task_names = list(dict.fromkeys(name.replace("→", "-") for name in self.tasks or task_by_name))
        if invalid_names := [name for name in task_names if name not in task_by_name]:
            raise InputError(
                f"{benchmark.title} has no task {invalid_names[0]!r}. Choose from {', '.join(task_by_name)}."
            )
        transfers = [task_by_name[name] for name in task_names]
        for domain in (name for transfer in transfers for name in (transfer.source, transfer.target)):
            benchmark.find_domain(self.data_directory, domain)

        runnable_methods = (name for name in METHODS if can_run(name, self.settings))
        methods = list(self.methods or map(MethodChoice, runnable_methods))
        if not self.methods:
            methods.insert(methods.index(MethodChoice("san")) + 1, UNBALANCED_SAN)
        for method in methods:
            check_method(method.apply_to(self.settings))
        check_writable(self.output_directory)
        if (self.output_directory / TABLE_FILE).exists() and not (
            self.output_directory / "runs" / self.benchmark_name
        ).is_dir():
            raise InputError(
                f"{self.output_directory} holds a {TABLE_FILE} that is not this benchmark's; "
                "choose another `output_directory`."
            )
        return benchmark, transfers, methods

    def _build_experiment(
        self, transfer: TransferTask, source: Dataset, full_target: Dataset, target_classes: Iterable[str]
    ) -> Experiment:
        selected_classes = set(target_classes)
        target = full_target.select(
            [row for row, label in enumerate(full_target.labels) if label in selected_classes]
        )
        settings = replace(
            self.settings, pretrained_head=transfer.pretrained_head and self.settings.pretrained
        )
        directory = (
            self.output_directory
            / "runs"
            / self.benchmark_name
            / f"{_get_file_stem(transfer)}{len(selected_classes)}"
        )
        return Experiment(source, target, settings, directory)

    def _run_methods(
        self, experiment: Experiment, methods: Sequence[MethodChoice]
    ) -> dict[str, list[RunRecord]]:
        """Returns each method's records, one per seed."""
        records = {}
        for method in methods:
            records[str(method)] = runs = [experiment.run(method, seed) for seed in range(self.seeds)]
            accuracies_text = " ".join(f"{run.accuracies[-1]:.1f}" for run in runs)
            self.log(f"{experiment.directory.name} {method}: {accuracies_text}")
        return records

    def _write_tables(
        self, benchmark: Benchmark, records: Mapping[str, Mapping[str, list[RunRecord]]]
    ) -> None:
        all_tasks = [transfer.name for transfer in benchmark.transfers]
        columns = [all_tasks.index(task) for task in records]
        table = ResultsTable(
            tasks=list(records),
            measured={
                method: np.array([[run.accuracies[-1] for run in task[method]] for task in records.values()])
                for method in next(iter(records.values()))
            },
            published={
                paper: {
                    method: np.array(accuracies)[columns]
                    for method, accuracies in (
                        methods | {str(UNBALANCED_SAN): methods.get("san", ())}
                    ).items()
                    if accuracies
                }
                for paper, methods in PUBLISHED[self.benchmark_name].items()
            },
        )
        markdown_text = (
            f"# {benchmark.title}\n\n{table.to_markdown()}\n\n{self._describe_protocol(benchmark, records)}\n"
        )
        outdated_figures = (
            (ERROR_FIGURE, TSNE_FIGURE, SWEEP_FIGURE) if (self.output_directory / TABLE_FILE).exists() else ()
        )
        with stage_files(
            self.output_directory,
            [self.output_directory / name for name in outdated_figures],
            last=TABLE_FILE,
        ) as staging:
            (staging / TABLE_FILE).write_text(markdown_text, encoding="utf-8")
            write_csv(staging / "results.csv", table.iter_csv_rows())

    def _describe_protocol(
        self, benchmark: Benchmark, records: Mapping[str, Mapping[str, list[RunRecord]]]
    ) -> str:
        settings = self.settings
        runs = [run for task in records.values() for seeds in task.values() for run in seeds]
        sources = [transfer.source for transfer in benchmark.transfers if transfer.name in records]
        if benchmark.find_domain(self.data_directory, sources[0]).is_file():
            inputs_description = (
                f"The inputs are the fixed features in `{self.data_directory.resolve().name}`."
            )
        else:
            backbone_state = "fine-tuned" if settings.finetune else "frozen"
            initialization = "pretrained" if settings.pretrained else "with random weights"
            inputs_description = (
                f"The backbone is `{settings.backbone_name}`, {initialization} and {backbone_state}."
            )
        steps_text = " or ".join(map(str, sorted({run.steps[-1] for run in runs})))
        sampling_modes = {
            f"sampled at {run.pairs_per_sample} per row" if run.pairs_per_sample else "exact" for run in runs
        }
        return (
            f"Target accuracy (%) at the last step: mean ± standard deviation over {self.seeds} seeds.\n"
            f"{inputs_description}\n"
            f"Training takes {steps_text} steps of {settings.batch_size} rows per domain at learning rate "
            f"{settings.learning_rate}; SAN's loss is {' or '.join(sorted(sampling_modes))}.\n"
            "Target labels pick the target's classes and give the score; training never sees them.\n"
            "The published figures are means over the same tasks, with the named backbone fine-tuned."
        )

    def _plot_training_curves(
        self,
        transfer: TransferTask,
        experiment: Experiment,
        records: Mapping[str, list[RunRecord]],
        methods: Sequence[MethodChoice],
    ) -> None:
        errors = {
            name: (records[name][0].steps, 100 - np.array([run.accuracies for run in records[name]]).T)
            for name in map(str, _select_methods(CURVE_METHODS, methods))
        }
        samples = {
            str(method): experiment.load_feature_sample(method)
            for method in _select_methods(TSNE_METHODS, methods)
        }
        with stage_files(self.output_directory) as staging:
            draw_curves(staging / ERROR_FIGURE, transfer.name, ("Step", "Target error (%)"), errors)
            draw_tsne(staging / TSNE_FIGURE, transfer.name, samples)

    def _plot_class_count_sweep(
        self,
        transfer: TransferTask,
        source: Dataset,
        target: Dataset,
        standard_classes: list[str],
        methods: Sequence[MethodChoice],
    ) -> None:
        """Plots accuracy against the number of target classes, adding `standard_classes` first."""
        other_classes = (
            set(filter(None, target.labels)).intersection(source.labels).difference(standard_classes)
        )
        classes = standard_classes + sorted(other_classes)
        class_counts = sorted(
            {
                max(1, round(len(classes) * (sweep_point + 1) / SWEEP_POINT_COUNT))
                for sweep_point in range(SWEEP_POINT_COUNT)
            }
        )
        records_by_point = [
            self._run_methods(
                self._build_experiment(transfer, source, target, classes[:class_count]), methods
            )
            for class_count in class_counts
        ]
        accuracies = {
            name: (
                class_counts,
                np.array(
                    [[run.accuracies[-1] for run in sweep_point[name]] for sweep_point in records_by_point]
                ),
            )
            for name in map(str, methods)
        }
        with stage_files(self.output_directory) as staging:
            labels = ("Target classes", "Target accuracy (%)")
            draw_curves(staging / SWEEP_FIGURE, transfer.name, labels, accuracies)


def _select_methods(preferred: Sequence[str], methods: Sequence[MethodChoice]) -> list[MethodChoice]:
    """Returns the `preferred` methods of a figure, substituting other `methods` for those not run."""
    return sorted(methods, key=lambda method: str(method) not in preferred)[: len(preferred)]


def _get_file_stem(transfer: TransferTask) -> str:
    return transfer.name.replace("→", "-")
