from itertools import islice

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pda_fast import SelectiveSGD
from pda_fast.data.loaders import FeatureLoader
from pda_fast.methods.base import Setup
from pda_fast.methods.srl import SRL
from pda_fast.models.backbone import load_backbone
from pda_fast.models.network import Network
from pda_fast.training.batches import iter_shuffled_indices
from pda_fast.training.config import TrainingConfig
from pda_fast.training.optimizers import build_optimizers
from pda_fast.training.task import Task
from pda_fast.training.trainer import resolve_config, train_model


def make_task(classes, rows):
    features = FeatureLoader(np.random.default_rng(0).normal(size=(rows, 2)), torch.device("cpu"))
    return Task(
        list(map(str, range(classes))), features, np.arange(rows) % classes, features, 2, features.device
    )


def test_each_row_is_sampled_once_per_epoch_with_oversized_batch():
    indices = np.concatenate(list(islice(iter_shuffled_indices(5, 7, np.random.default_rng(0)), 5)))
    assert np.sort(indices.reshape(7, 5)).tolist() == [[0, 1, 2, 3, 4]] * 7


@pytest.mark.parametrize(
    ("class_count", "row_count", "options", "expected"),
    [
        (2, 10, {"method": "san"}, 1000),
        (2, 36_000, {"method": "san"}, 5000),
        (1800, 1800, {"method": "san"}, 5000),
        (2, 10, {}, None),
        (2, 10, {"refine": False}, 1000),
        (2, 10, {"steps": 7}, 7),
    ],
)
def test_default_steps_depend_on_data_and_method(class_count, row_count, options, expected):
    assert resolve_config(make_task(class_count, row_count), TrainingConfig(**options)).steps == expected


@pytest.mark.parametrize(
    ("classes", "pairs_per_sample", "sampled"),
    [(100, None, False), (101, None, True), (101, 0, False), (3, 2, True)],
)
def test_many_classes_enable_sampling_and_optimizers_follow_schedule(classes, pairs_per_sample, sampled):
    rates = {}

    def record_rate(optimizer, *_):
        rates.setdefault(type(optimizer), []).append(optimizer.param_groups[0]["lr"])

    with register_optimizer_step_pre_hook(record_rate):
        train_model(
            make_task(classes, 101), TrainingConfig(method="san", steps=2, pairs_per_sample=pairs_per_sample)
        )
    assert (SelectiveSGD in rates) == sampled
    assert all(recorded == pytest.approx([0.01, 0.01 / 6**0.75]) for recorded in rates.values())


def test_every_backbone_copy_has_tenth_of_learning_rate():
    backbone, _ = load_backbone("test_resnet", pretrained=False, image_size=32)
    method = SRL(Setup(Network(backbone.width, 3, backbone)))
    (optimizer,) = build_optimizers(method, 0.01)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in method.named_parameters():
        assert rates[parameter] == pytest.approx(0.001 if "backbone" in name else 0.01), name
