"""Linear layers on oneDNN, for embedding on x86 processors.

torch runs float32 GEMMs on MKL, which reaches half of the peak throughput on AMD processors. oneDNN reaches
nearly all of it, packs the weights once instead of on every call, and fuses a GELU into the GEMM.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn

from pda_fast.utils.torch_internals import has_packed_linear, pack_linear_weight, packed_linear

BATCH_SIZE_HINT = 1024  # Selects the packed layout. Any batch size gives correct results.


class PackedLinear(nn.Module):
    """An inference-only `linear` with prepacked weights, followed by `activation` ("none" or "gelu")."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, activation: str = "none") -> None:
        super().__init__()
        self.weight = linear.weight  # Some models read the parameters without calling the layer.
        self.bias = linear.bias
        self.activation = activation
        self.packed = pack_linear_weight(linear.weight.detach().to(dtype), BATCH_SIZE_HINT)

    def forward(self, inputs: Tensor) -> Tensor:
        return packed_linear(inputs.to(self.packed.dtype), self.packed, self.bias, self.activation)


def can_pack_linears(dtype: torch.dtype) -> bool:
    """Whether this CPU and torch build have packed linear layers for `dtype`."""
    if not (torch.backends.mkldnn.is_available() and has_packed_linear()):
        return False
    instruction_sets = {torch.float32: ("AVX2", "AVX512"), torch.bfloat16: ("AVX512",)}
    return torch.backends.cpu.get_cpu_capability() in instruction_sets.get(dtype, ())


def pack_linears(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Returns an inference copy of `model` that shares its parameters, with linear layers in `dtype`."""
    from timm.layers import Mlp

    replacements: dict[int, object] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.modules():
        if type(module) is Mlp and type(module.fc1) is nn.Linear and _is_exact_gelu(module.act):
            replacements[id(module.fc1)] = PackedLinear(module.fc1, dtype, "gelu")
            replacements[id(module.act)] = nn.Identity()
        elif type(module) is nn.Linear and id(module) not in replacements:
            replacements[id(module)] = PackedLinear(module, dtype)
    return deepcopy(model, replacements)


def _is_exact_gelu(module: nn.Module) -> bool:
    return type(module) is nn.GELU and module.approximate == "none"
