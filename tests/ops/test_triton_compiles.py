"""The interpreter accepts code that a GPU refuses, so every kernel is also compiled ahead of time."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.stub_gpu import SHARED_KIB

SOURCES = Path(__file__).parents[2] / "pda_fast/ops/triton"
GEMM_KERNELS = (
    "_compute_hidden_layer",
    "_backpropagate_layer",
    "_sum_over_classes",
    "_compute_layer_gradient",
)
TENSOR_CORES = {"bfloat16": "bf16", "float16": "f16", "float32": "bf16", "tf32": "tf32"}
# Compiling takes most of the tests' time, so only two architectures get every scenario.
FULLY_TESTED_ARCHITECTURES = (80, 90)
COMMON_SCENARIOS = ("bfloat16 autocast, few rows", "float16", "float32, default")


def compile_scenarios(architecture, *scenarios):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.ops.compile_triton", str(architecture), *scenarios]
    return json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=SOURCES.parents[2])
    )


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 103, 120], ids="sm_{}".format)
def test_kernels_fit_resource_limits_and_use_tensor_cores(architecture):
    names = set()
    is_blackwell = architecture >= 100
    for scenario, kernels in compile_scenarios(
        architecture, *(() if architecture in FULLY_TESTED_ARCHITECTURES else COMMON_SCENARIOS)
    ).items():
        for kernel in kernels:
            names.add(kernel["name"])
            assert not kernel["traps"], (scenario, kernel)
            assert kernel["asserts"] == (kernel["name"] == "_sum_inclusion"), (scenario, kernel)
            assert kernel["shared"] <= 1024 * SHARED_KIB[architecture], (scenario, kernel)
            assert kernel["tensor_memory"] <= 512, (scenario, kernel)
            # On Hopper some tiles cap their registers, which measures a third faster despite the spills.
            # No tile has been tuned for Blackwell, where a few registers spill.
            assert kernel["stack"] <= (320 if kernel["capped"] else 128 * is_blackwell), (scenario, kernel)
            if kernel["name"] in GEMM_KERNELS:
                expected = TENSOR_CORES[scenario.split()[0].strip(",")]
                if kernel["tensor_memory"]:  # Its instructions have one kind for both 16-bit types.
                    expected = expected.removeprefix("b")
                assert kernel["tensor_cores"] == [expected], (scenario, kernel)
    if architecture in FULLY_TESTED_ARCHITECTURES:
        source = "".join(path.read_text() for path in SOURCES.glob("*.py"))
        assert names == set(re.findall(r"launch_kernel\(\s*(_\w+)", source))


def test_auto_backend_compiles_no_kernel_for_sm_75():
    """The kernels would spill kilobytes of registers on sm_75."""
    assert compile_scenarios(75, "auto") == {"auto": []}


def test_trap_detector_flags_miscompiled_kernel():
    if not pytest.importorskip("triton").__version__.startswith(("3.6.", "3.7.")):
        pytest.skip("later versions of Triton compile it; see `make test-oldest-triton`")
    assert any(kernel["traps"] for kernel in compile_scenarios(100, "trap")["trap"])


def test_no_kernel_uses_autotune():
    """The autotuner reruns a kernel, which is wrong for kernels that accumulate or update in place."""
    assert not any("triton.autotune" in path.read_text() for path in SOURCES.glob("*.py"))
