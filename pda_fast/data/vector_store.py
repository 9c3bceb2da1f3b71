"""A key-value store of vectors in SQLite. Any fault in its file only causes cache misses."""

import logging
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

# Entries used within this interval are not evicted, so a source over the size limit is embedded only once.
MIN_RETENTION_SECONDS = 24 * 3600
ROWS_PER_TRANSACTION = 128
MAX_KEYS_PER_QUERY = 990  # SQLite before 3.32 allows 999 variables in a statement.
CHECKSUM_BYTES = 4

SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, used INTEGER, vector BLOB);
    CREATE INDEX IF NOT EXISTS by_use ON features (used);
"""
# With these SQLite error codes the file is intact, but currently unavailable.
_TRANSIENT_ERRORS = ("BUSY", "LOCKED", "FULL", "READONLY", "IOERR", "CANTOPEN", "PERM", "NOMEM", "NOLFS")

logger = logging.getLogger(__name__)


class VectorStore:
    """The store at `path`. Writes are transactions, so an interrupted run leaves no partial entry."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect(":memory:")
        self._is_writable = True
        self._was_reset = False
        self._open_database()

    def fetch_vectors(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Returns the intact vectors of those `keys` that are stored, and marks them as used."""
        vectors: dict[bytes, bytes] = {}
        for start in range(0, len(keys), MAX_KEYS_PER_QUERY):
            vectors |= self._fetch_chunk(keys[start : start + MAX_KEYS_PER_QUERY])
        return vectors

    def _fetch_chunk(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        condition = f"key IN ({', '.join('?' * len(keys))})"
        now = int(time.time())
        vectors = {}
        with self._handle_errors():
            for key, blob in self._database.execute(
                f"SELECT key, vector FROM features WHERE {condition}", keys
            ):
                if isinstance(key, bytes) and isinstance(blob, bytes):
                    vector = blob[:-CHECKSUM_BYTES]
                    if blob == _append_checksum(key, vector):
                        vectors[key] = vector
        # Update the timestamp at most hourly, since SQLite rewrites the whole row.
        self._execute_write(
            f"UPDATE features SET used = ? WHERE +used < ? AND {condition}", [(now, now - 3600, *keys)]
        )
        return vectors

    def put_vectors(self, vectors: Iterable[tuple[bytes, bytes]]) -> None:
        """Stores (key, vector) pairs in one transaction."""
        entries = [(key, int(time.time()), _append_checksum(key, vector)) for key, vector in vectors]
        self._execute_write("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", entries)

    def evict_entries(self, max_bytes: float) -> None:
        """Deletes the least recently used entries until the file has at most `max_bytes`."""
        size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        oldest_query = "SELECT rowid FROM features WHERE used < ? ORDER BY used LIMIT ?"
        statement = f"DELETE FROM features WHERE rowid IN ({oldest_query})"
        with self._handle_errors():
            while (excess_bytes := self._database.execute(size_query).fetchone()[0] - max_bytes) > 0:
                row_count = ROWS_PER_TRANSACTION * (32 if excess_bytes > 2**26 else 1)
                cutoff = time.time() - MIN_RETENTION_SECONDS
                if not self._execute_write(statement, [(cutoff, row_count)]):
                    return

    def close(self) -> None:
        self._database.close()

    def _open_database(self) -> None:
        self._database.close()
        with self._handle_errors():
            # The directory is private, since features reveal the content of the images.
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, timeout=60)
            self._database.executescript(SCHEMA)

    def _execute_write(self, statement: str, parameters: Iterable[Sequence[object]]) -> int:
        """Returns the number of rows changed."""
        if self._is_writable:
            with self._handle_errors(), self._database:
                return self._database.executemany(statement, parameters).rowcount
        return 0

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        """Recreates a corrupt file once. After any other error, the store is read-only."""
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            error_name = getattr(error, "sqlite_errorname", "")
            is_transient = isinstance(error, OSError) or any(code in error_name for code in _TRANSIENT_ERRORS)
            if self._is_writable and not (is_transient or self._was_reset):
                logger.warning("The feature cache %s was corrupt (%s), and has been reset.", self.path, error)
                self._was_reset = True
                with suppress(OSError):
                    self.path.unlink()
                self._open_database()
            elif self._is_writable:
                logger.warning(
                    "The feature cache %s cannot be written (%s), so new features are not cached. "
                    "Set PDA_FAST_CACHE to another directory.",
                    self.path,
                    error,
                )
                self._is_writable = False


def _append_checksum(key: bytes, vector: bytes) -> bytes:
    """The checksum covers the key too, since a corrupt index can return another key's entry."""
    return vector + zlib.crc32(vector, zlib.crc32(key)).to_bytes(CHECKSUM_BYTES, "little")
