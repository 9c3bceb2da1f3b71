"""Splits an encoder before its last blocks, so that their inputs can be computed once and cached."""

from collections.abc import Iterator

import torch
from torch import fx, nn

from pda_fast.exceptions import InputError
from pda_fast.models.encoder import Encoder

CONTAINERS = (nn.Sequential, nn.ModuleList)


def split_encoder(encoder: Encoder, block_count: int) -> tuple[nn.Module, Encoder]:
    """Returns the layers before the last `block_count` blocks, and the rest. Parameters are shared."""
    blocks = list(_list_blocks(encoder.body))
    if block_count > len(blocks):
        raise InputError(
            f"{encoder.name} has {len(blocks)} blocks, fewer than `finetune_blocks`; use `finetune=True`."
        )
    try:
        early_layers, late_layers = _split_before(blocks[-block_count], encoder.body.eval(), blocks)
    except Exception as error:  # Tracing runs the model's own code, on proxy tensors.
        raise InputError(
            f"{encoder.name} cannot be split before its last {block_count} blocks ({error}); "
            "use `finetune=True` alone."
        ) from error
    with torch.no_grad():
        shape = early_layers(torch.ones(2, *encoder.input_shape, device=encoder.device)).shape[1:]
    late_encoder = Encoder(encoder.name, late_layers, shape, encoder.pretrained, from_scratch=False)
    late_encoder.compute_dtype = encoder.compute_dtype
    late_encoder.has_spatial_inputs = False
    return early_layers, late_encoder


def _list_blocks(body: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yields, in order, the name of each child of a `Sequential` or `ModuleList` that has parameters."""
    for name, child in body.named_children():
        if isinstance(child, CONTAINERS):
            yield from _list_blocks(child, f"{prefix}{name}.")
        elif isinstance(body, CONTAINERS) and next(child.parameters(), None) is not None:
            yield prefix + name


def _split_before(block: str, body: nn.Module, blocks: list[str]) -> tuple[nn.Module, nn.Module]:
    from timm.models import get_notrace_functions

    class Tracer(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return not any(block_name.startswith(f"{name}.") for block_name in blocks)

    # Inside a Sequential, the body's optional arguments keep their defaults.
    wrapper = nn.Sequential(body)
    blocks = [f"0.{block_name}" for block_name in blocks]
    block = f"0.{block}"
    nodes = list(Tracer(autowrap_functions=tuple(get_notrace_functions())).trace(wrapper).nodes)
    block_node = next(node for node in nodes if node.op == "call_module" and node.target == block)
    boundary_node = block_node.all_input_nodes[0]
    output_node = nodes[-1].all_input_nodes[0]
    return _extract_subgraph(wrapper, nodes[0], boundary_node), _extract_subgraph(
        wrapper, boundary_node, output_node
    )


def _extract_subgraph(root: nn.Module, start: fx.Node, end: fx.Node) -> nn.Module:
    graph = fx.Graph()
    copied_nodes = {start: graph.placeholder("inputs")}

    def copy_node(node: fx.Node) -> fx.Node:
        if node not in copied_nodes:
            if node.op == "placeholder":
                raise ValueError("a skip connection crosses the split")
            copied_nodes[node] = graph.node_copy(node, copy_node)
        return copied_nodes[node]

    graph.output(copy_node(end))
    return fx.GraphModule(root, graph)
