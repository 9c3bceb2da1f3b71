"""SRL's private encoders and decoders, and the two losses that separate a domain's style from its content."""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pda_fast.models.network import BOTTLENECK_WIDTH, Network, build_bottleneck

DECODER_CHANNELS = 16


class PrivateBranch(nn.Module):
    """One domain's style encoder, and its decoder: of images when fine-tuning, otherwise of features."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.backbone = deepcopy(network.backbone)
        self.standardizer = deepcopy(network.standardizer)
        self.neck = build_bottleneck(network.in_width)
        code_width = network.width + BOTTLENECK_WIDTH
        if self.backbone is None or self.backbone.preprocessing is None:
            self.decoder = nn.Sequential(
                build_bottleneck(code_width), nn.Linear(BOTTLENECK_WIDTH, math.prod(network.input_shape))
            )
        else:
            self.decoder = build_image_decoder(code_width, self.backbone.preprocessing.size)

    def forward(self, inputs: Tensor, shared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the private features, the reconstruction target, and the reconstruction."""
        embedding = self.standardizer(inputs if self.backbone is None else self.backbone(inputs))
        private_features = self.neck(embedding)
        reconstruction_target = embedding if self.backbone is None else inputs
        return (
            private_features,
            reconstruction_target,
            self.decoder(torch.cat([shared, private_features], dim=1)).view(reconstruction_target.shape),
        )


def build_image_decoder(code_width: int, size: int) -> nn.Sequential:
    """Builds three stages of 3×3 convolution, ReLU and upsampling, then a last convolution."""
    side_length = size // 8
    layers = [
        nn.Linear(code_width, DECODER_CHANNELS * side_length**2),
        nn.Unflatten(1, (DECODER_CHANNELS, side_length, side_length)),
    ]
    for upsampled_size in (size // 4, size // 2, size):
        layers += [
            nn.Conv2d(DECODER_CHANNELS, DECODER_CHANNELS, 3, padding=1),
            nn.ReLU(),
            nn.Upsample(upsampled_size),
        ]
    return nn.Sequential(*layers, nn.Conv2d(DECODER_CHANNELS, 3, 3, padding=1))


def compute_reconstruction_error(original: Tensor, reconstruction: Tensor, scale_invariant: bool) -> Tensor:
    """L_sim for each row: ‖d‖²/k − (Σd)²/k² over its k differences d, which is their variance."""
    differences = (original - reconstruction).flatten(1)
    return differences.var(1, correction=0) if scale_invariant else differences.square().mean(1)


def compute_difference_loss(shared: Tensor, private: Tensor) -> Tensor:
    """L_diff: the mean squared entry of sharedᵀ·private, after centering both and normalizing their rows."""
    shared = normalize(shared - shared.mean(0), eps=1e-6)
    private = normalize(private - private.mean(0), eps=1e-6)
    return (shared.T @ private).square().mean()
