"""Patches Triton's interpreter, which multiplies bfloat16's raw bits and truncates where a GPU rounds."""

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

cast = InterpreterBuilder.cast_impl
dot = InterpreterBuilder.create_dot


def widen_to_float32(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle(torch.tensor(handle.data).view(torch.bfloat16).float().numpy(), tl.float32)


def cast_with_rounding(builder, source, to):
    if to.scalar != tl.bfloat16:
        return cast(builder, widen_to_float32(source), to)
    return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


InterpreterBuilder.cast_impl = cast_with_rounding
InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(
    builder, widen_to_float32(a), widen_to_float32(b), *rest
)
