"""The choice of floating-point type. Imports no torch, so the command line can list it quickly."""

from enum import StrEnum


class Precision(StrEnum):
    """The type that the encoder computes in, and on a GPU the class-wise discriminators."""

    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
