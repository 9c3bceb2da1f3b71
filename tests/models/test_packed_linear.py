import pytest
import torch

from pda_fast.models.backbone import load_backbone
from pda_fast.models.packed_linear import PackedLinear, can_pack_linears

pytestmark = pytest.mark.skipif(not can_pack_linears(torch.float32), reason="needs oneDNN on x86")


def build_backbone_and_images(name):
    torch.manual_seed(0)
    backbone, _ = load_backbone(name, pretrained=False, image_size=64)
    # Perturb the weights, since small initial layer scales would mask errors in the linear layers.
    for parameter in backbone.requires_grad_(False).parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return backbone, torch.randn(5, 3, 64, 64)


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", ["test_vit", "test_vit3", "test_convnext", "test_mambaout"])
def test_packing_preserves_features_and_original_backbone(name):
    backbone, images = build_backbone_and_images(name)
    expected = backbone(images)
    packed = backbone.optimize_for_inference()
    assert any(isinstance(module, PackedLinear) for module in packed.modules())
    assert compute_relative_error(packed(images), expected) < 1e-5
    assert compute_relative_error(torch.cat([packed(image[None]) for image in images]), expected) < 1e-5
    assert torch.equal(backbone(images), expected)


@pytest.mark.skipif(not can_pack_linears(torch.bfloat16), reason="needs AVX-512")
def test_packed_bfloat16_error_is_at_most_twice_autocast_error():
    backbone, images = build_backbone_and_images("test_vit")
    expected = backbone(images)
    backbone.compute_dtype = torch.bfloat16
    assert (
        0
        < compute_relative_error(backbone.optimize_for_inference()(images), expected)
        < 2 * compute_relative_error(backbone(images), expected)
    )
