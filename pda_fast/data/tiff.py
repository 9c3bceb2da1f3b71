"""Decode a TIFF according to its tags: pages, bands, sample format, polarity and orientation."""

import io
import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from pda_fast.data.bit_depth import convert_to_8_bits

Tags = TiffImagePlugin.ImageFileDirectory_v2

MAX_PIXELS = 178_956_970  # Pillow's decompression bomb limit.
MAX_BANDS = 8
MAX_DIRECTORIES = 1000  # This many directories suffice to distinguish a stack from a pyramid.
BIG_TIFF_MAGIC = (b"II+\0", b"MM\0+")
IMAGE_DEPTH_TAG = 32997
# Tag values, from the TIFF 6.0 specification.
MIN_IS_WHITE = 0
MIN_IS_BLACK = 1
RGB = 2
PALETTE = 3
ASSOCIATED_ALPHA = 1
UNASSOCIATED_ALPHA = 2
UNSIGNED_INTEGER = 1
SEPARATE_PLANES = 2
REDUCED_RESOLUTION_OR_MASK = 0b101


def is_tiff(data: bytes) -> bool:
    """Whether the file content `data` starts with a TIFF or BigTIFF signature."""
    return data[:4] in TiffImagePlugin.PREFIXES


def decode_tiff(data: bytes) -> Image.Image:
    """Returns the one full-resolution page of the file content `data`, upright and with 8 bits per channel.

    Raises ValueError if the tags do not determine one grayscale or color image.
    """
    pages = read_page_tags(data)
    index = _select_page(pages)
    tags = pages[index]
    photometric = tags.get(Tag.PhotometricInterpretation, MIN_IS_BLACK)
    color_count = 3 if photometric == RGB else 1
    is_high_bit_depth = np.max(tags.get(Tag.BitsPerSample, 1)) > 8
    is_unsigned = np.max(tags.get(Tag.SampleFormat, UNSIGNED_INTEGER)) == UNSIGNED_INTEGER
    is_plain = is_unsigned and not is_high_bit_depth and tags.get(Tag.SamplesPerPixel, 1) == color_count
    if photometric == PALETTE and is_high_bit_depth:
        colormap = np.reshape(tags[Tag.ColorMap], (3, -1)).T >> 8
        image = Image.fromarray(colormap.astype(np.uint8)[decode_samples(data, index, tags)[..., 0]])
    elif is_plain or photometric not in (MIN_IS_WHITE, MIN_IS_BLACK, RGB):
        with Image.open(io.BytesIO(data)) as raw_image:
            raw_image.seek(index)
            return ImageOps.exif_transpose(raw_image)
    else:
        image = _render_samples(decode_samples(data, index, tags), tags, color_count)
    return apply_orientation(image, tags.get(Tag.Orientation, 1))


def read_page_tags(data: bytes) -> list[Tags]:
    """Returns the tags of each page (image file directory) in the file content `data`."""
    is_big_tiff = data[:4] in BIG_TIFF_MAGIC
    # Pillow recognizes only the little-endian BigTIFF signature, but takes the byte order from `prefix`.
    header = BIG_TIFF_MAGIC[0] + data[4:16] if is_big_tiff else data[:8]
    stream = io.BytesIO(data)
    pages: dict[int, Tags] = {}
    offset = Tags(header, prefix=data[:2]).next
    while offset and offset < len(data) and offset not in pages and len(pages) < MAX_DIRECTORIES:
        tags = pages[offset] = Tags(header, prefix=data[:2])
        stream.seek(offset)
        tags.load(stream)
        offset = tags.next
    if not pages:
        raise ValueError("it is a truncated TIFF, with no image file directory")
    return list(pages.values())


def decode_samples(data: bytes, index: int, tags: Tags) -> np.ndarray:
    """Returns the raw samples [height, width, bands] of page `index`, whose `tags` are given."""
    import imagecodecs

    width, height = _get_size(tags)
    band_count = tags.get(Tag.SamplesPerPixel, 1)
    if not 0 < width * height <= MAX_PIXELS or band_count > MAX_BANDS:
        raise ValueError(
            f"it has {width} × {height} pixels of {band_count} bands, and the limits are "
            f"{MAX_PIXELS:,} pixels and {MAX_BANDS} bands"
        )
    samples: Any = imagecodecs.tiff_decode(data, index=index)
    if tags.get(Tag.PlanarConfiguration) == SEPARATE_PLANES:
        return np.moveaxis(samples.reshape(-1, height, width), 0, 2)
    return samples.reshape(height, width, -1)


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Returns `image` upright, given its EXIF `orientation` from 1 to 8."""
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _get_size(tags: Tags) -> tuple[int, int]:
    return tags.get(Tag.ImageWidth, 0), tags.get(Tag.ImageLength, 0)


def _select_page(pages: list[Tags]) -> int:
    """Returns the index of the only page that is not a thumbnail, a pyramid level or a mask."""
    indices = [
        index
        for index, tags in enumerate(pages)
        if not tags.get(Tag.NewSubfileType, 0) & REDUCED_RESOLUTION_OR_MASK
    ] or [0]
    # Some writers leave thumbnails and pyramid levels unmarked. They are at most half as wide and high.
    half_size = (np.max([_get_size(pages[index]) for index in indices], 0) + 1) // 2
    indices = [index for index in indices if any(_get_size(pages[index]) > half_size)] or indices
    tags = pages[indices[0]]
    # ImageJ and SGI volumes store a stack under one directory.
    imagej_stack = re.search(r"(?s)^ImageJ=.*\nimages=(\d+)", str(tags.get(Tag.ImageDescription, "")))
    page_count = max(len(indices), tags.get(IMAGE_DEPTH_TAG, 1), int(imagej_stack[1]) if imagej_stack else 1)
    if page_count > 1:
        page_count_text = f"at least {MAX_DIRECTORIES}" if len(pages) == MAX_DIRECTORIES else page_count
        raise ValueError(
            f"it has {page_count_text} pages, which could be channels, slices or separate images; "
            "save each page as a file, or merge them into one grayscale or RGB image"
        )
    return indices[0]


def _render_samples(samples: np.ndarray, tags: Tags, color_count: int) -> Image.Image:
    """Converts grayscale or RGB `samples` [height, width, bands] to 8 bits, composited on white."""
    extra_count = samples.shape[2] - color_count
    # Without the tag, a single extra band is alpha, as OpenCV writes it.
    extra_types = tags.get(Tag.ExtraSamples) or ((UNASSOCIATED_ALPHA,) if extra_count == 1 else ())
    alpha_indices = [
        index
        for index, extra_type in enumerate(extra_types[:extra_count])
        if extra_type in (ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA)
    ][:1]
    if color_count == 1 and extra_count > len(alpha_indices):
        raise ValueError(
            f"it has {samples.shape[2]} bands whose colors its tags do not declare; "
            "save it as grayscale or RGB (in GDAL, -co PHOTOMETRIC=RGB), or pass the bands as an array"
        )
    samples = samples[..., [*range(color_count), *(color_count + index for index in alpha_indices)]]
    if samples.dtype != np.uint8 or np.max(tags.get(Tag.BitsPerSample, 1)) < 8:
        samples = np.atleast_3d(np.asarray(convert_to_8_bits(samples)))
    color = samples[..., :color_count]
    if tags.get(Tag.PhotometricInterpretation) == MIN_IS_WHITE:
        color = 255 - color
    if alpha_indices:
        opacity = samples[..., color_count:] / np.float32(255)
        # Premultiplied MinIsWhite samples are already composited on white, which has the value 0.
        if extra_types[alpha_indices[0]] == UNASSOCIATED_ALPHA:
            color = color * opacity + 255 * (1 - opacity)
        elif tags.get(Tag.PhotometricInterpretation) != MIN_IS_WHITE:
            color = color + 255 * (1 - opacity)
        color = color.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(color[..., 0] if color_count == 1 else color)
