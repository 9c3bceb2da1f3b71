"""Partial domain adaptation with jigsaw self-supervision (Bucci, D'Innocente and Tommasi, 2019)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pda_fast.methods.base import Batch, Method, Setup
from pda_fast.methods.terms import entropy, warm_up

GRID_SIZE = 3


class SSPDA(Method):
    """Adds an auxiliary task: predict which permutation shuffled a target image's tiles."""

    needs_pixels = True
    permutations: Tensor

    def __init__(
        self,
        setup: Setup,
        *,
        jigsaw_weight: float = 1.0,
        entropy_weight: float = 0.2,
        puzzles: int = 30,
        unshuffled_share: float = 0.7,
    ) -> None:
        super().__init__(setup)
        if not 1 <= puzzles <= 1000:
            raise ValueError(f"`puzzles` is {puzzles}; pass a number from 1 to 1000.")
        if len(self.network.input_shape) < 2:
            raise ValueError("feature vectors have no tiles to shuffle; pass signals or images.")
        self.jigsaw_weight = jigsaw_weight
        self.entropy_weight = entropy_weight
        self.unshuffled_share = unshuffled_share
        self.register_buffer("permutations", select_distant_permutations(puzzles + 1))
        self.puzzle_head = nn.Linear(self.network.width, puzzles + 1)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        _, images = batch.split(batch.inputs)
        permutation_indices = torch.randint(1, len(self.permutations), (len(images),), device=images.device)
        permutation_indices *= torch.rand(len(images), device=images.device) >= self.unshuffled_share
        _, logits = self.network(batch.inputs)
        source, target = batch.split(logits)
        shuffled_batch = self.network.encode(shuffle_tiles(images, self.permutations[permutation_indices]))
        return (
            cross_entropy(source, batch.labels)
            + self.entropy_weight * warm_up(progress) * entropy(target)
            + self.jigsaw_weight * cross_entropy(self.puzzle_head(shuffled_batch), permutation_indices)
        )


def select_distant_permutations(count: int) -> Tensor:
    """Returns [count, 9] permutations: the identity, then greedy maxima of the minimum Hamming distance."""
    candidates = torch.rand(4096, GRID_SIZE**2, generator=torch.Generator().manual_seed(0)).argsort(1)
    selected_permutations = [torch.arange(GRID_SIZE**2)]
    min_distances = torch.full((len(candidates),), GRID_SIZE**2)
    while len(selected_permutations) < count:
        min_distances = min_distances.minimum((candidates != selected_permutations[-1]).sum(1))
        selected_permutations.append(candidates[min_distances.argmax()])
    return torch.stack(selected_permutations)


def shuffle_tiles(images: Tensor, orders: Tensor) -> Tensor:
    """Position j of image i gets its tile `orders[i, j]`. A border narrower than a tile is unchanged.

    A signal is split into as many segments along its length.
    """
    if images.ndim == 3:
        return _shuffle_grid(images[:, :, None], orders, 1, GRID_SIZE**2)[:, :, 0]
    return _shuffle_grid(images, orders, GRID_SIZE, GRID_SIZE)


def _shuffle_grid(images: Tensor, orders: Tensor, grid_rows: int, grid_columns: int) -> Tensor:
    image_count, channel_count, height, width = images.shape
    height -= height % grid_rows
    width -= width % grid_columns
    tiles = images[..., :height, :width].reshape(
        image_count, channel_count, grid_rows, height // grid_rows, grid_columns, width // grid_columns
    )
    gathered_tiles = tiles[
        torch.arange(image_count, device=images.device)[:, None],
        :,
        orders // grid_columns,
        :,
        orders % grid_columns,
    ]
    shuffled_batch = images.clone()
    grid = gathered_tiles.unflatten(
        1, (grid_rows, grid_columns)
    )  # [n, grid row, grid column, C, tile height, tile width]
    shuffled_batch[..., :height, :width] = grid.permute(0, 3, 1, 4, 2, 5).reshape(
        image_count, channel_count, height, width
    )
    return shuffled_batch
