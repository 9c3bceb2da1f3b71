"""The options of a training run. Imports no torch, so that the command's `--help` is fast."""

import ast
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from math import inf
from typing import Any

from pda_fast.exceptions import InputError
from pda_fast.utils.precision import Precision

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
PAPERS_BACKBONE = "resnet50.tv_in1k"
BOUNDS = {
    "finetune_blocks": (1, 1000),
    "image_size": (24, 4096),
    "steps": (1, 10**8),
    "batch_size": (2, 65_536),
    "pairs_per_sample": (0, 10**6),
    "seed": (0, 2**32 - 1),
    "workers": (0, 256),
}
MACHINE_OPTIONS = ("device", "workers", "compile")


@dataclass(frozen=True)
class TrainingConfig:
    """Training options. None is resolved from the data or the machine, by the rules in docs/cli.md."""

    method: str = "default"
    method_options: dict[str, Any] = field(default_factory=dict)
    refine: bool | None = None
    backbone: str | None = None
    pretrained: bool = True
    pretrained_head: bool = False
    finetune: bool = False
    finetune_blocks: int | None = None
    image_size: int | None = None
    steps: int | None = None
    batch_size: int = 36
    learning_rate: float = 0.01
    pairs_per_sample: int | None = None
    seed: int = 0
    device: str | None = None
    precision: Precision = Precision.AUTO
    workers: int | None = None
    compile: bool | None = None
    # Fields of `Preprocessing`, with which a resumed run keeps the preprocessing that it started with.
    preprocessing_overrides: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in BOUNDS.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                bound = f"at least {minimum}" if value < minimum else f"at most {maximum:,}"
                raise InputError(f"`{name}` must be {bound}, not {value}.")
        if self.finetune_blocks:
            vars(self)["finetune"] = True
        if not 0 < self.learning_rate < inf:
            raise InputError(f"`learning_rate` must be a positive number, not {self.learning_rate}.")
        if self.pretrained_head and not self.pretrained:
            raise InputError("`pretrained_head=True` needs pretrained weights; remove `pretrained=False`.")

    def get_portable_options(self) -> dict[str, Any]:
        """Returns the options that identify a run, without those that may change with the machine."""
        return {name: value for name, value in asdict(self).items() if name not in MACHINE_OPTIONS}

    @property
    def backbone_name(self) -> str:
        """`backbone` or its default. DINOv2 has no head, and the learning rates were tuned for ResNets."""
        uses_frozen_features = self.pretrained and not (self.finetune or self.pretrained_head)
        return self.backbone or (DEFAULT_BACKBONE if uses_frozen_features else PAPERS_BACKBONE)


@dataclass(frozen=True)
class MethodChoice:
    """A method's name, and those of its options that differ from the defaults."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, name: str, assignments: Iterable[str]) -> "MethodChoice":
        """Builds the choice from `assignments` of the form NAME=VALUE."""
        return cls(name, dict(map(_parse_assignment, assignments)))

    def apply_to(self, config: TrainingConfig) -> TrainingConfig:
        """Returns `config` with this method and these options."""
        return replace(config, method=self.name, method_options=self.options)

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.options.items())])


def _parse_assignment(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise InputError(
            f"A method's option must have the form NAME=VALUE, such as entropy_weight=0.2, not {text!r}."
        )
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value
