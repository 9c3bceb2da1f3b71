"""Converts the stored states of `SelectiveSGD` and `SelectiveAdversarialLoss` to the current format."""

from typing import Any

from pda_fast.storage.shard_keys import format_shard_key
from pda_fast.storage.versioning import VERSION_KEY, get_version

# Format 1 pickled these caches with the loss.
_FORMAT_1_LOSS_CACHES = ("_lazy", "_last_tally", "_pool")


def upgrade_optimizer_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the pickled `state` of a `SelectiveSGD` in the current layout."""
    if get_version(state) > 1:
        return state
    # Format 1 listed an internal scalar after the parameters.
    groups = [group | {"params": group["params"][:-1]} for group in state["param_groups"]]
    return state | {"param_groups": groups}


def upgrade_optimizer_state(state: dict[str, Any], num_classes: int) -> dict[str, Any]:
    """Returns the `state_dict()` of a `SelectiveSGD` for `num_classes` classes in the current layout.

    Every format records its version there. torch.distributed.checkpoint drops it from a current state.
    """
    if VERSION_KEY not in state or get_version(state) > 2:
        return state
    state = dict(upgrade_optimizer_pickle(state))
    # Formats 1 and 2 recorded a shard's classes once, not in its keys.
    if (classes := range(*state.pop("classes"))) != range(num_classes):
        state["state"] = {
            index: {format_shard_key(name, classes): value for name, value in entry.items()}
            for index, entry in state["state"].items()
        }
    return state


def upgrade_loss_state(state: dict[str, Any], prefix: str) -> None:
    """Converts, in place, the entries of a `state_dict()` that start with the `prefix` of a loss."""
    if (bounds := state.pop(prefix + "class_range", None)) is not None:  # A shard of format 1 or 2.
        for key in [key for key in state if key.startswith((prefix + "weights.", prefix + "biases."))]:
            state[prefix + format_shard_key(key.removeprefix(prefix), range(*bounds.tolist()))] = state.pop(
                key
            )


def upgrade_loss_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the pickled `state` of a `SelectiveAdversarialLoss` with the current attributes."""
    if get_version(state) > 2:
        return state
    return {name: value for name, value in state.items() if name not in _FORMAT_1_LOSS_CACHES} | {"trunk": ()}


def shared_pool() -> None:
    """Format 1 pickles of the loss call `pda_fast.ops.buffers.shared_pool`. The result is discarded."""
