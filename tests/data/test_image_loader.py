import gc
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pda_fast.data import decode_pool
from pda_fast.data.broken_images import BrokenImageLog
from pda_fast.data.dataset import DatasetInputs
from pda_fast.data.decode_pool import DecodePool
from pda_fast.data.feature_cache import Embedder, LazyFeatureLoader, load_or_compute_features
from pda_fast.data.image_loader import ImageLoader, divide_cache_budget
from pda_fast.data.preprocessing import Preprocessing
from pda_fast.exceptions import InputError
from tests.oracle import HAS_GPU, rehearse_without_gpu, requires_gpu

CPU = torch.device("cpu")
PREPROCESSING = Preprocessing(14, [0.4, 0.5, 0.6], [0.2] * 3, keep_aspect=True)
EMBEDDER = Embedder(lambda images: images.mean((2, 3)), 3, "mean color")
LABELS = np.arange(30) % 3
INDICES = list(np.random.default_rng(0).integers(30, size=(25, 14)))
SEEDS = list(np.random.default_rng(1).integers(2**32, size=(25, 14)))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """30 noise images of different shapes. One is nearly as elongated as a resized image can be."""
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "cache"))
    rng = np.random.default_rng(0)
    shapes = [(1, 9), *rng.integers(10, 40, (29, 2))]
    for row, shape in enumerate(shapes):
        Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)).save(tmp_path / f"{row}.png")
    return [str(tmp_path / f"{row}.png") for row in range(30)]


@pytest.fixture
def decoded_files(monkeypatch):
    """The files that this process has decoded, in order."""
    calls = []

    def record_call(file, *arguments, decode=decode_pool.try_decode_image):
        calls.append(file)
        return decode(file, *arguments)

    monkeypatch.setattr(decode_pool, "try_decode_image", record_call)
    return calls


def create_loader(files, workers=0, device=CPU, **options):
    return ImageLoader(files, DecodePool(PREPROCESSING, device, workers), **options)


def create_log(files):
    return BrokenImageLog(DatasetInputs(Path("source"), "list", files, files), LABELS)


def load_all_batches(loader, indices=INDICES):
    return torch.cat(list(loader.load_batches(indices, SEEDS)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu, id="gpu")])
@pytest.mark.parametrize(("workers", "cache_bytes"), [(0, 10_000), (0, 10**6), (2, 0), (2, 10_000)])
def test_batches_do_not_depend_on_workers_cache_or_device(files, device, workers, cache_bytes):
    expected = load_all_batches(create_loader(files))
    loader = create_loader(files, workers, torch.device(device), cache_bytes=cache_bytes)
    next(loader.load_batches(INDICES[::-1]))  # An abandoned iterator leaves prefetched chunks behind.
    for _ in range(2):
        torch.testing.assert_close(load_all_batches(loader).cpu(), expected, rtol=0, atol=1e-6)
    assert sum(image.numel() for image in loader.cache.images.values()) <= cache_bytes


@rehearse_without_gpu
@pytest.mark.parametrize(("workers", "cache_bytes"), [(0, 0), (2, 0), (2, 10_000)])
def test_loading_does_not_synchronize_with_gpu(files, workers, cache_bytes):
    device = torch.device("cuda" if HAS_GPU else "cpu")
    loader = create_loader(files, workers, device, cache_bytes=cache_bytes)
    next(loader.load_batches(INDICES, SEEDS))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert load_all_batches(loader).device.type == device.type
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_images_reach_the_device_as_uint8_before_cropping(files):
    loader = create_loader(files, device=torch.device("meta"), cache_bytes=10_000)
    _, (image,) = next(loader.decode_batches([np.array([0])]))
    assert (image.device.type, image.dtype, image.shape) == ("meta", torch.uint8, (16, 144, 3))
    batches = load_all_batches(loader)  # The meta device has no values, so any read by the host would fail.
    assert (batches.device.type, batches.dtype, batches.shape) == ("meta", torch.float32, (350, 3, 14, 14))


def test_inference_batches_equal_single_image_transform(files):
    expected = torch.stack([PREPROCESSING.transform_image(Image.open(file)) for file in files])
    assert torch.equal(torch.cat(list(create_loader(files).load_rows(np.arange(30)))), expected)


def test_cached_images_are_decoded_once(files, decoded_files):
    loader = create_loader(files, cache_bytes=10**6)
    assert loader.find_errors(np.arange(30)) == {}
    load_all_batches(loader)
    assert sorted(decoded_files) == sorted(files)


@pytest.mark.parametrize(
    ("counts", "expected"), [([60, 30], [60, 30]), ([200, 30], [70, 30]), ([10**6, 30, 5], [0, 30, 5])]
)
def test_cache_budget_goes_to_smaller_datasets_first(counts, expected):
    image_bytes = 3 * 16**2
    sizes = divide_cache_budget(counts, Preprocessing(14, [0] * 3, [1] * 3), 100 * image_bytes)
    assert sizes == [count * image_bytes for count in expected]


def test_workers_start_once_survive_signals_and_exit_with_the_pool(files):
    other_children = set(multiprocessing.active_children())
    loader = create_loader(files, workers=2)
    expected = load_all_batches(loader)
    workers = set(multiprocessing.active_children()) - other_children
    for worker in workers:
        os.kill(worker.pid, signal.SIGTERM)
        os.kill(worker.pid, signal.SIGINT)
    assert torch.equal(load_all_batches(loader), expected)
    assert len(workers) == 2
    assert set(multiprocessing.active_children()) - other_children == workers
    del loader
    gc.collect()
    for worker in workers:
        worker.join(10)
        assert not worker.is_alive()


def test_killed_worker_raises_error(files):
    other_children = set(multiprocessing.active_children())
    loader = create_loader(files, workers=1)
    load_all_batches(loader)
    (worker,) = set(multiprocessing.active_children()) - other_children
    worker.kill()
    with pytest.raises(RuntimeError, match="worker exited with code -9"):
        load_all_batches(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_error_lists_all_unreadable_files(files, workers):
    Path(files[4]).write_text("not an image")
    Path(files[29]).unlink()
    loader = create_loader(files, workers)
    message = r"(?s)^2 images.*/4\.png: it is not in a supported.*29\.png: there is no such file"
    with pytest.raises(InputError, match=message):
        list(loader.load_rows(np.arange(30)))
    with pytest.raises(InputError, match=message):
        load_or_compute_features(loader, DatasetInputs(Path(), "list", files, files).digests, EMBEDDER)


def test_broken_image_is_replaced_by_next_readable_image_of_its_class(files):
    replacements = np.arange(30)
    replacements[[4, 7, 29]] = 10, 10, 2
    replaced_indices = [replacements[rows] for rows in INDICES]
    expected_images = load_all_batches(create_loader(files), replaced_indices)
    expected_features = EMBEDDER.embed(torch.cat(list(create_loader(files).load_batches(replaced_indices))))
    for row in (4, 7, 29):
        Path(files[row]).write_text(f"not image {row}")
    image_log = create_log(files)
    assert torch.equal(load_all_batches(create_loader(files, broken_images=image_log)), expected_images)
    for _ in range(2):  # The second loader reads the feature cache, which must hold no substitute.
        feature_log = create_log(files)
        features = load_all_batches(LazyFeatureLoader(create_loader(files), EMBEDDER, feature_log))
        torch.testing.assert_close(features, expected_features)
        assert sorted(feature_log.errors) == sorted(image_log.errors) == [4, 7, 29]


def test_class_without_readable_images_raises_input_error(files):
    for file in files[::3]:
        Path(file).unlink()
    with pytest.raises(InputError, match="No image of the class"):
        load_all_batches(create_loader(files, broken_images=create_log(files)))


def test_lazy_features_decode_only_used_rows_once(files, decoded_files):
    loader = LazyFeatureLoader(create_loader(files), EMBEDDER, create_log(files))
    list(loader.load_batches([np.array([3, 5, 3]), np.array([5, 8])]))
    list(loader.load_rows(np.array([8, 3])))
    assert sorted(decoded_files) == [files[3], files[5], files[8]]
