"""The base class of all encoders, and the import of a custom one."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from pda_fast.data.preprocessing import Preprocessing
from pda_fast.exceptions import InputError
from pda_fast.utils.devices import autocast_to
from pda_fast.utils.torch_internals import BatchNorm

PROJECTED_WIDTH = 128
TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


class Encoder(nn.Module):
    """Maps inputs [n, *input_shape] to float32 features [n, width], computing in `compute_dtype`.

    Parameters
    ----------
    name
        A timm model's name, a built-in encoder's, or a custom "module:Class".
    body
        The module that computes the features.
    input_shape
        The shape of one input row.
    pretrained
        Whether `body` has trained weights, whose batch statistics then stay fixed.
    from_scratch
        Whether to append a batch-normalized projection, so that the hyperparameters suit any `body`.
    """

    def __init__(
        self, name: str, body: nn.Module, input_shape: Sequence[int], pretrained: bool, from_scratch: bool
    ) -> None:
        super().__init__()
        self.name = name
        self.body = body
        self.input_shape = tuple(input_shape)
        self.pretrained = pretrained
        self.from_scratch = from_scratch
        self.compute_dtype = torch.float32
        self.preprocessing: Preprocessing | None = None  # Set if the encoder takes image files.
        self.architecture: dict[str, Any] | None = None  # A timm model's name and constructor arguments.
        self.has_spatial_inputs = True  # False for a table's columns, or another encoder's activations.
        self.compiled_body: Callable[[Tensor], Tensor] | None = None  # None outside training.
        self.width = _measure_output_width(name, body, self.input_shape)
        if from_scratch:
            self.projection = nn.Sequential(
                nn.Linear(self.width, PROJECTED_WIDTH, bias=False), nn.BatchNorm1d(PROJECTED_WIDTH)
            )
            self.width = PROJECTED_WIDTH
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        # Passes without a gradient vary in batch size, and each size would be compiled again.
        body = self.compiled_body if self.compiled_body and torch.is_grad_enabled() else self.body
        with autocast_to(self.compute_dtype, inputs.device):
            features = body(inputs).float()
        return self.projection(features) if self.from_scratch else features

    def augment(self, inputs: Tensor) -> Tensor:
        """Returns the training batch `inputs`, randomly augmented. The loader augments image files itself."""
        return inputs

    def train(self, mode: bool = True) -> Self:
        """Keeps pretrained batch statistics fixed, since those of a two-domain batch degrade the features."""
        super().train(mode)
        if self.pretrained:
            self.freeze_batch_norm()
        return self

    def freeze_batch_norm(self) -> None:
        """Makes every batch norm use its running statistics until the next `train()`."""
        for module in self.modules():
            if isinstance(module, BatchNorm):
                module.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def is_custom_name(name: str | None) -> bool:
    """Whether `name` has the form "module:Class"."""
    return name is not None and ":" in name and not name.startswith(TIMM_SOURCES)


def build_custom_module(name: str) -> nn.Module:
    """Imports and builds "module:Class". That runs code, so `name` must never come from a file."""
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Could not import the encoder {name!r}: {error}. Is it on PYTHONPATH?") from error
    try:
        body = factory()
    except TypeError as error:
        raise InputError(f"{name} must be a class that can be built without arguments: {error}") from error
    if not isinstance(body, nn.Module):
        raise InputError(f"{name}() must be a torch.nn.Module, not {type(body).__name__}.")
    return body


@torch.no_grad()
def _measure_output_width(name: str, body: nn.Module, input_shape: tuple[int, ...]) -> int:
    try:
        output: Any = body.eval()(
            torch.ones(2, *input_shape, device=next(body.parameters(), torch.ones(())).device)
        )
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        raise InputError(f"{name} cannot take a float32 batch of {[2, *input_shape]}: {error}") from error
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2 or not output.shape[1]:
        actual_output = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{name} must return [n, width], but a batch of {[2, *input_shape]} gave {actual_output}."
        )
    return output.shape[1]
