import errno
import os

import pytest
import torch

from pda_fast.exceptions import InputError
from pda_fast.storage.atomic_write import stage_files
from pda_fast.storage.output_directory import lock_directory
from pda_fast.storage.tensor_file import TensorFormat

FORMAT = TensorFormat("model", 2, "train again")
TENSORS = {
    "half": torch.tensor([[1.5, 2]], dtype=torch.bfloat16).T,
    "count": torch.tensor(3),
    "none": torch.zeros(0, 2),
    "mask": torch.tensor([True, False]),
}


def test_any_flipped_bit_is_detected(tmp_path):
    FORMAT.save(path := tmp_path / "model", TENSORS, {"classes": ["a", "b"]})
    tensors, description = FORMAT.load(path)
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
    assert description == {"classes": ["a", "b"], "format_version": 2}
    content = path.read_bytes()
    for offset, byte in enumerate(content):
        damaged = tmp_path / str(offset)
        damaged.write_bytes(content[:offset] + bytes([byte ^ (1 << offset % 8)]) + content[offset + 1 :])
        with pytest.raises(InputError):
            FORMAT.load(damaged)


def test_older_version_is_read_and_newer_is_rejected(tmp_path):
    FORMAT.save(path := tmp_path / "model", TENSORS, {})
    assert TensorFormat("model", 3, "").read_description(path) == {"format_version": 2}
    with pytest.raises(InputError, match="format version 2"):
        TensorFormat("model", 1, "").read_description(path)


@pytest.mark.parametrize("code", [errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS])
def test_file_system_without_chmod_loses_nothing(tmp_path, monkeypatch, code):
    def fail_to_chmod(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "chmod", fail_to_chmod)
    monkeypatch.setattr(os, "fchmod", fail_to_chmod)
    with lock_directory(tmp_path), stage_files(tmp_path) as staging_directory:
        FORMAT.save(staging_directory / "model", TENSORS, {})
    torch.testing.assert_close(FORMAT.load(tmp_path / "model")[0], TENSORS, rtol=0, atol=0)
