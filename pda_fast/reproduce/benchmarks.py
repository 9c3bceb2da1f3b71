"""The papers' benchmarks: their tasks, directory layouts and standard class splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path, PurePosixPath

from pda_fast.data.dataset import Dataset
from pda_fast.data.file_names import decode_file_name, normalize_spelling
from pda_fast.data.readers.dispatch import BINARY_READERS, read_dataset
from pda_fast.data.readers.text import read_lines
from pda_fast.exceptions import InputError

OFFICE_TO_CALTECH = {
    "back_pack": "003.backpack",
    "bike": "224.touring-bike",
    "calculator": "027.calculator",
    "headphones": "101.head-phones",
    "keyboard": "045.computer-keyboard",
    "laptop_computer": "127.laptop-101",
    "monitor": "046.computer-monitor",
    "mouse": "047.computer-mouse",
    "mug": "041.coffee-mug",
    "projector": "238.video-projector",
}
OFFICE_DOMAINS = {"A": "amazon", "D": "dslr", "W": "webcam"}
OFFICE_HOME_DOMAINS = {"Ar": "Art", "Cl": "Clipart", "Pr": "Product", "Rw": "Real World"}
CALTECH = "256_ObjectCategories"
DOMAIN_ALIASES = {CALTECH: ("caltech", "caltech256"), "Real World": ("real",), "val": ("validation",)}
CALTECH_CLUTTER = "257.clutter"
CALTECH_84_LIST = "caltech_84_list.txt"

# Takes the data directory and the source's sorted classes. Maps each target class to its source name.
Split = Callable[[Path, Sequence[str]], Mapping[str, str]]


@dataclass(frozen=True)
class TransferTask:
    """One source domain and one target domain of a benchmark, with their class split."""

    name: str
    source: str
    target: str
    source_class_count: int
    split: Split
    pretrained_head: bool = False


@dataclass(frozen=True)
class Benchmark:
    """A set of tasks. `layout` describes the expected files, for error messages."""

    title: str
    layout: str
    transfers: Sequence[TransferTask]  # The figures show the first task.

    def load(self, transfer: TransferTask, data_directory: Path) -> tuple[Dataset, Dataset, list[str]]:
        """Returns the source, the full target under the source's class names, and the standard split."""
        source, target = (
            read_dataset(self.find_domain(data_directory, name))
            for name in (transfer.source, transfer.target)
        )
        source = source.select([row for row, label in enumerate(source.labels) if label != CALTECH_CLUTTER])
        classes = sorted(set(filter(None, source.labels)))
        if all(map(str.isdecimal, classes)):
            classes.sort(key=int)
        if len(classes) != transfer.source_class_count:
            raise self._build_layout_error(
                f"{source.inputs.path} has {len(classes)} classes, not {transfer.source_class_count}"
            )
        source_name_by_target = transfer.split(data_directory, classes)
        for domain, required_classes in (
            (target, source_name_by_target.keys()),
            (source, source_name_by_target.values()),
        ):
            if missing_classes := sorted(set(required_classes).difference(domain.labels)):
                raise self._build_layout_error(
                    f"{domain.inputs.path} has no rows of {', '.join(missing_classes)}"
                )
        labels = [label and source_name_by_target.get(label, label) for label in target.labels]
        return source, replace(target, labels=labels), sorted(set(source_name_by_target.values()))

    def find_domain(self, data_directory: Path, domain: str) -> Path:
        """Returns the directory, or else the feature file, of `domain` under any of its common spellings."""
        keys = {normalize_spelling(name) for name in (domain, *DOMAIN_ALIASES.get(domain, ()))}
        entries = sorted(data_directory.iterdir()) if data_directory.is_dir() else []
        for suffix in ("", *BINARY_READERS):
            candidates = [
                path
                for path in entries
                if path.is_dir() != bool(suffix)
                and path.name.lower().endswith(suffix)
                and normalize_spelling(decode_file_name(path.stem if suffix else path.name)) in keys
            ]
            if exact_matches := [path for path in candidates if path.name == domain + suffix]:
                candidates = exact_matches
            if len(candidates) > 1:
                raise self._build_layout_error(f"{domain} could be {' or '.join(map(str, candidates))}")
            if candidates:
                return candidates[0] / "images" if (candidates[0] / "images").is_dir() else candidates[0]
        raise self._build_layout_error(f"{data_directory} has no {domain}")

    def _build_layout_error(self, cause: str) -> InputError:
        return InputError(
            f"{cause}. {self.title} needs this layout:\n  {self.layout}\n"
            "Any domain may instead be a file of features, such as <domain>.npz, with labels and classes."
        )


def _select_office_classes(data_directory: Path, classes: Sequence[str]) -> Mapping[str, str]:
    return {name: name for name in OFFICE_TO_CALTECH}


def _select_first_25_classes(data_directory: Path, classes: Sequence[str]) -> Mapping[str, str]:
    return {name: name for name in classes[:25]}


def _map_caltech_to_imagenet(data_directory: Path, wordnet_ids: Sequence[str]) -> Mapping[str, str]:
    return {name: wordnet_ids[index] for name, index in _read_caltech_84(data_directory).items()}


def _map_imagenet_to_caltech(data_directory: Path, classes: Sequence[str]) -> Mapping[str, str]:
    from timm.data import ImageNetInfo

    wordnet_ids = ImageNetInfo().label_names()
    return {
        wordnet_id: name for name, wordnet_id in _map_caltech_to_imagenet(data_directory, wordnet_ids).items()
    }


def _read_caltech_84(data_directory: Path) -> dict[str, int]:
    """Returns each shared Caltech class's ImageNet index, from the authors' list. Reads no image."""
    path = data_directory / CALTECH_84_LIST
    lines = list(filter(None, read_lines(path))) if path.is_file() else []
    if not lines:
        raise InputError(
            f"{path} is missing or empty. It defines the shared classes; get it from github.com/thuml/PADA."
        )
    indices = {}
    for line in lines:
        file, _, index = line.rpartition(" ")
        if not index.isdecimal() or int(index) >= 1000:
            raise InputError(f"{path} must hold lines of `path ImageNet-index`, not {line!r}.")
        indices[PurePosixPath(file).parent.name] = int(index)
    return indices


BENCHMARKS = {
    "office31": Benchmark(
        "Office-31",
        "{amazon,dslr,webcam}/[images/]<class>/*.jpg, with 31 classes",
        [
            TransferTask(
                f"{source}→{target}",
                OFFICE_DOMAINS[source],
                OFFICE_DOMAINS[target],
                31,
                _select_office_classes,
            )
            for source, target in (("A", "W"), ("D", "W"), ("W", "D"), ("A", "D"), ("D", "A"), ("W", "A"))
        ],
    ),
    "office-home": Benchmark(
        "Office-Home",
        "{Art,Clipart,Product,Real World}/<class>/*.jpg, with 65 classes",
        [
            TransferTask(
                f"{source}→{target}",
                OFFICE_HOME_DOMAINS[source],
                OFFICE_HOME_DOMAINS[target],
                65,
                _select_first_25_classes,
            )
            for source, target in permutations(OFFICE_HOME_DOMAINS, 2)
        ],
    ),
    "caltech-office": Benchmark(
        "Caltech-Office",
        f"{CALTECH}/001.ak47/*.jpg and so on, and {{amazon,dslr,webcam}}/[images/]<class>/*.jpg",
        [
            TransferTask(f"C→{target}", CALTECH, OFFICE_DOMAINS[target], 256, lambda *_: OFFICE_TO_CALTECH)
            for target in "WAD"
        ],
    ),
    "imagenet-caltech": Benchmark(
        "ImageNet-Caltech",
        f"{{train,val}}/<WordNet id>/*.JPEG, {CALTECH}/001.ak47/*.jpg and so on, and {CALTECH_84_LIST}",
        [
            TransferTask("I→C", "train", CALTECH, 1000, _map_caltech_to_imagenet, pretrained_head=True),
            TransferTask("C→I", CALTECH, "val", 256, _map_imagenet_to_caltech),
        ],
    ),
}
