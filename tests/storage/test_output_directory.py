import errno
import os

import pytest

from pda_fast.exceptions import InputError
from pda_fast.storage.output_directory import lock_directory


def test_second_lock_is_rejected_and_created_directories_are_removed(tmp_path):
    directory = tmp_path / "new/run"
    with lock_directory(directory), pytest.raises(InputError, match="Another run"), lock_directory(directory):
        pass
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_file_system_without_locks_is_usable(tmp_path, monkeypatch, code):
    def fail_to_lock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    with lock_directory(tmp_path):
        (tmp_path / "result").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
