import pytest
import torch

from pda_fast.models.backbone import load_backbone
from pda_fast.models.network import Network, Standardizer


def test_standardizer_limits_deviation_ratio_to_nine():
    torch.manual_seed(0)
    rows = torch.randn(500, 6) * torch.tensor([1e-4, 1, 2, 1, 1e5, 0]) + torch.tensor([0, 0, 50, 0, 1e6, 7])
    standardizer = Standardizer(6)
    standardizer.fit(rows, rows, per_column=True)
    deviation = standardizer(rows).std(0)
    assert (deviation / deviation[1]).tolist() == pytest.approx([1 / 3, 1, 2, 1, 3, 0], rel=0.15)
    assert standardizer(rows).mean(0).abs().max() < 1e-3


def test_adapter_of_pretrained_head_starts_as_identity():
    rows = torch.randn(3, 8)
    assert torch.equal(Network(8, 4, pretrained_head=True).encode(rows), rows)


@pytest.mark.parametrize(("name", "size", "width"), [("test_vit", 32, 64), ("alexnet", 64, 4096)])
def test_backbone_output_width_matches_its_classifier(name, size, width):
    backbone, classifier = load_backbone(name, pretrained=False, image_size=size)
    assert backbone.width == width
    assert classifier(backbone(torch.randn(2, 3, size, size))).shape == (2, 1000)


@pytest.mark.parametrize("pretrained", [False, True])
def test_only_untrained_backbone_uses_batch_statistics(pretrained):
    backbone, _ = load_backbone("test_resnet", pretrained=False, image_size=32)
    backbone.pretrained = pretrained
    images = torch.randn(4, 3, 32, 32)
    expected = backbone.eval()(images)
    assert torch.allclose(torch.nn.Sequential(backbone).train()(images), expected) == pretrained


def test_fingerprint_depends_on_weights_and_dtype():
    backbone, _ = load_backbone("test_resnet", pretrained=False, image_size=32)
    fingerprints = [backbone.compute_fingerprint(), backbone.compute_fingerprint()]
    next(backbone.parameters()).data[0, 0, 0, 0] += 1
    fingerprints.append(backbone.compute_fingerprint())
    backbone.compute_dtype = torch.bfloat16
    assert len({*fingerprints, backbone.compute_fingerprint()}) == 3


def test_standardizer_ignores_outliers_and_clamps_them_in_training():
    rows = torch.randn(200, 6)
    outlier = torch.tensor([[0, 0, -9999.0, 0, 0, 0]])
    expected = Standardizer(6)
    expected.fit(rows, rows[:50], per_column=True)
    actual = Standardizer(6)
    actual.fit(torch.cat([rows, outlier]), torch.cat([outlier, rows[:50]]), per_column=True)
    assert torch.equal(actual(rows), expected.eval()(rows))
    assert actual(outlier).square().mean().sqrt() == pytest.approx(10)


def test_with_backbone_shares_layers_and_leaves_original_unchanged():
    backbone, _ = load_backbone("test_resnet", pretrained=False, image_size=32)
    network = Network(backbone.width, 3, backbone)
    headless = network.with_backbone(None)
    assert network.backbone is backbone
    assert set(headless.parameters()) == set(network.parameters()) - set(backbone.parameters())
