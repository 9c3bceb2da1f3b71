"""Compiles every kernel for one GPU architecture, without a GPU, and prints its resource use.

Run as a program, since Triton decides on import whether it interprets. Arguments: the architecture, then
the scenarios.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks import stub_gpu
from pda_fast import SelectiveAdversarialLoss, SelectiveSGD
from pda_fast.ops import triton as backend
from pda_fast.ops.backend_selection import choose_backend
from pda_fast.ops.kernel_args import UpstreamGrads
from pda_fast.ops.triton import hardware

compiled = {}
unflushed = []


def compile_only(kernel, grid):
    def warm_up(*arguments, **constants):
        binary = kernel.warmup(*arguments, grid=grid, **constants)
        compiled[binary.hash] = binary, constants

    return warm_up


def describe_kernel(binary, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = binary.asm["ptx"]
    kinds = re.findall(r"mma\S*\.f32\.(bf16|f16|tf32)|tcgen05\.mma\S*kind::(f16|tf32)", ptx)
    return {
        "name": binary.name,
        "tiles": [constants.get(side) for side in ("BLOCK_M", "BLOCK_N", "BLOCK_K")],
        "capped": (constants.get("maxnreg") or 255) < 255 and "BLOCK_M" in constants,
        "shared": binary.metadata.shared,
        "tensor_memory": getattr(binary.metadata, "tmem_size", None) or 0,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "asserts": "__assertfail" in ptx,
        "traps": len(re.findall(r"\btrap;", ptx)) > len(re.findall(r"call[^;]*__assertfail", ptx)),
        "tensor_cores": sorted({"".join(kind) for kind in kinds}),
    }


def run_step(
    dtype, hidden, rows, lazy=False, autocast=False, gamma=None, labels=None, backend="triton", **options
):
    module = SelectiveAdversarialLoss(256, 48, hidden, backend=backend, **options)
    module = module if autocast else module.to(dtype)
    optimizer = SelectiveSGD(module, 0.1, 0.9, max_grad_norm=1.0) if lazy else None
    features = torch.zeros(rows, 256, dtype=dtype, requires_grad=True)
    is_source = torch.ones(rows).bool()
    with torch.autocast("cpu", dtype, enabled=autocast):
        module(features, torch.ones(rows, 48), is_source, gamma, labels=labels).backward()
    if lazy:
        optimizer.step()
        unflushed.append(optimizer)


@torch.no_grad()
def compute_logits(dtype, hidden):
    SelectiveAdversarialLoss(256, 48, hidden, backend="triton").to(dtype).eval().logits(
        torch.zeros(72, 256, dtype=dtype)
    )


def use_device_scalars():
    one = torch.ones(())
    table = torch.ones(4, 6, dtype=torch.float64)
    backend.start_backward(UpstreamGrads(one, one, one), torch.ones(5), torch.ones(4), torch.ones(4), one)
    backend.copy_loss(torch.ones(5), one, one, 1.0)
    backend.prepare_step(table, one, one, one, table[-1])


def ignore_tensor_memory():
    """Selects tiles that Triton 3.6 miscompiles to a trap on sm_100."""
    hardware.DeviceLimits.has_tensor_memory = False
    compute_logits(torch.float32, (128,))


def run_with_auto_backend():
    torch.cuda.get_device_capability = lambda _: divmod(target.arch, 10)
    gpu_parameter = SimpleNamespace(device=torch.device("cuda:0"), dtype=torch.float32, shape=(48, 128, 256))
    backend.launch_test_kernel = lambda _: None
    run_step(torch.float32, (128,), 72, backend=choose_backend("auto", [gpu_parameter] * 4, 0, 72))


SCENARIOS = {
    "bfloat16": lambda: run_step(torch.bfloat16, (256, 128), 512),
    "bfloat16 autocast, few rows": lambda: run_step(
        torch.bfloat16, (256, 256), 72, autocast=True, labels=torch.zeros(72).long()
    ),
    "bfloat16 logits": lambda: compute_logits(torch.bfloat16, (256,)),
    "float16": lambda: run_step(torch.float16, (128,), 512),
    "float16 autocast, sampled": lambda: run_step(
        torch.float16, (128,), 72, lazy=True, autocast=True, pairs_per_sample=4, balance_domains=False
    ),
    "float32 flush": lambda: unflushed.pop().flush(),
    "float32": lambda: run_step(torch.float32, (64,), 512, gamma=torch.ones(48), dropout=0),
    "float32, default": lambda: run_step(torch.float32, (128,), 72),
    "float32, lazy": lambda: run_step(torch.float32, (128, 128), 512, lazy=True),
    "float32 linear, sampled": lambda: run_step(torch.float32, (), 1, pairs_per_sample=1),
    "float32 scalars": use_device_scalars,
    "tf32": lambda: (
        torch.set_float32_matmul_precision("high"),
        run_step(torch.float32, (64,), 512, dropout=0),
    ),
}

if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    stub_gpu.emulate_architecture(target.arch, multiprocessor_count=100)
    JITFunction.__getitem__ = compile_only
    report = {}
    for name in sys.argv[2:] or SCENARIOS:
        compiled.clear()
        (SCENARIOS | {"trap": ignore_tensor_memory, "auto": run_with_auto_backend})[name]()
        report[name] = [describe_kernel(*entry) for entry in compiled.values()]
    print(json.dumps(report), flush=True)
