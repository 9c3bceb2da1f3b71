"""Builds the extensions with CMake and Ninja. CMAKE_ARGS adds options, such as -DPDA_FAST_WERROR=ON."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FAILED = """pda_fast could not compile its kernels; the cause is above. It needs a C++17 compiler:
`apt install g++` on Debian or Ubuntu, `xcode-select --install` on macOS. If it was nvcc that failed,
set CMAKE_ARGS=-DPDA_FAST_CUDA=OFF, and Triton will serve on GPUs."""


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        # An environment that has not been activated still has its own CMake and Ninja.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        output = Path(self.get_ext_fullpath("pda_fast._cpu")).resolve().parent
        configure = [
            *("cmake", "-S", str(Path(__file__).parent), "-B", self.build_temp, "-G", "Ninja"),
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",  # pip's copy moves between builds.
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        for command in (configure, ["cmake", "--build", self.build_temp]):
            if subprocess.run(command).returncode:
                sys.exit(FAILED)


setup(
    ext_modules=[
        Extension("pda_fast._cpu", sources=[]),
        Extension("pda_fast._replay", sources=[]),
        Extension("pda_fast._cuda", sources=[], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
