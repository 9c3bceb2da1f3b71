import os
import sqlite3
import time
from contextlib import closing

import pytest
import torch
from PIL import Image

from pda_fast.data.dataset import DatasetInputs
from pda_fast.data.decode_pool import DecodePool
from pda_fast.data.feature_cache import Embedder, get_cache_directory, load_or_compute_features
from pda_fast.data.image_loader import ImageLoader
from pda_fast.data.preprocessing import Preprocessing
from pda_fast.data.vector_store import VectorStore
from pda_fast.exceptions import InputError

SECONDS_PER_DAY = 24 * 3600


class MeanColorEmbedder:
    """Embeds an image as its color, repeated to fill 3 KiB."""

    def __init__(self, fail_after=None):
        self.image_count = 0
        self.fail_after = fail_after

    def __call__(self, images):
        if self.fail_after is not None and self.image_count >= self.fail_after:
            raise KeyboardInterrupt
        self.image_count += len(images)
        return (images.mean((2, 3)) * 255).round().repeat(1, 256)


@pytest.fixture
def embed_reds(tmp_path, monkeypatch):
    """Writes one image per red value, and returns the red values that the cache returns for them."""
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "cache"))

    def embed_reds(reds, embed, fingerprint="a", size=8):
        files = [str(tmp_path / f"{row}.bmp") for row in range(len(reds))]
        for file, red in zip(files, reds, strict=True):
            Image.new("RGB", (8, 8), (red, 0, 0)).save(file)
            os.utime(file, (0, 0))
        images = ImageLoader(files, DecodePool(Preprocessing(size, [0] * 3, [1] * 3), torch.device("cpu"), 0))
        digests = DatasetInputs(tmp_path, "list", files, files).digests
        return load_or_compute_features(images, digests, Embedder(embed, 768, fingerprint))[:, 0].tolist()

    return embed_reds


def test_only_new_content_is_embedded_despite_equal_size_and_mtime(embed_reds):
    embed = MeanColorEmbedder()
    assert embed_reds([1, 2, 1], embed) == [1, 2, 1]
    assert embed.image_count == 2
    assert embed_reds([2, 9, 1], embed) == [2, 9, 1]
    assert embed.image_count == 3


def test_empty_shard_returns_no_features(embed_reds):
    assert embed_reds([], MeanColorEmbedder()) == []


def test_different_embedder_or_preprocessing_is_cache_miss(embed_reds):
    embed = MeanColorEmbedder()
    for fingerprint, size in (("a", 8), ("b", 8), ("a", 16)):
        embed_reds([1], embed, fingerprint, size)
    assert embed.image_count == 3


def test_interrupted_embedding_resumes(embed_reds, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    embed = MeanColorEmbedder()
    with pytest.raises(KeyboardInterrupt):
        embed_reds(range(200), MeanColorEmbedder(fail_after=128))
    assert embed_reds(range(200), embed) == list(range(200))
    assert embed.image_count == 200 - 128


def test_cache_evicts_least_recently_used_entries_over_limit(embed_reds, monkeypatch):
    monkeypatch.setenv("PDA_FAST_CACHE_GIB", f"{1.25 / 1024:f}")  # Capacity for two sets of 128 entries.

    def count_cache_misses(day, fingerprint):
        monkeypatch.setattr(time, "time", lambda: day * SECONDS_PER_DAY)
        embed = MeanColorEmbedder()
        assert embed_reds(range(128), embed, fingerprint) == list(range(128))
        assert (get_cache_directory() / "features.sqlite").stat().st_size <= 1.25 * 2**20
        return embed.image_count

    assert [count_cache_misses(2 * index, name) for index, name in enumerate("abacab")] == [
        128,
        128,
        0,
        128,
        0,
        128,
    ]


def test_recently_used_entries_are_not_evicted(embed_reds, monkeypatch):
    monkeypatch.setenv("PDA_FAST_CACHE_GIB", "0")
    embed = MeanColorEmbedder()
    for reds in ([1, 2], [3], [1, 2]):
        assert embed_reds(reds, embed) == reds
    assert embed.image_count == 3


def test_invalid_size_limit_raises_input_error(embed_reds, monkeypatch):
    monkeypatch.setenv("PDA_FAST_CACHE_GIB", "5GB")
    with pytest.raises(InputError, match="must be a number of GiB"):
        embed_reds([1], MeanColorEmbedder())


def test_corrupt_cache_returns_correct_features(embed_reds):
    embed_reds([1, 2, 3], MeanColorEmbedder())
    (database,) = get_cache_directory().iterdir()
    original = database.read_bytes()
    nonzero_offsets = [offset for offset, byte in enumerate(original) if byte]
    flipped = (
        original[:offset] + bytes([original[offset] ^ 64]) + original[offset + 1 :]
        for offset in nonzero_offsets[:100:3] + nonzero_offsets[::97]
    )
    for corrupted in (b"garbage" * 100, original[: len(original) // 2], *flipped):
        database.write_bytes(corrupted)
        assert embed_reds([1, 2, 3], MeanColorEmbedder()) == [1, 2, 3]
    database.write_bytes(b"garbage" * 100)
    assert [embed_reds([1], embed := MeanColorEmbedder()) and embed.image_count for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("pragma", ["query_only = 1", "max_page_count = 1"], ids=["read-only", "full"])
def test_unwritable_cache_is_still_read(embed_reds, monkeypatch, caplog, pragma):
    embed_reds([1], MeanColorEmbedder())

    def connect(*arguments, connect=sqlite3.connect, **options):
        (database := connect(*arguments, **options)).execute(f"PRAGMA {pragma}")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect)
    assert embed_reds([1, 2, 3, 4], embed := MeanColorEmbedder()) == [1, 2, 3, 4]
    assert (embed.image_count, caplog.text.count("cannot be written")) == (3, 1)


def test_uncreatable_cache_returns_correct_features(embed_reds, tmp_path, monkeypatch):
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "0.bmp/cache"))
    monkeypatch.setattr("pda_fast.data.mapped_array.MIN_MAPPED_BYTES", 1)
    assert embed_reds([1, 2], MeanColorEmbedder()) == [1, 2]


def test_store_works_within_999_variables(tmp_path, monkeypatch, caplog):
    def connect(*arguments, connect=sqlite3.connect, **options):
        (database := connect(*arguments, **options)).setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return database

    monkeypatch.setattr(sqlite3, "connect", connect)
    vectors = {b"key %d" % index: b"vector %d" % index for index in range(2500)}
    with closing(VectorStore(tmp_path / "store.sqlite")) as store:
        store.put_vectors(vectors.items())
        assert store.fetch_vectors(list(vectors)) == vectors
    assert not caplog.text
