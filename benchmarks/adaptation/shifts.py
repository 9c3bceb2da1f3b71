"""Problems on real shifts between tables, spectra and embeddings, and on the same data without a shift."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from math import ceil
from pathlib import Path

import numpy as np

from benchmarks.adaptation.problem import UNKNOWN, Domains, LabeledRows, Problem

MAX_TARGET_ROWS = 800
PHMRC_SITES = ("ap", "bohol", "dar", "mexico", "pemba", "up")
SUITE_PAIRS = {
    "cwru": ["load0 load3", "load3 load0", "load0 load0_fan_sensor"],
    "gas": ["batch1 batch2", "batch2 batch3", "batch6 batch9", "batch2 batch8"],
    "pancreas": ["wang xin"],
    "intents": ["clinc hwu"],
    "digits": ["mnist usps", "usps mnist"],
    "dsads_people": ["person1 person2", "person3 person4"],
    "fsdd": ["jackson theo", "nicolas george"],
    "covertype": ["comanche_peak rawah", "comanche_peak neota"],
    "uji_wifi": ["month02 month10", "month15 month25_other_phone"],
}
FURTHER_TUNING_PAIRS = {
    "cwru": ["load1 load3", "load0_fan_sensor load0"],
    "gas": ["batch3 batch6", "batch1 batch4", "batch6 batch5"],
    "pancreas": ["xin wang"],
    "dsads_people": ["person2 person3", "person4 person1"],
    "fsdd": ["lucas jackson", "theo nicolas"],
    "covertype": ["rawah comanche_peak", "comanche_peak cache_la_poudre"],
    "uji_wifi": ["month10 month25", "month25_other_phone month02"],
}
# Families with their natural class overlap and imbalance. "others" pools the remaining sites.
UNTIDY_PAIRS = {
    "nsl_kdd": ["train test"],
    "phmrc_child": ["others dar", "others bohol", "others pemba", "others mexico"],
    "issues": ["react vscode", "tensorflow opencv", "vscode bitcoin"],
}
TUNING_PAIRS = {
    family: pairs + FURTHER_TUNING_PAIRS.get(family, [])
    for family, pairs in (SUITE_PAIRS | UNTIDY_PAIRS).items()
}


def read_domains(data: Path, family: str, domains: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pooled features [n, D] and class names [n] of `domains`."""
    features = []
    names = []
    for domain in domains:
        with np.load(data / "shifts" / family / f"{domain}.npz") as file:
            features.append(file["features"].astype(np.float32))
            names.append(file["classes"][file["labels"]])
    return np.concatenate(features), np.concatenate(names)


@cache
def read_pair(data: Path, family: str, pair: str) -> Domains:
    source, target = pair.split()
    sources = [site for site in PHMRC_SITES if site != target] if source == "others" else [source]
    return encode_labels(*read_domains(data, family, sources), *read_domains(data, family, [target]))


def encode_labels(
    source: np.ndarray, source_names: np.ndarray, target: np.ndarray, target_names: np.ndarray
) -> Domains:
    """Indexes the classes by their sorted names, and drops target rows of classes that the source lacks."""
    classes, labels = np.unique(source_names, return_inverse=True)
    is_shared = np.isin(target_names, classes)
    target_labels = classes.searchsorted(target_names[is_shared])
    return LabeledRows(source, labels), LabeledRows(target[is_shared], target_labels)


def sample_targets(target: LabeledRows, pair: str, draw: int) -> Iterator[tuple[str, LabeledRows]]:
    """Yields targets with one, a quarter, half and all of the classes. Draw 0 is the reported one."""
    rng = np.random.default_rng(zlib.crc32(pair.replace(" ", "").encode()) + draw)
    classes = np.unique(target.labels)
    class_count = len(classes)
    subset_names = {
        1: "one",
        max(2, class_count // 4): "quarter",
        ceil(class_count / 2): "half",
        class_count: "all",
    }
    for subset_size, name in sorted(subset_names.items()):
        rows = target.select_classes(rng.choice(classes, subset_size, replace=False))
        yield name, rows.select_rows(rng.permutation(len(rows.labels))[:MAX_TARGET_ROWS])


def generate_shift_problems(
    data: Path, pairs: Mapping[str, Sequence[str]], draw: int = 0, with_unknown: bool = False
) -> Iterator[Problem]:
    """With `with_unknown`, a quarter of the classes of the two larger targets are removed from the source."""
    for family, family_pairs in pairs.items():
        for pair in family_pairs:
            source, full_target = read_pair(data, family, pair)
            for subset_name, target in sample_targets(full_target, pair, draw):
                name = f"{pair}/{draw}/{subset_name}"
                if not with_unknown:
                    yield Problem.from_domains(family, name, source, target)
                elif subset_name in ("half", "all"):
                    yield Problem(family, name, partial(_remove_source_classes, source, target))


def generate_unshifted_problems(data: Path) -> Iterator[Problem]:
    """Yields one problem per family, from its first source."""
    for family, (pair, *_) in (SUITE_PAIRS | UNTIDY_PAIRS).items():
        domains = PHMRC_SITES if pair.startswith("others") else pair.split()[:1]
        yield split_domain(family, *read_domains(data, family, domains))


def split_domain(family: str, features: np.ndarray, names: np.ndarray) -> Problem:
    """Returns the problem whose target is a random third of the rows, and whose source is the rest."""
    rows = np.random.default_rng(zlib.crc32(family.encode())).permutation(len(names))
    target_rows, source_rows = np.split(rows, [len(rows) // 3])
    domains = encode_labels(
        features[source_rows], names[source_rows], features[target_rows], names[target_rows]
    )
    return Problem.from_domains(family, "unshifted", *domains)


def _remove_source_classes(source: LabeledRows, target: LabeledRows, rng: np.random.Generator) -> Domains:
    classes = np.unique(target.labels)
    source_classes = np.setdiff1d(
        source.labels, rng.choice(classes, max(1, round(len(classes) / 4)), replace=False)
    )
    source = source.select_classes(source_classes)
    labels = np.where(
        np.isin(target.labels, source_classes), source_classes.searchsorted(target.labels), UNKNOWN
    )
    return LabeledRows(source.features, source_classes.searchsorted(source.labels)), LabeledRows(
        target.features, labels
    )
