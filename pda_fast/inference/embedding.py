"""Build the loaders of image datasets: of pixels, or of a frozen backbone's features."""

import os
from collections.abc import Sequence

import numpy as np
import torch

from pda_fast.data.broken_images import BrokenImageLog, build_broken_images_error
from pda_fast.data.dataset import DatasetInputs
from pda_fast.data.decode_pool import DecodePool
from pda_fast.data.feature_cache import (
    Embedder,
    LazyFeatureLoader,
    create_feature_matrix,
    get_limit_bytes,
    load_or_compute_features,
)
from pda_fast.data.image_loader import ImageLoader, divide_cache_budget
from pda_fast.data.loaders import BatchLoader, FeatureLoader
from pda_fast.data.mapped_array import iter_chunks
from pda_fast.models.backbone import Backbone
from pda_fast.models.encoder import is_custom_name
from pda_fast.utils.distributed import Group, broadcast, get_rank, get_rank_slice, get_world_size

MAX_DEFAULT_WORKERS = 12  # At 500 images/s each, 12 workers exceed ResNet-50's training rate on an H100.
CPU_IMAGE_CACHE_GIB = 2
GPU_IMAGE_CACHE_FRACTION = 1 / 16  # Image cache size as a fraction of GPU memory.


def build_image_loaders(
    datasets: Sequence[DatasetInputs],
    backbone: Backbone,
    device: torch.device,
    workers: int | None,
    frozen: bool,
    group: Group = None,
    broken_images: BrokenImageLog | None = None,
) -> list[BatchLoader]:
    """Returns one loader per dataset: of features [n, backbone.width] if `frozen`, or else of images.

    Every image is decoded now, so that unreadable ones raise InputError before training. But with a
    `broken_images` log, the first dataset is decoded on demand. Each rank of `group` decodes one shard.
    """
    pool = _create_pool(backbone, device, workers)
    eager_slice = slice(1 if broken_images else 0, None)
    if frozen:
        embedder = _build_embedder(backbone)
        features = _embed_datasets(datasets[eager_slice], pool, embedder, group)
        if broken_images:
            features.insert(
                0, LazyFeatureLoader(ImageLoader(datasets[0].files, pool), embedder, broken_images)
            )
        return features
    image_counts = [len(inputs.files) for inputs in datasets]
    cache_sizes = divide_cache_budget(image_counts, backbone.preprocessing, _get_cache_budget(device))
    broken_image_logs = [broken_images, *[None] * (len(datasets) - 1)]
    loaders = [
        ImageLoader(inputs.files, pool, cache_bytes, log, _get_memory_format(backbone))
        for inputs, cache_bytes, log in zip(datasets, cache_sizes, broken_image_logs, strict=True)
    ]
    errors: dict[str, str] = {}
    for loader in loaders[eager_slice]:
        errors |= loader.find_errors(np.arange(len(loader))[get_rank_slice(len(loader), group)])
    if errors:
        raise build_broken_images_error(errors)
    return list(loaders)


def build_prediction_loader(
    inputs: DatasetInputs, backbone: Backbone, device: torch.device, workers: int | None, frozen: bool
) -> BatchLoader:
    """Returns a loader like `build_image_loaders`, for one pass that decodes each image once."""
    pool = _create_pool(backbone, device, workers)
    if frozen:
        return _embed_datasets([inputs], pool, _build_embedder(backbone), None)[0]
    return ImageLoader(inputs.files, pool, memory_format=_get_memory_format(backbone))


def _create_pool(backbone: Backbone, device: torch.device, workers: int | None) -> DecodePool:
    if workers is None and device.type == "cuda":
        cores_per_rank = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = min(MAX_DEFAULT_WORKERS, max(1, cores_per_rank - 1))
    # On a CPU the default is 0 workers, since workers would compete with the backbone for cores.
    return DecodePool(backbone.preprocessing, device, workers or 0)


def _get_cache_budget(device: torch.device) -> int:
    default_gib: float = CPU_IMAGE_CACHE_GIB
    if device.type == "cuda":
        default_gib = GPU_IMAGE_CACHE_FRACTION * torch.cuda.get_device_properties(device).total_memory / 2**30
    return get_limit_bytes("PDA_FAST_IMAGE_CACHE_GIB", default_gib)


def _get_memory_format(backbone: Backbone) -> torch.memory_format:
    """A custom encoder may call `view`, which needs contiguous inputs."""
    return torch.contiguous_format if is_custom_name(backbone.name) else torch.channels_last


def _build_embedder(backbone: Backbone) -> Embedder:
    return Embedder(backbone.optimize_for_inference(), backbone.width, backbone.compute_fingerprint())


def _embed_datasets(
    datasets: Sequence[DatasetInputs], pool: DecodePool, embedder: Embedder, group: Group
) -> list[BatchLoader]:
    files = [file for inputs in datasets for file in inputs.files]
    digests = [digest for inputs in datasets for digest in inputs.digests]
    shard = get_rank_slice(len(files), group)
    features = load_or_compute_features(ImageLoader(files[shard], pool), digests[shard], embedder)
    if group is not None:
        features = _gather_features(features, len(files), group)
    end_offsets = np.cumsum([len(inputs.files) for inputs in datasets])
    return [
        FeatureLoader(feature_shard, pool.device) for feature_shard in np.split(features, end_offsets[:-1])
    ]


def _gather_features(local_features: np.ndarray, row_count: int, group: Group) -> np.ndarray:
    features = create_feature_matrix(row_count, local_features.shape[1])
    for rank in range(get_world_size(group)):
        feature_shard = features[get_rank_slice(row_count, group, rank)]
        for start, chunk in iter_chunks(local_features if rank == get_rank(group) else feature_shard):
            broadcast([torch.from_numpy(chunk)], group, rank)
            feature_shard[start : start + len(chunk)] = chunk
    return features
