"""Load image files as batches: decode in the background, cache uint8 pixels, and crop on the device."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from pda_fast.data.broken_images import BrokenImageLog, build_broken_images_error
from pda_fast.data.decode_pool import MAX_CHUNK_SIZE, Decoded, DecodePool, PendingImages
from pda_fast.data.loaders import split_indices
from pda_fast.data.preprocessing import Preprocessing
from pda_fast.utils.progress import track_progress

PREFETCHED_CHUNKS_PER_WORKER = 2
MAX_PREFETCHED_BATCHES = 16  # Bounds the lookahead when nearly every image is cached.
RESERVED_ASPECT_RATIO = 2  # Cache allocation assumes this aspect ratio, since no image is decoded yet.
MIN_CACHED_FRACTION = 0.1  # Below this fraction of a dataset, the hit rate does not justify the memory.


class ImageCache:
    """Resized images by row index, in one uint8 buffer of `max_bytes` on `device`.

    It stores the first images that fit and never evicts: every epoch reads every row once, so no eviction
    policy has a higher hit rate.
    """

    def __init__(self, max_bytes: int, device: torch.device) -> None:
        self.images: dict[int, Tensor] = {}
        self._buffer = torch.empty(max_bytes, dtype=torch.uint8, device=device)
        self._offset = 0

    def add_image(self, row: int, image: Tensor) -> None:
        """Copies `image` [height, width, 3] if `row` is new and there is space."""
        end_offset = self._offset + image.numel()
        if end_offset <= len(self._buffer) and row not in self.images:
            self.images[row] = self._buffer[self._offset : end_offset].view(image.shape).copy_(image)
            self._offset = end_offset


class ImageLoader:
    """The `BatchLoader` of image `files`. Batches do not depend on `cache_bytes` or on the `pool`'s size.

    An unreadable file raises InputError, unless there is a `broken_images` log to supply a substitute.
    """

    def __init__(
        self,
        files: Sequence[str],
        pool: DecodePool,
        cache_bytes: int = 0,
        broken_images: BrokenImageLog | None = None,
        memory_format: torch.memory_format = torch.channels_last,
    ) -> None:
        self.files = files
        self.pool = pool
        self.preprocessing = pool.preprocessing
        self.device = pool.device
        self.cache = ImageCache(cache_bytes, pool.device)
        self.broken_images = broken_images
        self.memory_format = memory_format

    def __len__(self) -> int:
        return len(self.files)

    @property
    def inference_batch_size(self) -> int:
        """On a CPU, two 224-pixel images per thread keep the activations in cache."""
        batch_size = 128 if self.device.type == "cuda" else 2 * torch.get_num_threads()
        return batch_size * min(max(1, 224**2 // self.preprocessing.size**2), 16)

    def load_batches(
        self, indices: Iterable[np.ndarray], seeds: Iterable[np.ndarray] | None = None
    ) -> Iterator[Tensor]:
        seed_lists = repeat(None) if seeds is None else (row_seeds.tolist() for row_seeds in seeds)
        for (rows, images), row_seeds in zip(self.decode_batches(indices), seed_lists, strict=False):
            readable_images = [
                self._find_substitute(row, image) if isinstance(image, str) else image
                for row, image in zip(rows, images, strict=True)
            ]
            yield self.preprocessing.build_batch(readable_images, row_seeds).contiguous(
                memory_format=self.memory_format
            )

    def load_rows(self, indices: np.ndarray) -> Iterator[Tensor]:
        return self.load_batches(split_indices(indices, self.inference_batch_size))

    def decode_batches(self, indices: Iterable[np.ndarray]) -> Iterator[tuple[list[int], list[Decoded]]]:
        """Yields each array of `indices` as a list, with each row's resized image or error message."""
        pending_batches: deque[tuple[list[int], list[tuple[list[int], PendingImages]]]] = deque()
        # Without workers nothing is prefetched, since decoding would compete with the step for cores.
        max_chunks = PREFETCHED_CHUNKS_PER_WORKER * self.pool.worker_count
        try:
            for batch_indices in indices:
                rows = batch_indices.tolist()
                pending_batches.append((rows, self._submit_rows(rows)))
                # The count excludes the batch to be yielded, so that workers are busy during its step.
                while pending_batches and (
                    len(pending_batches) > MAX_PREFETCHED_BATCHES
                    or sum(len(chunks) for _, chunks in pending_batches) - len(pending_batches[0][1])
                    >= max_chunks
                ):
                    yield self._collect_images(*pending_batches.popleft())
            while pending_batches:
                yield self._collect_images(*pending_batches.popleft())
        finally:
            for _, chunks in pending_batches:
                for _, future in chunks:
                    future.cancel()

    def find_errors(self, indices: np.ndarray) -> dict[str, str]:
        """Decodes the rows `indices`, which fills the cache, and returns each unreadable file's error."""
        batches = self.decode_batches(split_indices(indices, MAX_CHUNK_SIZE * self.pool.thread_count))
        results = (result for rows, images in batches for result in zip(rows, images, strict=True))
        return {
            self.files[row]: image
            for row, image in track_progress(results, "Decoding images", len(indices))
            if isinstance(image, str)
        }

    def _submit_rows(self, rows: list[int]) -> list[tuple[list[int], PendingImages]]:
        uncached_rows = [row for row in dict.fromkeys(rows) if row not in self.cache.images]
        # Threads split one batch evenly. Workers get full chunks, from several batches at a time.
        chunk_size = MAX_CHUNK_SIZE
        if not self.pool.worker_count:
            chunk_size = min(chunk_size, max(1, math.ceil(len(uncached_rows) / self.pool.thread_count)))
        chunks = [
            uncached_rows[start : start + chunk_size] for start in range(0, len(uncached_rows), chunk_size)
        ]
        return [(chunk, self.pool.submit_files([self.files[row] for row in chunk])) for chunk in chunks]

    def _collect_images(
        self, rows: list[int], chunks: list[tuple[list[int], PendingImages]]
    ) -> tuple[list[int], list[Decoded]]:
        decoded_by_row: dict[int, Decoded] = {}
        for chunk, future in chunks:
            for row, image in zip(chunk, self.pool.receive_images(future), strict=True):
                decoded_by_row[row] = image
                if not isinstance(image, str):
                    self.cache.add_image(row, image)
        return rows, [
            decoded_by_row[row] if row in decoded_by_row else self.cache.images[row] for row in rows
        ]

    def _find_substitute(self, row: int, cause: str) -> Tensor:
        if self.broken_images is None:
            errors = self.find_errors(np.arange(len(self)))
            raise build_broken_images_error({self.files[row]: cause} | errors)
        return self.broken_images.find_substitute(row, cause, self._decode_row)

    def _decode_row(self, row: int) -> Decoded:
        return self._collect_images([row], self._submit_rows([row]))[1][0]


def divide_cache_budget(
    image_counts: Sequence[int], preprocessing: Preprocessing, max_bytes: int
) -> list[int]:
    """Returns each dataset's cache size in bytes. Smaller datasets have priority: they are reread most."""
    image_bytes = 3 * preprocessing.side**2 * (RESERVED_ASPECT_RATIO if preprocessing.keep_aspect else 1)
    cache_sizes = [0] * len(image_counts)
    for index in np.argsort(image_counts, kind="stable").tolist():
        required_bytes = image_counts[index] * image_bytes
        if max_bytes >= MIN_CACHED_FRACTION * required_bytes:
            cache_sizes[index] = min(required_bytes, max_bytes)
            max_bytes -= cache_sizes[index]
    return cache_sizes
