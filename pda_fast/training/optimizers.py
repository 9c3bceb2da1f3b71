"""The papers' SGD, AdamW for an encoder that is trained from scratch, and their learning rate schedules."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from pda_fast.loss import SelectiveAdversarialLoss
from pda_fast.methods.base import Method
from pda_fast.models.encoder import Encoder
from pda_fast.models.network import PretrainedHead
from pda_fast.selective_sgd import SelectiveSGD
from pda_fast.training.schedule import Schedule

PRETRAINED_LR_FACTOR = 0.1
SGD_OPTIONS: dict[str, Any] = {"momentum": 0.9, "weight_decay": 5e-4, "nesterov": True}
ADAM_LR_FACTOR = 0.5
ADAM_WEIGHT_DECAY = 0.05
ADAM_WARMUP_FRACTION = 0.03


def compute_lr_factor(optimizer: Optimizer, schedule: Schedule, step: int) -> float:
    """Returns the learning rate's multiplier: linear warmup and decay for AdamW, else the papers' decay."""
    if isinstance(optimizer, AdamW):
        return min(0.1 + step / schedule.steps / ADAM_WARMUP_FRACTION, 1 - step / schedule.steps)
    return (1 + 10 * max(0, schedule.get_progress(step))) ** -0.75


def build_optimizers(method: Method, learning_rate: float) -> list[Optimizer]:
    """Returns the network's optimizer first. Each sampled adversary has its own `SelectiveSGD`."""
    modules = list(method.modules())
    adversaries = [module for module in modules if isinstance(module, SelectiveAdversarialLoss)]
    sampled_adversaries = [adversary for adversary in adversaries if adversary.pairs_per_sample]
    selective_parameters = {parameter for module in sampled_adversaries for parameter in module.parameters()}
    dense_parameters = [p for p in method.parameters() if p.requires_grad and p not in selective_parameters]
    if method.network.learns_from_scratch:
        discriminator_parameters = {parameter for module in adversaries for parameter in module.parameters()}
        optimizers = [
            _build_adam([p for p in dense_parameters if p not in discriminator_parameters], learning_rate)
        ]
        if exact_parameters := [p for p in dense_parameters if p in discriminator_parameters]:
            optimizers.append(_build_sgd((exact_parameters, learning_rate)))
    else:
        pretrained_parameters = {
            p for m in modules if isinstance(m, Encoder | PretrainedHead) for p in m.parameters()
        }
        new_group = [p for p in dense_parameters if p not in pretrained_parameters], learning_rate
        pretrained_group = (
            [p for p in dense_parameters if p in pretrained_parameters],
            learning_rate * PRETRAINED_LR_FACTOR,
        )
        optimizers = [_build_sgd(new_group, pretrained_group)]
    return [
        *optimizers,
        *(SelectiveSGD(adversary, lr=learning_rate, **SGD_OPTIONS) for adversary in sampled_adversaries),
    ]


# `_build_sgd` and `_build_adam` allocate the optimizer state eagerly: a checkpoint is restored into it,
# and fused SGD fails on a parameter that has no gradient in the first step.


def _build_sgd(*groups: tuple[list[nn.Parameter], float]) -> Optimizer:
    sgd = SGD([{"params": parameters, "lr": lr} for parameters, lr in groups], fused=True, **SGD_OPTIONS)
    for parameters, _ in groups:
        for parameter in parameters:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def _build_adam(parameters: list[nn.Parameter], learning_rate: float) -> Optimizer:
    adam = AdamW(parameters, ADAM_LR_FACTOR * learning_rate, weight_decay=ADAM_WEIGHT_DECAY, fused=True)
    for parameter in parameters:
        moment_estimates = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[parameter] = moment_estimates | {"step": torch.zeros((), device=parameter.device)}
    return adam
