import numpy as np
import pytest
import timm
import torch
from torchvision.transforms.functional import to_pil_image

from pda_fast.data.augmentation import apply_random_warp, apply_sensor_distortion, match_spectrum
from pda_fast.exceptions import InputError
from pda_fast.models.backbone import load_backbone
from pda_fast.models.encoder_split import split_encoder


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_split_encoder_parts_compose_to_original(name):
    backbone, _ = load_backbone(name, pretrained=False, image_size=32)
    front, back = split_encoder(backbone, 2)
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(back(front(images)), backbone(images))
    assert set() < set(back.parameters()) == set(backbone.parameters()) - set(front.parameters())
    with pytest.raises(InputError, match="fewer than `finetune_blocks`"):
        split_encoder(backbone, 99)


@pytest.mark.parametrize("size", [(300, 200), (90, 250)])
def test_preprocessing_matches_timm_transform(size):
    backbone, _ = load_backbone("test_resnet", pretrained=False, image_size=None)
    timm_transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone.body))
    image = to_pil_image(torch.rand(3, *size))
    levels = 255 * torch.tensor(backbone.preprocessing.std)[:, None, None]
    errors = levels * (backbone.preprocessing.transform_image(image) - timm_transform(image)).abs()
    assert errors.max() < 2.001  # Each of the two resampling passes may round differently from Pillow's.
    assert errors.mean() < 0.02
    assert max(backbone.preprocessing.resize_image(np.zeros((1, 10_000, 3), np.uint8)).shape) < 2000


@pytest.mark.parametrize("shape", [(2, 40), (3, 9, 7), (1, 30, 1), (4, 1), (1, 2, 2)], ids=str)
@pytest.mark.parametrize(
    "augment",
    [
        apply_random_warp,
        apply_sensor_distortion,
        lambda rows: match_spectrum(rows, 3 * rows[1:] + rows.std()),
    ],
)
def test_augmentation_preserves_shape_and_is_scale_equivariant(augment, shape):
    rows = torch.randn(5, *shape)
    rows[0] = 0

    def apply_seeded(rows):
        torch.manual_seed(0)
        return augment(rows)

    assert apply_seeded(rows).shape == rows.shape
    torch.testing.assert_close(apply_seeded(1024 * rows) / 1024, apply_seeded(rows), atol=1e-4, rtol=0)


def test_match_spectrum_adds_target_tone_and_offset_despite_outliers():
    torch.manual_seed(0)
    rows, tone = torch.randn(300, 1, 64), 5 * torch.sin(torch.arange(64) * 2 * torch.pi / 8)
    target = torch.randn(300, 1, 64) + tone + 4
    target[0, 0, 0] = -1e30
    difference = match_spectrum(rows, target) - rows
    amplitudes = torch.fft.rfft(difference).abs().mean((0, 1))
    assert difference.mean() == pytest.approx(4 * 2 / 3, abs=0.3)
    assert amplitudes[8] > 0.4 * torch.fft.rfft(tone).abs()[8]
    assert amplitudes[1:].sort().values[-2] < 0.05 * amplitudes[8]
