"""Without a GPU, Triton runs in its interpreter and the CUDA kernels run in an emulation of the grid."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.oracle import HAS_GPU, BackendUnderTest

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def cuda_kernels(tmp_path_factory):
    if HAS_GPU:
        pytest.importorskip("pda_fast._cuda", reason="built without nvcc")
        return
    import pybind11

    library = tmp_path_factory.mktemp("cuda") / "_cuda.so"
    includes = [
        ROOT / "tests/ops/cuda_emulation",
        ROOT / "csrc",
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    # A GPU faults on a misaligned load, whereas the host would not.
    flags += [
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
        *(f"-I{path}" for path in includes),
    ]
    sources = [ROOT / "csrc/cuda/kernels.cu", ROOT / "csrc/cuda/module.cpp"]
    subprocess.run(["c++", *flags, "-x", "c++", *sources, "-o", library], check=True)
    spec = importlib.util.spec_from_file_location("pda_fast._cuda", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("pda_fast.ops.cuda")._launch = lambda kernels, _, *args: kernels((0, 0), *args)


@pytest.fixture(autouse=True)
def clear_plan_cache():
    """Tests patch constants from which cached execution plans were computed."""
    if execution_plan := sys.modules.get("pda_fast.ops.execution_plan"):
        execution_plan.plan_cache.clear()


@pytest.fixture
def backend(request, monkeypatch):
    """The backend named by `parametrize_backends`, with every new buffer poisoned."""
    from pda_fast.ops import buffers, cpu

    name, _, variant = request.param.partition(":")
    if name in ("triton", "cuda"):
        pytest.importorskip("triton")
        if not HAS_GPU:
            importlib.import_module("tests.ops.interpreted_bfloat16")
    if name == "cuda":
        request.getfixturevalue("cuda_kernels")
    if variant in ("avx512", "avx2", "baseline"):
        if variant not in cpu.INSTRUCTION_SETS:
            pytest.skip(f"this processor lacks {variant}")
        monkeypatch.setattr(cpu, "_instruction_set_index", cpu.INSTRUCTION_SETS.index(variant))
        monkeypatch.setattr(cpu, "_use_bfloat16_dot", False)

    def allocate_poisoned(shape, dtype, device, allocate=buffers.allocate):
        poison = torch.nan if dtype.is_floating_point else 255 if dtype == torch.uint8 else 2**30
        return allocate(shape, dtype, device).fill_(poison)  # Bytes of 255 are NaN in every type.

    if not request.node.get_closest_marker("unpoisoned"):
        monkeypatch.setattr(buffers, "allocate", allocate_poisoned)
    return BackendUnderTest(name, "cuda" if HAS_GPU and name != "cpu" else "cpu")
