"""Build and initialize the network that a method trains."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pda_fast.data.feature_cache import get_cache_directory
from pda_fast.data.loaders import BatchLoader, FeatureLoader
from pda_fast.data.mapped_array import create_scratch_matrix, release_pages
from pda_fast.exceptions import InputError
from pda_fast.methods.base import Setup
from pda_fast.methods.source_only import SourceOnly
from pda_fast.models.encoder_split import split_encoder
from pda_fast.models.network import Network
from pda_fast.models.trained_model import COSINE_LOGIT_SCALE
from pda_fast.refinement.source_statistics import compute_class_means
from pda_fast.training.config import TrainingConfig
from pda_fast.training.loop import Callbacks, train_method
from pda_fast.training.pretrained_head import equalize_row_norms
from pda_fast.training.task import Task
from pda_fast.utils.devices import autocast_to
from pda_fast.utils.progress import track_progress

# A pretrained head far exceeds this accuracy on its own classes, and near 0 if their order is permuted.
MIN_HEAD_ACCURACY = 0.1
# A new head on a pretrained encoder is first fitted to frozen features.
WARMUP_ROWS_PER_CLASS = 32
WARMUP_EPOCHS = 5
MIN_WARMUP_STEPS = 300


def initialize_network(task: Task, config: TrainingConfig) -> Network:
    """Returns a network on `task.device` in evaluation mode, with its standardizer fitted.

    `config` is resolved. Without steps or a pretrained head, the network is a nearest-class-mean classifier.
    """
    backbone = deepcopy(task.backbone) if task.trains_encoder else None  # The task may be reused.
    has_pretrained_head = task.pretrained_head is not None
    is_linear = not (config.steps or has_pretrained_head)
    network = Network(task.width, task.source_class_count, backbone, has_pretrained_head, is_linear)
    network.to(task.device).eval()
    if network.learns_from_scratch:  # The encoder's projection ends in a BatchNorm.
        return network
    sample_size = 256 if task.trains_encoder else 4096
    needs_warmup = task.trains_encoder and task.pretrained_head is None
    source_size = WARMUP_ROWS_PER_CLASS * task.source_class_count if needs_warmup else sample_size
    source, rows = _sample_features(network, task.source, source_size)
    if task.pretrained_head is not None:
        network.head.load_state_dict(task.pretrained_head.state_dict())
        if not task.is_source_free:
            _check_class_order(network.head(source), task.source_labels[rows])
        if config.refine and not config.steps:
            assert isinstance(network.head, nn.Linear)
            equalize_row_norms(network.head)
        return network
    target, _ = _sample_features(network, task.target, sample_size)
    # Scaling up a backbone's low-variance units would multiply their gradients as well.
    network.standardizer.fit(source, target, per_column=not task.trains_encoder)
    if is_linear:
        _set_class_mean_head(network, source, task.source_labels[rows])
    elif needs_warmup:
        _warm_up_head(network, source.cpu().numpy(), task.source_labels[rows], task, config.seed)
    return network


def freeze_early_blocks(network: Network, task: Task, trained_block_count: int) -> tuple[Network, Task]:
    """Returns a view of `network` that starts at its last blocks, and a task that holds their inputs.

    The blocks before them run once over every row, and their activations are cached on disk.
    """
    encoder = network.backbone
    if encoder is None or encoder.from_scratch:
        raise InputError(
            "`finetune_blocks` needs a pretrained backbone, but this one is trained from scratch; remove it."
        )
    early_blocks, last_blocks = split_encoder(encoder, trained_block_count)

    @torch.no_grad()
    def compute_activations(inputs: Tensor) -> np.ndarray:
        with autocast_to(encoder.compute_dtype, task.device):
            return early_blocks(inputs).flatten(1).float().cpu().numpy()

    def cache_activations(loader: BatchLoader) -> BatchLoader:
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        matrix = create_scratch_matrix(len(loader), math.prod(last_blocks.input_shape), get_cache_directory())
        batches = map(compute_activations, loader.load_rows(np.arange(len(loader))))
        rows = (row for batch in batches for row in batch)
        for index, row in enumerate(track_progress(rows, "Caching activations", len(loader))):
            matrix[index] = row
            release_pages(matrix)
        return FeatureLoader(matrix.reshape(-1, *last_blocks.input_shape), task.device)

    cached_task = replace(
        task,
        source=cache_activations(task.source),
        target=cache_activations(task.target),
        annotated=cache_activations(task.annotated) if task.annotated else None,
    )
    return network.with_backbone(last_blocks), cached_task


@torch.no_grad()
def _sample_features(network: Network, loader: BatchLoader, row_count: int) -> tuple[Tensor, np.ndarray]:
    rows = np.random.default_rng(0).permutation(len(loader))[:row_count]
    return torch.cat([network.extract(inputs) for inputs in loader.load_rows(rows)]), rows


@torch.no_grad()
def _set_class_mean_head(network: Network, features: Tensor, labels: np.ndarray) -> None:
    """A row of median norm gets its scaled cosines to the class means as logits."""
    embedding = network.standardizer(features).cpu()
    class_means = compute_class_means(normalize(embedding), torch.as_tensor(labels), network.num_classes)
    scale = COSINE_LOGIT_SCALE / embedding.norm(dim=1).median().clamp(min=1)
    network.head.load_state_dict(
        {"weight": scale * normalize(class_means), "bias": torch.zeros(network.num_classes)}
    )


def _check_class_order(logits: Tensor, labels: np.ndarray) -> None:
    if (accuracy := np.mean(logits.argmax(1).cpu().numpy() == labels)) < MIN_HEAD_ACCURACY:
        raise InputError(
            f"The pretrained head's accuracy on the source is only {accuracy:.1%}. The source's sorted class "
            "names must be in the head's order (for ImageNet, name them by WordNet id), "
            "and features must come from this backbone."
        )


def _warm_up_head(network: Network, features: np.ndarray, labels: np.ndarray, task: Task, seed: int) -> None:
    """A random head's gradients would degrade the encoder, and its pseudo-labels would be incorrect."""
    source = FeatureLoader(features, task.device)
    placeholder_target = FeatureLoader(features[:1], task.device)
    warmup_task = Task(
        task.classes, source, labels, placeholder_target, task.width, task.device, group=task.group
    )
    steps = max(MIN_WARMUP_STEPS, WARMUP_EPOCHS * len(features) // TrainingConfig.batch_size)
    # Training reseeds each rank, and the ranks must still build identical methods afterwards.
    with torch.random.fork_rng([task.device] if task.device.type == "cuda" else []):
        method = SourceOnly(Setup(network.with_backbone(None)))
        train_method(method, warmup_task, TrainingConfig(steps=steps, seed=seed), Callbacks())
    network.eval()
