import io
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from pda_fast.data.images import decode_image

RGB = np.random.default_rng(0).permuted(np.linspace(0, 255, 20 * 30 * 3).astype(np.uint8)).reshape(20, 30, 3)
GRAY = RGB[..., :1]
# Each converts 8-bit values to another sample type, over that type's full range.
CONVERTERS = {
    "uint8": lambda values: values.astype(np.uint8),
    "int8": lambda values: (values.astype(int) - 128).astype(np.int8),
    "uint16": lambda values: values.astype(np.uint16) * 257,
    "int16": lambda values: (values.astype(int) * 257 - 2**15).astype(np.int16),
    "uint32": lambda values: values.astype(np.uint32) * 0x01010101,
    "float32": lambda values: values.astype(np.float32) / 255,
    "float64": lambda values: values / 255,
}
UNSIGNED_TYPES = ["uint8", "uint16", "float32"]


def encode_tiff(*pages, byte_order="<"):
    """Writes uncompressed pages. Each is (samples [height, width, bands], {tag: integers})."""
    content = b"II*\0" if byte_order == "<" else b"MM\0*"
    for samples, page_tags in pages:
        height, width, band_count = samples.shape
        is_planar = page_tags.get(Tag.PlanarConfiguration) == 2
        planes = np.moveaxis(samples, 2, 0) if is_planar else samples[None]
        data = planes.astype(samples.dtype.newbyteorder(byte_order)).tobytes()
        start = len(content) + 4
        tags = {
            Tag.ImageWidth: width,
            Tag.ImageLength: height,
            Tag.BitsPerSample: [8 * samples.itemsize] * band_count,
            Tag.SampleFormat: ["uif".index(samples.dtype.kind) + 1] * band_count,
            Tag.PhotometricInterpretation: 2 if band_count > 2 else 1,
            Tag.SamplesPerPixel: band_count,
            Tag.StripOffsets: start + planes[0].nbytes * np.arange(len(planes)),
            Tag.StripByteCounts: [planes[0].nbytes] * len(planes),
        } | page_tags
        entries = b""
        for tag, value in sorted(tags.items()):
            values = np.ravel(value).astype(f"{byte_order}u4")
            inline = values[0] if len(values) == 1 else start + len(data)
            entries += struct.pack(f"{byte_order}HHII", tag, 4, len(values), inline)
            data += values.tobytes()
        content += struct.pack(f"{byte_order}I", start + len(data)) + data
        content += struct.pack(f"{byte_order}H", len(tags)) + entries
    return content + bytes(4)


@pytest.fixture
def decode(tmp_path):
    def decode(content, version=3):
        (tmp_path / "a.tif").write_bytes(content)
        return decode_image(tmp_path / "a.tif", version=version)

    return decode


def assert_pixels_close(actual, expected):
    assert actual.shape == (*expected.shape[:2], 3)
    assert np.abs(actual.astype(int) - expected).max() <= 6


@pytest.mark.parametrize("dtype", CONVERTERS)
@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize(("byte_order", "planar"), [("<", 1), (">", 1), ("<", 2)])
def test_sample_format_and_layout_do_not_change_pixels(decode, dtype, pixels, byte_order, planar):
    page = CONVERTERS[dtype](pixels), {Tag.PlanarConfiguration: planar}
    assert_pixels_close(decode(encode_tiff(page, byte_order=byte_order)), pixels)


@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_compressed_tiled_bigtiff_is_read(decode, byte_order):
    options = {"bigtiff": True, "byteorder": byte_order, "compression": "lzw", "tile": (16, 16)}
    assert_pixels_close(
        decode(imagecodecs.tiff_encode(CONVERTERS["uint16"](RGB), photometric="rgb", **options)), RGB
    )


@pytest.mark.parametrize("dtype", CONVERTERS)
def test_min_is_white_is_inverted(decode, dtype):
    page = CONVERTERS[dtype](255 - GRAY), {Tag.PhotometricInterpretation: 0}
    assert_pixels_close(decode(encode_tiff(page)), GRAY)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "float64"])
@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
def test_orientation_is_applied(decode, dtype, pixels):
    transposed = pixels.swapaxes(0, 1)
    stored = [pixels, pixels[:, ::-1], pixels[::-1, ::-1], pixels[::-1]]
    stored += [transposed, transposed[::-1], transposed[::-1, ::-1], transposed[:, ::-1]]
    for orientation, samples in enumerate(stored, 1):
        page = CONVERTERS[dtype](samples), {Tag.Orientation: orientation}
        assert_pixels_close(decode(encode_tiff(page)), pixels)


@pytest.mark.parametrize("dtype", UNSIGNED_TYPES)
@pytest.mark.parametrize("planar", [1, 2])
@pytest.mark.parametrize("extra_types", [[0], [0, 0], [2], [1], [0, 2]], ids=str)
def test_extra_samples_tag_decides_alpha(decode, dtype, planar, extra_types):
    color = RGB * 0.6 if 1 in extra_types else RGB
    extra_bands = [np.full_like(GRAY, 153 if extra_type else 20) for extra_type in extra_types]
    tags = {Tag.ExtraSamples: extra_types, Tag.PlanarConfiguration: planar}
    actual = decode(encode_tiff((CONVERTERS[dtype](np.dstack([color, *extra_bands])), tags)))
    assert_pixels_close(actual, RGB * 0.6 + 102 if any(extra_types) else RGB)


@pytest.mark.parametrize("dtype", UNSIGNED_TYPES)
@pytest.mark.parametrize("band_count", [2, 3, 4, 13])
def test_bands_without_declared_colors_are_rejected(decode, dtype, band_count):
    tags = {Tag.PhotometricInterpretation: 1, Tag.ExtraSamples: [0] * (band_count - 1)}
    with pytest.raises(ValueError, match=f"{band_count} bands"):
        decode(encode_tiff((CONVERTERS[dtype](GRAY.repeat(band_count, 2)), tags)))


def test_16_bit_palette_and_cmyk_are_converted(decode):
    colormap = np.stack([np.arange(2**16), np.zeros(2**16), 65535 - np.arange(2**16)]).astype(np.uint16)
    content = imagecodecs.tiff_encode(
        CONVERTERS["uint16"](GRAY[..., 0]), photometric="palette", colormap=colormap
    )
    assert_pixels_close(decode(content), np.dstack([GRAY, 0 * GRAY, 255 - GRAY]))
    inks = CONVERTERS["uint16"](np.dstack([255 - RGB, 0 * GRAY]))
    assert_pixels_close(decode(encode_tiff((inks, {Tag.PhotometricInterpretation: 5}))), RGB)


@pytest.mark.parametrize("dtype", UNSIGNED_TYPES)
@pytest.mark.parametrize("thumbnail_tags", [{Tag.NewSubfileType: 1}, {}], ids=["marked", "unmarked"])
def test_thumbnail_pages_are_ignored(decode, dtype, thumbnail_tags):
    pages = [(CONVERTERS[dtype](RGB), {}), (RGB[::2, ::2], thumbnail_tags)]
    assert_pixels_close(decode(encode_tiff(*pages)), RGB)
    assert_pixels_close(decode(encode_tiff(*reversed(pages))), RGB)


def test_stack_of_pages_is_rejected(decode):
    with pytest.raises(ValueError, match="3 pages"):
        decode(encode_tiff((GRAY, {}), (GRAY, {}), (GRAY[2:], {})))
    Image.fromarray(RGB).save(stream := io.BytesIO(), "tiff", description="ImageJ=1.54\nimages=40\n")
    with pytest.raises(ValueError, match="40 pages"):
        decode(stream.getvalue())


def test_decoder_version_2_reads_first_page_and_last_band_as_alpha(decode):
    bands = CONVERTERS["uint16"](np.dstack([RGB, np.full_like(GRAY, 153)]))
    content = encode_tiff((bands, {Tag.ExtraSamples: 0}), (bands[::-1], {Tag.ExtraSamples: 0}))
    assert_pixels_close(decode(content, version=2), RGB * 0.6 + 102)
