"""Private torch names are used in one module only, and exist in the installed torch."""

import ast
import subprocess
import sys
from pathlib import Path

import torch

import pda_fast
from pda_fast.utils import torch_internals

SOURCE = Path(pda_fast.__file__).parent
TORCH_NAMES = ("torch", "nn", "Tensor", "functional", "distributed", "dist")


def find_private_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for first, *parts in (name.split(".") for name in names):
            if first in TORCH_NAMES and any(part[:1] == "_" and part[-2:] != "__" for part in parts):
                yield ".".join([first, *parts])


def test_private_torch_names_appear_only_in_torch_internals():
    users = {path.name: names for path in SOURCE.rglob("*.py") if (names := list(find_private_names(path)))}
    assert list(users) == ["torch_internals.py"], users


def test_installed_torch_has_all_private_names():
    missing = [name for name, value in vars(torch_internals).items() if value is None or value == []]
    assert [name for name in missing if not name.startswith("__")] == []
    assert torch_internals.CAN_DEFER
    assert not torch_internals.is_in_dispatch_mode()
    tensor = torch.ones(2)
    version = torch_internals.get_tensor_version(tensor)
    assert not torch_internals.has_other_aliases(tensor)
    view = tensor[1:].zero_()
    assert torch_internals.has_other_aliases(tensor)
    assert version != torch_internals.get_tensor_version(tensor) == torch_internals.get_tensor_version(view)


def test_training_matches_sgd_without_optional_private_names():
    code = """
import pkgutil, torch
pkgutil.resolve_name = lambda name: getattr(torch, "renamed")
from pda_fast import SelectiveSGD
from pda_fast.utils.torch_internals import CAN_DEFER
from tests.oracle import BackendUnderTest
from tests.selective_sgd.reference_pair import ReferencePair
assert not CAN_DEFER
ReferencePair(BackendUnderTest("cpu", "cpu"), max_grad_norm=0.01).step(count=4).assert_equal_state()
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
