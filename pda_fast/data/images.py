"""Decode image files to EXIF-oriented 8-bit RGB, composited on white.

A model stores the version of the decoder that it was trained with, and keeps using it:

1. Keeps the high byte of 16-bit samples.
2. Scales high bit depths by the largest value, and reads a TIFF's first page with a last band as alpha.
3. Ignores outliers when scaling, and follows a TIFF's tags.
"""

import io
import math
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from pda_fast.data import bit_depth, tiff

DECODER_VERSION = 3
JPEG_START = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
JPEG_SCAN_MARKER = b"\xff\xda"
JPEG_METADATA_MARKER = b"\xff\xe1"
JPEG_FRAME_MARKERS = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")  # Baseline, extended and progressive.


def open_image(file: str | Path, side: int | None = None, version: int = DECODER_VERSION) -> Image.Image:
    """Returns `decode_image` of the same arguments as a PIL image."""
    return Image.fromarray(decode_image(file, side, version))


def decode_image(file: str | Path, side: int | None = None, version: int = DECODER_VERSION) -> np.ndarray:
    """Returns the uint8 pixels [height, width, 3] of `file`, from the decoder of that `version`.

    If the caller will shrink the image to `side` pixels, a large JPEG is decoded at a reduced scale that
    keeps at least twice that.
    """
    if not os.path.isfile(file):  # Opening a FIFO would block.
        raise FileNotFoundError("there is no such file")
    with open(file, "rb", buffering=0) as stream:
        data = stream.read()
    if _supports_direct_jpeg_decode(data, side):
        import imagecodecs

        # `jpeg8_decode` returns the same pixels as Pillow, without its header parsing and two copies.
        return imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
    if version >= 3 and tiff.is_tiff(data):
        return _convert_to_rgb(tiff.decode_tiff(data))
    try:
        raw_image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        if not tiff.is_tiff(data):
            raise ValueError("it is not in a supported image format") from None
        return _convert_to_rgb(bit_depth.convert_to_8_bits(_decode_first_page(data), _find_levels_by_maximum))
    if side:
        raw_image.draft(None, (2 * side, 2 * side))
    return _convert_to_rgb(_decode_upright(raw_image, data, version))


def try_decode_image(file: str, side: int | None = None, version: int = DECODER_VERSION) -> np.ndarray | str:
    """Returns `decode_image` of the same arguments, or the error message if the file is unreadable."""
    try:
        return decode_image(file, side, version)
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Each decoder raises its own exception types.
        return str(error) or type(error).__name__


def _supports_direct_jpeg_decode(data: bytes, side: int | None) -> bool:
    """Whether `data` is a complete, upright, 8-bit color JPEG that is to be decoded at full scale."""
    if not (data.startswith(JPEG_START) and data.endswith(JPEG_END)):  # Only Pillow reports truncation.
        return False
    is_supported = False
    offset = len(JPEG_START)
    while (marker := data[offset : offset + 2]) != JPEG_SCAN_MARKER:
        segment_end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        segment = data[offset + 4 : segment_end]
        if not marker.startswith(b"\xff") or (marker == JPEG_METADATA_MARKER and _has_orientation(segment)):
            return False
        if marker in JPEG_FRAME_MARKERS:
            bits_per_sample, height, width, channel_count = struct.unpack_from(">BHHB", segment)
            is_full_scale = not side or min(height, width) < 4 * side
            is_supported = (
                (bits_per_sample, channel_count) == (8, 3)
                and is_full_scale
                and height * width <= tiff.MAX_PIXELS
            )
        offset = segment_end
    return is_supported


def _has_orientation(segment: bytes) -> bool:
    """Whether a JPEG's EXIF or XMP `segment` may rotate or flip the image."""
    if not segment.startswith(b"Exif"):
        return b"Orientation" in segment
    try:
        (exif := Image.Exif()).load(segment)
    except (SyntaxError, struct.error):
        return True  # Defer invalid EXIF data to Pillow's decoder.
    return exif.get(Tag.Orientation, 1) != 1


def _decode_upright(raw_image: Image.Image, data: bytes, version: int) -> Image.Image:
    find_levels = bit_depth.find_levels if version >= 3 else _find_levels_by_maximum
    if version >= 2 and (values := _decode_full_depth(raw_image, data)) is not None:
        image = bit_depth.convert_to_8_bits(values, find_levels)
        return tiff.apply_orientation(image, raw_image.getexif().get(Tag.Orientation, 1))
    ImageOps.exif_transpose(raw_image, in_place=True)
    # Pillow's convert() would clip 16-bit and 32-bit grayscale.
    if version >= 2 and raw_image.mode[0] in "IF":
        return bit_depth.convert_to_8_bits(np.asarray(raw_image), find_levels)
    if raw_image.mode[0] == "I":
        return Image.fromarray((np.asarray(raw_image).clip(0, 65535) >> 8).astype(np.uint8))
    return raw_image


def _decode_full_depth(raw_image: Any, data: bytes) -> np.ndarray | None:
    """Returns the samples that Pillow would alter: it truncates color to 8 bits, and uint32 to int32."""
    if raw_image.mode not in ("RGB", "RGBA", "LA", "I"):
        return None
    if raw_image.format == "TIFF" and np.max(raw_image.tag_v2.get(Tag.BitsPerSample, 8)) > 8:
        return _decode_first_page(data)
    if raw_image.mode == "I":
        return None
    if raw_image.format == "PNG" and ";16" in raw_image.tile[0].args:
        import imagecodecs

        return imagecodecs.png_decode(data)
    if (
        raw_image.format == "PPM"
        and raw_image.tile[0].codec_name == "ppm"
        and raw_image.tile[0].args[-1] > 255
    ):
        shape = (raw_image.height, raw_image.width, 3)
        return np.frombuffer(data, ">u2", math.prod(shape), offset=raw_image.tile[0].offset).reshape(shape)
    return None


def _convert_to_rgb(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_first_page(data: bytes) -> np.ndarray:
    """Decodes the first page of the TIFF `data`, as decoder version 2 does."""
    samples = tiff.decode_samples(data, 0, tiff.read_page_tags(data)[0])
    if samples.shape[2] > 4:
        raise ValueError(f"it has {samples.shape[2]} bands, and this model's decoder reads at most 4")
    return samples


def _find_levels_by_maximum(values: np.ndarray) -> tuple[float, float]:
    """Returns the black and white levels of `values`, as decoder version 2 computes them."""
    if not len(sample := bit_depth.sample_finite_values(values)):
        return 0, 1
    interior_values = sample[(sample > sample.min()) & (sample < sample.max())]
    low, high = np.quantile(interior_values, [0.002, 0.998]).tolist() if len(interior_values) else (0, 0)
    if low == high:
        low, high = float(sample.min()), float(sample.max())
    return bit_depth.select_levels(low, high, float(sample.max()))
