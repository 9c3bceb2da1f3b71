"""The trainer that the command and the estimator call: `build_task`, and then `train_model`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from pda_fast.class_weights import ClassWeights
from pda_fast.exceptions import InputError
from pda_fast.methods.base import Method, Setup
from pda_fast.methods.registry import find_method, resolve_options
from pda_fast.models.encoder import Encoder, is_custom_name
from pda_fast.models.network import Network
from pda_fast.training.config import TrainingConfig
from pda_fast.training.finalization import TrainedNetwork, TrainingResult, finalize_model
from pda_fast.training.loop import Callbacks, train_method
from pda_fast.training.model_init import freeze_early_blocks, initialize_network
from pda_fast.training.task import Task
from pda_fast.utils.devices import resolve_discriminator_dtype
from pda_fast.utils.distributed import get_world_size

MIN_STEPS = 1000
MIN_EPOCHS = 5
MIN_ROWS_PER_CLASS = 100  # At a third of this row count, a new 1,000-class head is far from convergence.
MAX_EXACT_CLASSES = 100
DEFAULT_PAIRS_PER_SAMPLE = 16


def train_model(task: Task, config: TrainingConfig, callbacks: Callbacks | None = None) -> TrainingResult:
    """Trains a network on `task`, refines its labels if `config.refine`, and predicts the target.

    The other ranks of `task.group` must call this or `train_network`.
    """
    config = resolve_config(task, config)
    result = finalize_model(train_network(task, config, callbacks), task, config)
    if task.broken_images:
        task.broken_images.check_errors()
    return result


def train_network(task: Task, config: TrainingConfig, callbacks: Callbacks | None = None) -> TrainedNetwork:
    """Runs the collective part of `train_model`."""
    if find_method(config.method).needs_pixels and (config.finetune_blocks or not task.trains_encoder):
        raise _build_pixels_error(config.method)
    config = resolve_config(task, config)
    torch.manual_seed(config.seed)
    network = initialize_network(task, config)
    encoder = network.backbone
    if config.finetune_blocks:
        network, task = freeze_early_blocks(network, task, config.finetune_blocks)
    method = build_method(network, task, config)
    with _compile_encoders(method) if config.compile else nullcontext():
        snapshots = train_method(method, task, config, callbacks or Callbacks())
    network = method.network.with_backbone(encoder) if config.finetune_blocks else method.network
    return TrainedNetwork(network.eval(), method.adapts_network, snapshots)


def build_method(network: Network, task: Task, config: TrainingConfig) -> Method:
    """Returns the method of a resolved `config` around `network`, on `task.device`."""
    world_size = get_world_size(task.group)
    setup = Setup(
        network,
        config.pairs_per_sample or None,
        process_group=task.group if task.source_class_count >= world_size else None,
        target_size=len(task.target),
        discriminator_dtype=resolve_discriminator_dtype(config.precision, task.device, task.trains_encoder),
        world_size=world_size,
        source=task.source,
        source_labels=task.source_labels,
    )
    try:
        method = find_method(config.method)(setup, **config.method_options)
    except ValueError as error:
        raise InputError(f"{config.method}: {error}") from error
    for module in method.modules():
        if isinstance(module, ClassWeights):  # By default it pools over the caller's default group.
            module.process_group = task.group
            module.pools_ranks = task.group is not None
    return method.to(task.device)


@contextmanager
def _compile_encoders(method: Method) -> Iterator[None]:
    """Compiles each encoder's body without wrapping it, so that the names in checkpoints do not change."""
    encoders = [module for module in method.modules() if isinstance(module, Encoder)]
    for encoder in encoders:
        encoder.compiled_body = torch.compile(encoder.body.forward, dynamic=False)
    try:
        yield
    finally:
        for encoder in encoders:
            encoder.compiled_body = None


def can_run(method: str, config: TrainingConfig) -> bool:
    """Returns whether `method` can train on image files. `needs_pixels` requires training every block."""
    trains_encoder = config.finetune or is_custom_name(config.backbone)
    return not find_method(method).needs_pixels or (trains_encoder and not config.finetune_blocks)


def check_method(config: TrainingConfig) -> None:
    """Validates the method and its options for image files, so that they fail before any is embedded."""
    resolve_options(config.method, config.method_options)
    if not can_run(config.method, config):
        raise _build_pixels_error(config.method)


def _build_pixels_error(method: str) -> InputError:
    return InputError(
        f"{method} needs pixels, not frozen features or blocks; pass arrays of images or signals, or image "
        "files with `finetune=True`."
    )


def resolve_config(task: Task, config: TrainingConfig) -> TrainingConfig:
    """Returns `config` with its automatic values chosen. `steps` stays None if nothing is trained."""
    method = find_method(config.method)
    pairs_per_sample = config.pairs_per_sample
    if pairs_per_sample is None:
        pairs_per_sample = DEFAULT_PAIRS_PER_SAMPLE if task.source_class_count > MAX_EXACT_CLASSES else 0
    refine = method.refines if config.refine is None else config.refine
    steps = config.steps
    if task.is_source_free:
        steps = None
    elif steps is None and _needs_training(task, method, refine):
        steps = _compute_default_steps(task, config.batch_size)
    backbone_name = config.backbone_name if task.pretrained_head else None
    return replace(
        config,
        method_options=resolve_options(config.method, config.method_options),
        refine=refine,
        backbone=task.backbone.name if task.backbone else backbone_name,
        steps=steps,
        pairs_per_sample=pairs_per_sample,
        device=str(task.device),
        compile=bool(config.compile) and task.trains_encoder,
    )


def _needs_training(task: Task, method: type[Method], refine: bool) -> bool:
    if method.trains_on_frozen_features or task.trains_encoder:
        return True
    return bool(task.annotations) if task.pretrained_head else not refine


def _compute_default_steps(task: Task, batch_size: int) -> int:
    head_rows = 0 if task.pretrained_head else MIN_ROWS_PER_CLASS * task.source_class_count
    if task.backbone and task.backbone.from_scratch:
        head_rows *= 2  # The encoder needs as many training rows as the head.
    epoch_rows = MIN_EPOCHS * max(len(task.source), len(task.target))
    return max(MIN_STEPS, max(epoch_rows, head_rows) // batch_size)
