"""Decode and resize images in the background, in worker processes that start once.

The main thread spends a GPU step launching kernels, so decoding on threads would slow it through the GIL.
Each worker instead writes uint8 pixels to shared memory, and one mostly idle thread copies them out.
"""

import atexit
import gc
import mmap
import multiprocessing
import signal
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pda_fast.data.images import try_decode_image
from pda_fast.data.preprocessing import MAX_ASPECT_RATIO, Preprocessing

MAX_CHUNK_SIZE = 12  # The maximum number of images in one message to a worker.


Decoded = Tensor | str  # A resized uint8 image [height, width, 3], or the file's error message.


class PackedImages(NamedTuple):
    """Several decoded files in one buffer, which requires one copy between processes or devices."""

    pixels: Tensor  # uint8 [total values]: the readable images, concatenated.
    shapes: list[tuple[int, ...] | str]  # Each file's image shape or error message.

    def unpack_images(self, device: torch.device) -> list[Decoded]:
        pixels = self.pixels.to(device, non_blocking=True)
        images: list[Decoded] = []
        offset = 0
        for shape in self.shapes:
            if isinstance(shape, str):
                images.append(shape)
            else:
                height, width, _ = shape
                images.append(pixels.as_strided(shape, (3 * width, 3, 1), offset))
                offset += 3 * height * width
        return images


PendingImages = Future[PackedImages | list[Decoded]]


class DecodePool:
    """Decodes on `worker_count` processes, or on threads if that is 0, and copies the images to `device`."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device, worker_count: int) -> None:
        self.preprocessing = preprocessing
        self.worker_count = worker_count
        self.thread_count = worker_count or torch.get_num_threads()
        self.device = device
        self._executor = ThreadPoolExecutor(self.thread_count)
        self._workers: list[_Worker] = []
        self._idle_workers: SimpleQueue[_Worker] = SimpleQueue()
        # Runs before multiprocessing's exit handler, whose SIGTERM the workers would ignore.
        atexit.register(weakref.finalize(self, _kill_workers, self._workers))

    def submit_files(self, files: Sequence[str]) -> PendingImages:
        """Starts decoding at most `MAX_CHUNK_SIZE` `files`. The first call starts the workers."""
        while len(self._workers) < self.worker_count:
            self._workers.append(worker := _Worker(self.preprocessing))
            self._idle_workers.put(worker)
        return self._executor.submit(self._decode_chunk, files)

    def receive_images(self, future: PendingImages) -> list[Decoded]:
        """Waits for a result of `submit_files`, and queues its copy to the device without blocking."""
        result = future.result()
        if isinstance(result, PackedImages):
            return result.unpack_images(self.device)
        return [
            image if isinstance(image, str) else image.to(self.device, non_blocking=True) for image in result
        ]

    def _decode_chunk(self, files: Sequence[str]) -> PackedImages | list[Decoded]:
        if not self.worker_count:
            return [_decode_file(file, self.preprocessing) for file in files]
        worker = self._idle_workers.get()
        try:
            shared_images = worker.decode_files(files)
            pixels = torch.empty(
                len(shared_images.pixels), dtype=torch.uint8, pin_memory=self.device.type == "cuda"
            )
            # torch's copy would wake its thread pool.
            np.copyto(pixels.numpy(), shared_images.pixels.numpy())
            return shared_images._replace(pixels=pixels)
        finally:
            self._idle_workers.put(worker)


class _Worker:
    """One forked process. Its buffer is an anonymous mapping, so the size of /dev/shm does not matter."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        max_image_bytes = (
            3 * preprocessing.side**2 * (MAX_ASPECT_RATIO + 1 if preprocessing.keep_aspect else 1)
        )
        self._buffer = torch.frombuffer(mmap.mmap(-1, MAX_CHUNK_SIZE * max_image_bytes), dtype=torch.uint8)
        context = multiprocessing.get_context("fork")
        self._connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=self._serve_requests, args=(child_connection, preprocessing), daemon=True
        )
        self.process.start()
        child_connection.close()

    def decode_files(self, files: Sequence[str]) -> PackedImages:
        """Decodes `files` in the worker. The returned pixels are valid until the next call."""
        try:
            self._connection.send(files)
            reply = self._connection.recv()
        except (EOFError, OSError) as error:
            self.process.join()
            raise RuntimeError(
                f"An image worker exited with code {self.process.exitcode} while decoding {list(files)}. "
                "Code -9 usually means that the system ran out of memory; lower `workers`."
            ) from error
        if isinstance(reply, Exception):
            raise reply
        byte_count, shapes = reply
        return PackedImages(self._buffer[:byte_count], shapes)

    def _serve_requests(self, connection: Connection, preprocessing: Preprocessing) -> None:
        # Schedulers signal the whole job, and the trainer needs batches until it has saved a checkpoint.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)
        self._connection.close()  # Closing the parent's end makes `recv` raise EOFError when it exits.
        gc.freeze()  # Never collect the parent's objects, such as CUDA tensors, or copy their pages.
        torch.set_num_threads(1)
        try:
            while True:
                files = connection.recv()
                try:
                    connection.send(self._pack_files(files, preprocessing))
                except (MemoryError, ImportError) as error:
                    connection.send(error)
        except (EOFError, ConnectionError):
            return

    def _pack_files(
        self, files: Sequence[str], preprocessing: Preprocessing
    ) -> tuple[int, list[tuple[int, ...] | str]]:
        """Decodes into the buffer, and returns the number of bytes written and `PackedImages.shapes`."""
        shapes: list[tuple[int, ...] | str] = []
        offset = 0
        for file in files:
            if isinstance(image := _decode_file(file, preprocessing), str):
                shapes.append(image)
            else:
                self._buffer[offset : offset + image.numel()] = image.view(-1)
                offset += image.numel()
                shapes.append(tuple(image.shape))
        return offset, shapes


def _decode_file(file: str, preprocessing: Preprocessing) -> Decoded:
    pixels = try_decode_image(file, preprocessing.side, preprocessing.decoder_version)
    return pixels if isinstance(pixels, str) else preprocessing.resize_image(pixels)


def _kill_workers(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join()
