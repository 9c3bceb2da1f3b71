"""Cache image features on disk, so that each image is embedded once.

The key of an entry is the embedder (weights, preprocessing and precision) and the file's content. A modified
image or backbone is therefore a miss, and a renamed image is a hit.
"""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor

from pda_fast.data.broken_images import BrokenImageLog, build_broken_images_error
from pda_fast.data.dataset import hash_file
from pda_fast.data.image_loader import ImageLoader
from pda_fast.data.loaders import MAX_INFERENCE_BATCH_SIZE, FeatureLoader, split_indices
from pda_fast.data.mapped_array import create_scratch_matrix, release_pages
from pda_fast.data.vector_store import ROWS_PER_TRANSACTION, VectorStore
from pda_fast.exceptions import InputError
from pda_fast.utils.progress import track_progress
from pda_fast.utils.threads import map_files

DEFAULT_LIMIT_GIB = 4
ROWS_PER_FETCH = 4096
# On a GPU, this many batches are embedded at once, so that decoding overlaps with device computation.
GPU_LOOKAHEAD_BATCHES = 64


@dataclass(frozen=True)
class Embedder:
    """A frozen function from images [n, 3, size, size] to features [n, width]."""

    embed: Callable[[Tensor], Tensor]
    width: int
    fingerprint: str  # Changes whenever `embed` would return different features.


class LazyFeatureLoader:
    """The `BatchLoader` of the features of `images`, each computed or fetched when it is first used."""

    def __init__(self, images: ImageLoader, embedder: Embedder, broken_images: BrokenImageLog) -> None:
        self._images = images
        self._embedder = embedder
        self._broken_images = broken_images
        self._features = create_feature_matrix(len(images), embedder.width)
        self._is_computed = np.zeros(len(images), bool)

    def __len__(self) -> int:
        return len(self._images)

    def load_batches(
        self, indices: Iterable[np.ndarray], seeds: Iterable[np.ndarray] | None = None
    ) -> Iterator[Tensor]:
        loader = FeatureLoader(self._features, self._images.device)
        remaining_batches = iter(indices)
        while lookahead_batches := list(
            islice(remaining_batches, GPU_LOOKAHEAD_BATCHES if loader.device.type == "cuda" else 1)
        ):
            for row, cause in self._compute_rows(np.concatenate(lookahead_batches)).items():
                self._features[row] = self._broken_images.find_substitute(row, cause, self._load_row)
            yield from loader.load_batches(lookahead_batches)

    def load_rows(self, indices: np.ndarray) -> Iterator[Tensor]:
        return self.load_batches(split_indices(indices, MAX_INFERENCE_BATCH_SIZE))

    def _compute_rows(self, indices: np.ndarray) -> dict[int, str]:
        rows = np.unique(indices[~self._is_computed[indices]]).tolist()
        if not rows:
            return {}
        digests = map_files(hash_file, [self._images.files[row] for row in rows], None)
        errors = dict(_fill_features(self._features, rows, digests, self._images, self._embedder, None))
        self._is_computed[[row for row in rows if row not in errors]] = True
        return errors

    def _load_row(self, row: int) -> np.ndarray | str:
        return self._compute_rows(np.array([row])).get(row) or self._features[row]


def get_cache_directory() -> Path:
    """Returns $PDA_FAST_CACHE, or else the platform's user cache directory."""
    return Path(os.environ.get("PDA_FAST_CACHE") or platformdirs.user_cache_dir("pda-fast"))


def create_feature_matrix(row_count: int, width: int) -> np.ndarray:
    """Returns an uninitialized float32 matrix. A large one is a temporary file in the cache directory."""
    with suppress(OSError):  # Fall back to the system's temporary directory.
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    return create_scratch_matrix(row_count, width, get_cache_directory())


def get_limit_bytes(variable: str, default_gib: float) -> int:
    """Returns the size in the environment `variable`, which is given in GiB, in bytes."""
    if not (text := os.environ.get(variable)):
        return int(default_gib * 2**30)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"{variable} must be a number of GiB, such as 20 or 0.5, not {text!r}.")
    return int(float(text) * 2**30)


def load_or_compute_features(images: ImageLoader, digests: Sequence[bytes], embedder: Embedder) -> np.ndarray:
    """Returns float32 features [n, embedder.width] of `images`, whose content `digests` are the cache keys.

    The result is a copy, so concurrent eviction by another process cannot affect it. An unreadable image
    raises an InputError that lists all of them, and the features computed until then stay cached.
    """
    features = create_feature_matrix(len(images), embedder.width)
    with closing(
        _fill_features(features, range(len(images)), digests, images, embedder, "Embedding")
    ) as errors:
        first_error = next(errors, None)
    if first_error:
        row, cause = first_error
        raise build_broken_images_error(
            {images.files[row]: cause} | images.find_errors(np.arange(row, len(images)))
        )
    return features


def _fill_features(
    features: np.ndarray,
    rows: Sequence[int],
    digests: Sequence[bytes],
    images: ImageLoader,
    embedder: Embedder,
    description: str | None,
) -> Generator[tuple[int, str]]:
    """Fills `features[rows]` as it is iterated, and yields the row and error of each unreadable image."""
    max_bytes = get_limit_bytes("PDA_FAST_CACHE_GIB", DEFAULT_LIMIT_GIB)
    prefix = f"{embedder.fingerprint} {images.preprocessing}".encode()
    keys = [hashlib.sha256(prefix + digest).digest() for digest in digests]
    with closing(VectorStore(get_cache_directory() / "features.sqlite")) as store:
        missing_rows = _fetch_features(features, rows, keys, store)
        results = _embed_rows(
            images, [duplicate_rows[0] for duplicate_rows in missing_rows.values()], embedder
        )
        if description:
            results = track_progress(results, description, len(missing_rows))
        entries = zip(missing_rows, results, strict=True)
        while chunk := list(islice(entries, ROWS_PER_TRANSACTION)):
            vectors = {key: result for key, result in chunk if not isinstance(result, str)}
            for key, vector in vectors.items():
                features[missing_rows[key]] = vector
            release_pages(features)
            store.put_vectors((key, vector.tobytes()) for key, vector in vectors.items())
            yield from (
                (row, result) for key, result in chunk if isinstance(result, str) for row in missing_rows[key]
            )
        store.evict_entries(max_bytes)


def _fetch_features(
    features: np.ndarray, rows: Sequence[int], keys: Sequence[bytes], store: VectorStore
) -> dict[bytes, list[int]]:
    """Fills the cached `rows` of `features`, and returns the row indices of each key that missed."""
    missing_rows: dict[bytes, list[int]] = {}
    for start in range(0, len(keys), ROWS_PER_FETCH):
        vectors = store.fetch_vectors(chunk := keys[start : start + ROWS_PER_FETCH])
        for row, key in zip(rows[start : start + ROWS_PER_FETCH], chunk, strict=True):
            if key in vectors:
                features[row] = np.frombuffer(vectors[key], "<f4")
            else:
                missing_rows.setdefault(key, []).append(row)
        release_pages(features)
    return missing_rows


@torch.no_grad()
def _embed_rows(images: ImageLoader, rows: list[int], embedder: Embedder) -> Iterator[np.ndarray | str]:
    """Yields each row's features [width], or its error message."""
    for _, decoded_images in images.decode_batches(
        split_indices(np.array(rows), images.inference_batch_size)
    ):
        readable_images = [image for image in decoded_images if not isinstance(image, str)]
        batch = (
            embedder.embed(images.preprocessing.build_batch(readable_images))
            if readable_images
            else torch.empty(0)
        )
        vectors = iter(batch.cpu().numpy().astype("<f4"))
        yield from (image if isinstance(image, str) else next(vectors) for image in decoded_images)
