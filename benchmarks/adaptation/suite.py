"""The parts of the benchmark."""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.adaptation.photographs import create_imagenet_problem, generate_office_problems
from benchmarks.adaptation.problem import Domains, Problem
from benchmarks.adaptation.public_tables import generate_table_problems
from benchmarks.adaptation.shifts import (
    SUITE_PAIRS,
    TUNING_PAIRS,
    UNTIDY_PAIRS,
    generate_shift_problems,
    generate_unshifted_problems,
)
from benchmarks.adaptation.synthetic import (
    create_large_source_problem,
    generate_catalog_problems,
    generate_sensor_problems,
)

SEED = 1618033988
PARTS: dict[str, Callable[[Path], Iterable[Problem]]] = {
    "shifts": partial(generate_shift_problems, pairs=SUITE_PAIRS),
    "untidy": partial(generate_shift_problems, pairs=UNTIDY_PAIRS),
    "unshifted": generate_unshifted_problems,
    "unknown": partial(generate_shift_problems, pairs=SUITE_PAIRS, with_unknown=True),
    "photographs": lambda data: [
        *generate_office_problems(data, standard=True),
        create_imagenet_problem(data),
    ],
    "stress": lambda data: [
        *generate_office_problems(data, standard=False),
        *generate_sensor_problems(),
        *generate_catalog_problems(),
        create_large_source_problem(),
    ],
    "tables": partial(generate_table_problems, is_shifted=True),
    "tables_unshifted": partial(generate_table_problems, is_shifted=False),
    "tuning": partial(generate_shift_problems, pairs=TUNING_PAIRS, draw=1),
}


def build_domains(problem: Problem) -> Domains:
    """Returns the source and the target. Their random draws depend on the problem's name alone."""
    seed = zlib.crc32(f"{problem.family} {problem.name}".encode(), SEED)
    return problem.build_domains(np.random.default_rng(seed))
