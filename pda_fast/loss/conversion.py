"""Reads the layers of an existing discriminator, in execution order."""

from typing import NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

_MODULE_TYPES_BY_FUNCTION = {
    **dict.fromkeys((torch.relu, torch.relu_, functional.relu, "relu", "relu_"), nn.ReLU),
    **dict.fromkeys((torch.sigmoid, functional.sigmoid, "sigmoid"), nn.Sigmoid),
}


class Mlp(NamedTuple):
    linears: list[nn.Linear]
    dropout: float

    @property
    def widths(self) -> list[int]:
        return [self.linears[0].in_features, *(linear.out_features for linear in self.linears)]


def read_mlp(module: nn.Module, name: str) -> Mlp:
    """Returns the Linear layers and the dropout rate of `module`, identified as `name` in error messages.

    `module` must consist of Linear layers with a ReLU and the same dropout between them. A final Sigmoid
    is allowed.
    """
    layers = _trace_layers(module, name)
    if layers and type(layers[-1]) is nn.Sigmoid:
        layers.pop()
    linears: list[nn.Linear] = []
    layer_groups: list[list[nn.Module]] = [[]]  # The layers around each Linear layer.
    for layer in layers:
        if type(layer) is nn.Linear:
            linears.append(layer)
            layer_groups.append([])
        elif type(layer) in (nn.ReLU, nn.Dropout):
            layer_groups[-1].append(layer)
        else:
            raise _build_unsupported_error(name, type(layer).__name__)
    if not linears or layer_groups[0] or layer_groups[-1] or linears[-1].out_features != 1:
        raise ValueError(
            f"{name} runs {_format_layers(layers)}; it must start with a Linear and end with a Linear of "
            "one output."
        )
    dropout_rates = set()
    for layer_group in layer_groups[1:-1]:
        group_rates = [layer.p for layer in layer_group if isinstance(layer, nn.Dropout)]
        if len(layer_group) - len(group_rates) != 1 or len(group_rates) > 1:
            raise ValueError(
                f"{name} has {_format_layers(layer_group)} between two Linear layers; "
                "put one ReLU there, and at most one Dropout."
            )
        dropout_rates.add(group_rates[0] if group_rates else 0.0)
    if len(dropout_rates) > 1:
        raise ValueError(
            f"{name} has Dropout rates {sorted(dropout_rates)}; give every hidden layer the same one."
        )
    return Mlp(linears, dropout_rates.pop() if dropout_rates else 0.0)


def _trace_layers(module: nn.Module, name: str) -> list[nn.Module]:
    """Traces `module`, since its children give neither the execution order nor any functional calls."""
    root_module = nn.Sequential(module)
    try:
        previous_node, *nodes = fx.Tracer().trace(root_module).nodes
    except Exception as error:
        raise ValueError(
            f"{name} ({type(module).__name__}) cannot be traced: {error}. "
            "Put its Linear, ReLU and Dropout layers in an nn.Sequential."
        ) from error
    layers: list[nn.Module] = []
    for node in nodes:
        if node.op == "call_module":
            layers.append(root_module.get_submodule(str(node.target)))
        elif node.target is functional.dropout:
            layers.append(nn.Dropout(node.kwargs["p"]))
        elif node.target in _MODULE_TYPES_BY_FUNCTION:
            layers.append(_MODULE_TYPES_BY_FUNCTION[node.target]())
        elif node.op != "output":
            parent_types = [parent for _, parent in node.meta.get("nn_module_stack", {}).values()]
            raise _build_unsupported_error(
                name, f"{node.name} (in {parent_types[-1].__name__})" if parent_types else node.name
            )
        if node.args[0] is not previous_node:
            raise ValueError(f"{name} is not one chain of layers; each must take the previous output.")
        previous_node = node
    return layers


def _format_layers(layers: list[nn.Module]) -> str:
    return ", ".join(type(layer).__name__ for layer in layers) or "nothing"


def _build_unsupported_error(name: str, layer_name: str) -> ValueError:
    return ValueError(
        f"{name} contains {layer_name}, which cannot be fused; use only Linear, ReLU, Dropout and a final "
        "Sigmoid. Gradient reversal is built in, so remove any layer for it."
    )
