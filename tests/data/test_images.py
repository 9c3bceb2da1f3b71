import imagecodecs
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms import functional as TF

from pda_fast.data.images import decode_image, open_image, try_decode_image
from pda_fast.data.preprocessing import Preprocessing

GRAY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.bmp", Image.fromarray(GRAY)),
        ("palette.gif", Image.fromarray(GRAY).convert("P")),
        ("opaque.png", Image.fromarray(GRAY).convert("RGBA")),
        ("print.tiff", Image.fromarray(GRAY).convert("CMYK")),
        ("deep.png", Image.fromarray(GRAY.astype(np.uint16) * 257)),
    ],
)
def test_color_modes_decode_to_equal_pixels(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.array_equal(open_image(tmp_path / name), np.dstack([GRAY] * 3))


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GRAY)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(np.asarray(open_image(tmp_path / "a.png"))[..., 0], GRAY)


def test_transparency_is_composited_on_white(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}], ids=str
)
def test_jpeg_pixels_equal_pillow_pixels(tmp_path, options):
    pixels = np.random.default_rng(0).integers(256, size=(37, 51, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := tmp_path / "a.jpg", **options)
    assert np.array_equal(decode_image(file), Image.open(file))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("metadata", ["upright", "rotated", "xmp", "invalid"])
def test_jpeg_metadata_is_read_as_pillow_reads_it(tmp_path, mode, metadata):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6 if metadata == "rotated" else 1
    options = {"xmp": {"xmp": b'<x tiff:Orientation="6"/>'}, "invalid": {"exif": b"Exif\0\0garbage!"}}
    Image.fromarray(GRAY).convert(mode).save(
        file := tmp_path / "a.jpg", **options.get(metadata, {"exif": exif})
    )
    expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    assert expected.size == ((4, 6) if metadata in ("rotated", "xmp") else (6, 4))
    assert np.array_equal(decode_image(file), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_truncated_image_is_an_error(tmp_path, suffix):
    Image.effect_noise((64, 64), 50).convert("RGB").save(file := tmp_path / f"a.{suffix}")
    file.write_bytes(file.read_bytes()[:900])
    assert "truncated" in try_decode_image(str(file))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("keep_aspect", "crop_fraction"), [(False, 0.875), (True, 0.9), (True, 1.15)])
@pytest.mark.parametrize(("decoder_version", "max_levels"), [(2, 0), (3, 2)])
def test_transform_matches_torchvision(
    interpolation, keep_aspect, crop_fraction, decoder_version, max_levels
):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8))
    mean = (0.4, 0.5, 0.6)
    preprocessing = Preprocessing(
        28, mean, [0.5] * 3, crop_fraction, interpolation, keep_aspect, decoder_version
    )
    side = preprocessing.side
    resized = TF.resize(image, side if keep_aspect else (side, side), TF.InterpolationMode(interpolation))
    expected = TF.normalize(TF.to_tensor(TF.center_crop(resized, 28)), mean, [0.5] * 3)
    errors = (preprocessing.transform_image(image) - expected).abs() * 255 / 2
    assert errors.max() < max_levels + 1e-3
    assert errors.mean() < 0.02


def test_seeds_draw_every_crop_and_flip_uniformly():
    positions = torch.cartesian_prod(torch.arange(6), torch.arange(7), torch.arange(1)).view(6, 7, 3).byte()
    seeds = np.random.default_rng(0).integers(2**32, size=4800).tolist()
    batch = Preprocessing(4, [0] * 3, [1 / 255] * 3, 4 / 6).build_batch([positions] * len(seeds), seeds)
    crops, counts = batch.round().unique(dim=0, return_counts=True)
    windows = [
        positions[top : top + 4, left : left + 4].permute(2, 0, 1) for top in range(3) for left in range(4)
    ]
    assert torch.equal(
        crops.byte(), torch.stack(windows + [window.flip(2) for window in windows]).unique(dim=0)
    )
    assert 150 < counts.min() <= counts.max() < 250


@pytest.mark.parametrize(
    ("side", "expected_size", "tolerance"), [(100, (75, 100), 0), (1600, (150, 200), 0.01)]
)
def test_reduced_scale_decoding_of_large_jpeg_matches_full_decoding(tmp_path, side, expected_size, tolerance):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((side, side * 3 // 4)).save(file := tmp_path / "a.jpg", exif=exif)
    preprocessing = Preprocessing(28, [0] * 3, [1] * 3)
    assert open_image(file, preprocessing.side).size == expected_size
    reduced = preprocessing.transform_image(open_image(file, preprocessing.side))
    assert (reduced - preprocessing.transform_image(open_image(file))).abs().max() <= tolerance


RAMP = np.linspace(0, 1, 600).reshape(20, 30)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("uint16", 0, 255),
        ("uint16", 0, 1023),
        ("uint16", 0, 4095),
        ("uint16", 29_000, 29_600),
        ("int16", -1024, 3071),
        ("int32", 0, 10**7),
        ("uint32", 0, 4 * 10**9),
        ("float16", 0, 1),
        ("float32", 0, 1),
        ("float32", 1e-6, 2e-6),
        ("float64", -40, 35),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_high_bit_depth_image_is_scaled_to_full_range(tmp_path, dtype, low, high, channels):
    values = (low + (high - low) * np.dstack([RAMP, 1 - RAMP, RAMP][:channels])).astype(dtype).squeeze()
    files = {"a.tif": imagecodecs.tiff_encode(values, photometric="rgb" if channels > 1 else "minisblack")}
    if dtype == "uint16":
        files["a.png"] = imagecodecs.png_encode(values)
        files["a.ppm"] = b"P%d 30 20 65535\n" % (5 + (channels > 1)) + values.astype(">u2").tobytes()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert np.abs(np.asarray(open_image(tmp_path / name))[..., 0] - 255 * RAMP).max() < 4, name


@pytest.mark.parametrize("nodata", [np.nan, -9999, 3e38, np.inf])
def test_nodata_values_do_not_reduce_contrast(tmp_path, nodata):
    values = (10 + RAMP).astype(np.float32)
    values[:, :10] = nodata
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert np.abs(np.asarray(open_image(tmp_path / "a.tif"))[:, 10:, 0] - 255 * RAMP[:, 10:]).max() < 8


def decode_png(tmp_path, values, version=3):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values.astype(np.uint16)))
    return decode_image(tmp_path / "a.png", version=version).astype(int)


SPOTS = np.where(np.arange(600).reshape(20, 30) % 50 == 3, 2000 + 1000 * RAMP, 0)


@pytest.mark.parametrize(
    "values",
    [
        255 * RAMP,
        4095 * RAMP,
        (5000 * RAMP).clip(max=4095),
        29_000 + 600 * RAMP,
        2000 + 0 * RAMP,
        0 * RAMP,
        SPOTS,
    ],
    ids=["8-bit", "12-bit", "saturated", "narrow", "constant", "black", "sparse"],
)
@pytest.mark.parametrize("outlier", [0, 4096, 65535])
@pytest.mark.parametrize("channels", [1, 3])
def test_one_outlier_pixel_does_not_change_brightness(tmp_path, values, outlier, channels):
    clean = np.dstack([values] * channels).squeeze()
    modified = clean.copy()
    modified[10, 15] = outlier
    differences = np.abs(decode_png(tmp_path, modified) - decode_png(tmp_path, clean))
    differences[10, 15] = 0
    assert differences.max() <= 1


@pytest.mark.parametrize(("version", "divisors"), [(1, (256, 256)), (2, (16, 64)), (3, (16, 16))])
def test_each_decoder_version_keeps_its_scaling(tmp_path, version, divisors):
    for maximum, divisor in zip((4095, 4096), divisors, strict=True):
        values = (4095 * RAMP).astype(int)
        values[-1, -1] = maximum
        assert np.array_equal(decode_png(tmp_path, values, version)[:-1, :, 0], values[:-1] // divisor)
