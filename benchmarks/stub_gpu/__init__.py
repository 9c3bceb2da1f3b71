"""Runs the host side of the GPU path without a GPU: Triton's compiler and launcher over a stub driver.

CPU tensors replace GPU tensors, and receive no results. It patches global state, so use a separate process.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from pda_fast.ops import backend_selection, buffers, execution_plan, kernel_args, logits

# Shared memory per block, by architecture. sm_80 has more than 99 KiB, but uses the same tiles as sm_86.
SHARED_KIB = {75: 64, 80: 99, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}


def emulate_architecture(architecture: int, multiprocessor_count: int = 132) -> None:
    """Makes `backend="triton"` lay out and tile CPU tensors as it would on that GPU."""
    from pda_fast.ops.triton import hardware

    limits = hardware.DeviceLimits(multiprocessor_count, 1024 * SHARED_KIB[architecture], architecture // 10)
    hardware.get_device_limits = lambda _: limits
    buffers._HOST = None  # Disables the CPU buffer pool.
    backend_selection._is_interpreted = lambda: True
    execution_plan.compute_layout = lambda widths, _: kernel_args.compute_layout(widths, False)
    logits.compute_forward_layout = lambda widths, _: kernel_args.compute_forward_layout(widths, False)


class StubGpu:
    """Installs a stub driver that reports an H100."""

    def __init__(self) -> None:
        torch.cuda.is_available()  # Caches the real result before the stub is loaded.
        self._directory = tempfile.TemporaryDirectory()
        library = Path(self._directory.name, "libcuda.so.1")
        triton_directory = Path(find_spec("triton").origin).parent
        flags = [
            "-O2",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{library.name}",
            f"-I{triton_directory}/backends/nvidia/include",
        ]
        subprocess.run(["cc", *flags, Path(__file__).with_name("libcuda.c"), "-o", library], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self._directory.name
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        self.stream = 0
        self.loaded_kernels = []
        self._install_triton_driver()
        emulate_architecture(90)

    def _install_triton_driver(self) -> None:
        import triton
        from triton.backends.nvidia.driver import CudaDriver
        from triton.compiler import CompiledKernel

        driver = CudaDriver()
        init_handles = CompiledKernel._init_handles
        driver.get_current_device = lambda: 0
        driver.get_device_capability = lambda _: (9, 0)
        driver.get_current_stream = lambda _: self.stream
        triton.runtime.driver.set_active(driver)

        def load_and_declare(kernel: Any) -> None:
            if kernel.module is None:
                init_handles(kernel)
                parameter_bits = re.findall(
                    r"\.param \.[a-z](\d+)", re.search(r"\.entry[^)]*", kernel.asm["ptx"])[0]
                )
                self._library.declare_parameters(
                    ctypes.c_size_t(kernel.function),
                    bytes(int(bit_count) // 8 for bit_count in parameter_bits),
                )
                self.loaded_kernels.append(kernel.name)

        CompiledKernel._init_handles = load_and_declare

    def log_launches(self, action: Callable[[], object]) -> list[int]:
        """Runs `action`. Returns each launch's function, context, stream, configuration and parameters."""
        logging_flag = ctypes.c_int.in_dll(self._library, "logging")
        log_size = ctypes.c_size_t.in_dll(self._library, "log_size")
        logging_flag.value = 1
        log_size.value = 0
        try:
            action()
        finally:
            logging_flag.value = 0
        return list((ctypes.c_uint64 * log_size.value).in_dll(self._library, "log_words"))
