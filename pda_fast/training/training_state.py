"""Everything that a step changes, as named tensors that do not depend on the world size."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pda_fast.exceptions import InputError
from pda_fast.loss import SelectiveAdversarialLoss
from pda_fast.loss.sharding import Shard
from pda_fast.optim.lazy_parameter import get_stored_value
from pda_fast.selective_sgd import SelectiveSGD
from pda_fast.utils.distributed import Group, all_gather, get_rank


class TrainingState:
    """Reads lazy parameters without flushing them: a flush rounds, so saving would change the result."""

    def __init__(
        self, method: nn.Module, optimizers: Sequence[Optimizer], device: torch.device, group: Group
    ) -> None:
        self.optimizers = optimizers
        self.device = device
        self.group = group
        self.modules = dict(method.named_modules())
        self.parameters = dict(method.named_parameters())
        adversaries = [
            module for module in self.modules.values() if isinstance(module, SelectiveAdversarialLoss)
        ]
        self.shards = {p: module.shard for module in adversaries if module.shard for p in module.parameters()}

    def get_replicated_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters.values() if parameter not in self.shards]

    def get_buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for prefix, module in self.modules.items()
            for name, buffer in module.named_buffers(prefix, recurse=False)
        }

    def gather_tensors(self) -> dict[str, Tensor]:
        """Returns the unsharded state and every rank's RNG state. Collective."""
        tensors = {
            name: shard.gather_classes(tensor) if shard else tensor
            for name, tensor, shard in self._get_local_tensors()
        }
        rng_states = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            rng_states["cuda"] = torch.cuda.get_rng_state(self.device)
        for rank, states in enumerate(all_gather(rng_states, self.group)):
            tensors |= {f"random.{device_type}.{rank}": state for device_type, state in states.items()}
        return tensors

    @torch.no_grad()
    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Restores the result of `gather_tensors`. A rank that the saved run lacked keeps its seeded RNG."""
        for name, tensor, shard in self._get_local_tensors():
            saved_tensor = tensors.get(name)
            saved_tensor = (
                shard.select_local_classes(saved_tensor)
                if shard and saved_tensor is not None
                else saved_tensor
            )
            if saved_tensor is None or saved_tensor.shape != tensor.shape:
                raise InputError(
                    f"The checkpoint has no {name} of shape {list(tensor.shape)}. Restore the method's code, "
                    "or pass `overwrite=True` without `resume=True` to start again."
                )
            tensor.copy_(saved_tensor)
        rank = get_rank(self.group)
        if (state := tensors.get(f"random.cpu.{rank}")) is not None:
            torch.set_rng_state(state)
        if self.device.type == "cuda" and (state := tensors.get(f"random.cuda.{rank}")) is not None:
            torch.cuda.set_rng_state(state, self.device)

    def _get_local_tensors(self) -> list[tuple[str, Tensor, Shard | None]]:
        return [(name, get_stored_value(tensor), shard) for name, tensor, shard in self._iter_named_tensors()]

    def _iter_named_tensors(self) -> Iterator[tuple[str, Tensor, Shard | None]]:
        states = {p: state for optimizer in self.optimizers for p, state in optimizer.state.items()}
        for name, parameter in self.parameters.items():
            yield f"parameter.{name}", parameter, self.shards.get(parameter)
            for key, tensor in states.get(parameter, {}).items():
                yield f"{key.removesuffix('_buffer')}.{name}", tensor, self.shards.get(parameter)
        for name, buffer in self.get_buffers().items():
            yield f"buffer.{name}", buffer, None
        for index, optimizer in enumerate(self.optimizers):
            if isinstance(optimizer, SelectiveSGD):
                yield f"pending.{index}", optimizer.get_pending_maps(), optimizer.adversary.shard
