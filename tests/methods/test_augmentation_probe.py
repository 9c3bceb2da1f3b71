import numpy as np
import pytest
import torch

from benchmarks.encoders.amplitude import generate_signals
from pda_fast.data.augmentation import AUGMENTATIONS, apply_augmentations
from pda_fast.training.config import TrainingConfig
from pda_fast.training.model_init import initialize_network
from pda_fast.training.task import build_task
from pda_fast.training.trainer import build_method

LABELS = np.repeat([0, 1, 2], 30)


def get_default_augmentations(signals, labels=LABELS):
    config = TrainingConfig()
    task = build_task(list("abc"), signals, labels, signals, config)
    return build_method(initialize_network(task, config), task, config).augmentations


@pytest.mark.parametrize(
    ("cue", "expected_dropped"),
    [
        ("amplitude", {"restyle", "gain", "noise"}),
        ("level", {"restyle", "offset", "shading"}),
        ("tilt", {"restyle", "filter", "noise"}),
    ],
)
def test_default_drops_augmentations_that_erase_the_class_cue(cue, expected_dropped):
    signals = generate_signals(cue, 2 * LABELS, 0.0, np.random.default_rng(0))
    assert set(AUGMENTATIONS) - set(get_default_augmentations(signals)) == expected_dropped


@pytest.mark.parametrize("row_step", [1, 30], ids=["many rows", "one row a class"])
def test_default_keeps_all_augmentations_if_amplitude_is_redundant(row_step):
    waves = (1 + LABELS[:, None, None]) * np.sin(0.6 * (1 + LABELS[:, None, None]) * np.arange(64))
    signals = waves + np.random.default_rng(0).normal(0, 0.1, waves.shape)
    assert get_default_augmentations(signals[::row_step], LABELS[::row_step]) == AUGMENTATIONS


@pytest.mark.parametrize("shape", [(2, 40), (3, 9, 7)], ids=str)
def test_only_named_augmentations_apply(shape):
    source, target = torch.randn(2, 5, *shape)
    torch.testing.assert_close(apply_augmentations(source, target, (), include_target=False), source)
    shifted = apply_augmentations(source, target, ("offset",), include_target=True)[5:]
    assert not torch.allclose(shifted, target)
    torch.testing.assert_close(shifted.diff(), target.diff())
