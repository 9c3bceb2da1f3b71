"""Adversarial Discriminative Domain Adaptation (Tzeng, Hoffman, Saenko and Darrell, 2017)."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, softplus

from pda_fast.methods.base import MAX_LAYER_WIDTH, Batch, Method, Setup


class ADDA(Method):
    """Train on the source. Then freeze a copy for the source, and make the network the target's encoder."""

    second_stage: Tensor

    def __init__(
        self,
        setup: Setup,
        *,
        source_share: float = 0.5,
        adversary_weight: float = 0.1,
        hidden_width: int = 128,
    ) -> None:
        super().__init__(setup)
        if not 0 < source_share <= 1:
            raise ValueError(f"`source_share` is {source_share}; pass a fraction above 0 and at most 1.")
        if not 1 <= hidden_width <= MAX_LAYER_WIDTH:
            raise ValueError(f"`hidden_width` is {hidden_width}; pass a width from 1 to {MAX_LAYER_WIDTH:,}.")
        self.source_share = source_share
        self.adversary_weight = adversary_weight
        self.source_network = deepcopy(self.network).requires_grad_(False)
        self.register_buffer("second_stage", torch.tensor(False))
        # Reading `second_stage` at every step would synchronize with the GPU.
        self._is_source_network_copied = False
        # The fused loss does not apply: the encoder gets inverted labels, not a reversed gradient.
        self.discriminator = nn.Sequential(
            nn.Linear(self.network.width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, 1)
        )

    def loss(self, batch: Batch, progress: float) -> Tensor:
        source_inputs, target_inputs = batch.split(batch.inputs)
        if progress < self.source_share:
            return cross_entropy(self.network(source_inputs)[1], batch.labels)
        if not (self._is_source_network_copied or self.second_stage):
            self.source_network.load_state_dict(self.network.state_dict())
            self.second_stage.fill_(True)
        self._is_source_network_copied = True

        source = self.source_network.eval().encode(source_inputs)
        target = self.network.encode(target_inputs)
        detached_parameters = {
            name: parameter.detach() for name, parameter in self.discriminator.named_parameters()
        }
        # softplus(−z) is −log D and softplus(z) is −log(1 − D), where D = sigmoid(z) means "source".
        return (
            softplus(-self.discriminator(source)).mean()
            + softplus(self.discriminator(target.detach())).mean()
            + self.adversary_weight
            * softplus(-functional_call(self.discriminator, detached_parameters, target)).mean()
        )
