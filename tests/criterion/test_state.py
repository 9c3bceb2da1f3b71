"""Saving and resuming the criterion, and the calls that must leave its state unchanged."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from pda_fast import PartialAdaptationLoss
from tests.criterion.helpers import assert_bitwise_equal, create_arguments, create_criterion, run_steps


def restore_from_safetensors(criterion):
    parent = nn.Sequential(create_criterion(seed=1))
    run_steps(parent[0], range(20, 25))  # Loading must overwrite all of this.
    saved = safetensors.torch.save(nn.Sequential(criterion).state_dict())
    parent.load_state_dict(safetensors.torch.load(saved))
    return parent[0]


@pytest.mark.parametrize("saved_step", [1, 5])
@pytest.mark.parametrize(
    "restore",
    [restore_from_safetensors, copy.deepcopy, lambda criterion: pickle.loads(pickle.dumps(criterion))],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_saved_and_resumed_runs_equal_uninterrupted_run(restore, saved_step):
    expected = run_steps(create_criterion(), range(10))[saved_step:]
    criterion = create_criterion()
    run_steps(criterion, range(saved_step))
    resumed = restore(criterion)
    assert_bitwise_equal(run_steps(resumed, range(saved_step, 10)), expected)
    assert_bitwise_equal(run_steps(criterion, range(saved_step, 10)), expected)


def test_calls_do_not_consume_global_generator():
    criterion = create_criterion()
    expected = torch.get_rng_state()
    run_steps(criterion, range(5))
    assert_bitwise_equal(torch.get_rng_state(), expected)


def test_incompatible_state_raises_and_loads_nothing():
    criterion = create_criterion()
    expected = criterion.state_dict()
    with pytest.raises(RuntimeError, match="`in_features` and `num_classes`"):
        criterion.load_state_dict(PartialAdaptationLoss(16, 7, 8).state_dict())
    with pytest.raises(ValueError, match="format version 99"):
        criterion.load_state_dict(expected | {"format_version": torch.tensor(99)})
    with pytest.raises(RuntimeError, match="Missing key"):
        criterion.load_state_dict({"step": torch.tensor(3)})
    assert_bitwise_equal(criterion.state_dict(), expected)


@pytest.mark.parametrize("mode", ["eval", "no_grad", "inference_mode"])
def test_evaluation_returns_cross_entropy_and_changes_nothing(mode):
    criterion = create_criterion()
    run_steps(criterion, range(5))
    expected = criterion.state_dict(), criterion.last_stats
    arguments = create_arguments(9)
    criterion.train(mode != "eval")
    with torch.enable_grad() if mode == "eval" else getattr(torch, mode)():
        torch.testing.assert_close(criterion(*arguments), nn.functional.cross_entropy(*arguments[1:3]))
    assert_bitwise_equal((criterion.state_dict(), criterion.last_stats), expected)


@pytest.mark.parametrize("step_count", [0, 5], ids=["warmup", "adapting"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("index", [0, 3, 4], ids=["source_features", "target_features", "target_logits"])
def test_non_finite_batch_gives_nan_and_only_advances_step(index, value, step_count):
    criterion = create_criterion()
    run_steps(criterion, range(step_count))
    expected = criterion.state_dict() | {"step": torch.tensor(step_count + 1)}
    arguments = create_arguments(9)
    arguments[index].data[2, 1] = value
    assert criterion(*arguments).isnan()
    assert_bitwise_equal(criterion.state_dict(), expected)
    assert all(tensor.isfinite().all() for tensor in run_steps(criterion, range(3))[-1])


def test_parent_dtype_and_meta_device_do_not_affect_state():
    with torch.device("meta"):
        parent = nn.Sequential(create_criterion())
    parent.to_empty(device="cpu").bfloat16()
    assert_bitwise_equal(run_steps(parent[0], range(5)), run_steps(create_criterion(), range(5)))
