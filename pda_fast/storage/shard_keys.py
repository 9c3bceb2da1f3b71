"""The keys of a sharded state, which name the shard's classes.

torch.distributed.checkpoint treats equal keys on different ranks as replicas, and saves only one of them.
"""

import re

SHARD_NAME_PREFIX = "classes_"
_SHARD_KEY = re.compile(rf"shard\.{SHARD_NAME_PREFIX}(\d+)_(\d+)\.(.+)")


def format_shard_key(name: str, classes: range) -> str:
    """Returns the key of the tensor `name` in the state of the rank that holds `classes`."""
    return f"shard.{SHARD_NAME_PREFIX}{classes.start}_{classes.stop}.{name}"


def parse_shard_key(key: str) -> tuple[str, range | None]:
    """Inverts `format_shard_key`. Any other key is returned unchanged, with None."""
    match = _SHARD_KEY.fullmatch(key)
    return (match[3], range(int(match[1]), int(match[2]))) if match else (key, None)
