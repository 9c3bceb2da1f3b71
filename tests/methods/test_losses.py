"""Each method's loss and gradients against its equation, written out row by row."""

import math
import statistics
from itertools import combinations, product

import pytest
import torch

from pda_fast.data.preprocessing import Preprocessing
from pda_fast.methods import METHODS
from pda_fast.methods.base import Batch, Setup
from pda_fast.methods.registry import find_method
from pda_fast.methods.sspda import shuffle_tiles
from pda_fast.models.backbone import Backbone
from pda_fast.models.network import Network

PROGRESS = 0.6
RAMP = 2 / (1 + math.exp(-10 * PROGRESS)) - 1
SOURCE = range(4)
TARGET = range(4, 8)
ROWS = range(8)
LABELS = [0, 1, 2, 1]
TARGET_PROBS = torch.tensor([[0.6, 0.3, 0.1], [0.4, 0.5, 0.1]])
SOFT_WEIGHTS = [1, 0.8, 0.2]
BINARY_WEIGHTS = [1, 1, 0]
UNIFORM_WEIGHTS = [1, 1, 1]


class MethodCase:
    def __init__(self, name, images=False, **options):
        torch.manual_seed(0)
        backbone = None
        if images:
            body = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 24 * 24, 5))
            backbone = Backbone("linear", body, Preprocessing(24, [0] * 3, [1] * 3))
        self.network = Network(5, 3, backbone)
        self.method = find_method(name)(Setup(self.network), **options).eval()
        self.method.observe_target(TARGET_PROBS, PROGRESS)
        self.inputs = torch.randn(8, 3, 24, 24) if images else 3 * torch.randn(8, 5)
        self.batch = Batch(self.inputs, torch.tensor(LABELS))
        self.features, self.logits = self.network(self.inputs)
        self.probs = self.logits.softmax(1)

    def compute_cross_entropy(self, class_weights=UNIFORM_WEIGHTS, logits=None):
        probs = self.probs if logits is None else logits.softmax(1)
        return -sum(class_weights[LABELS[i]] * probs[i, LABELS[i]].log() for i in SOURCE) / 4

    def compute_entropy(self):
        return -sum(p * p.log() for i in TARGET for p in self.probs[i]) / 4

    def compute_source_prob(self, fused, row, reverse, k=0):
        x = self.features[row]
        x = x.detach() - reverse * (x - x.detach())
        hidden = (fused.weights[0][k] @ x + fused.biases[0][k]).relu()
        return (fused.weights[1][k] @ hidden + fused.biases[1][k]).sigmoid()[0]

    def compute_domain_bce(self, fused, row, reverse, k=0):
        source_prob = self.compute_source_prob(fused, row, reverse, k)
        return -(source_prob if row in SOURCE else 1 - source_prob).log()

    def compute_adversarial_loss(self, adversary, reverse, source_weights=(1, 1, 1, 1)):
        weights = [*source_weights, 1, 1, 1, 1]
        return sum(weights[i] * self.compute_domain_bce(adversary.fused, i, reverse) for i in ROWS) / 8

    def assert_loss_matches(self, expected):
        actual = self.method.loss(self.batch, PROGRESS)
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
        trained = [parameter for parameter in self.method.parameters() if parameter.requires_grad]
        actual_grads, expected_grads = (
            torch.autograd.grad(loss, trained, materialize_grads=True) for loss in (actual, expected)
        )
        torch.testing.assert_close(actual_grads, expected_grads, rtol=1e-4, atol=2e-6)


def compute_mmd(rows):
    def compute_distance(i, j):
        return (rows[i] - rows[j]).square().sum()

    median = statistics.median_low(compute_distance(i, j).item() for i, j in combinations(ROWS, 2))

    def compute_mean_kernel(pairs):
        values = [
            sum((-compute_distance(i, j) / (median * 2**e)).exp() for e in range(-2, 3)) for i, j in pairs
        ]
        return sum(values) / len(values)

    within = compute_mean_kernel(combinations(SOURCE, 2)) + compute_mean_kernel(combinations(TARGET, 2))
    return within - 2 * compute_mean_kernel(product(SOURCE, TARGET))


def test_source_only_matches_equation():
    case = MethodCase("source_only")
    case.assert_loss_matches(case.compute_cross_entropy())


@pytest.mark.parametrize(("name", "entropy_weight"), [("san", 0.2), ("san_no_entropy", 0)])
def test_unbalanced_san_matches_equation(name, entropy_weight):
    case = MethodCase(name, adversary_weight=0.7, balance_domains=False)
    selective = sum(
        SOFT_WEIGHTS[k]
        * case.probs[i, k].item()
        * case.compute_domain_bce(case.method.adversary, i, 0.7 * RAMP, k)
        for i, k in product(ROWS, range(3))
    )
    case.assert_loss_matches(
        case.compute_cross_entropy() + entropy_weight * RAMP * case.compute_entropy() + selective / 8
    )


def test_balanced_san_matches_equation():
    case = MethodCase("san", adversary_weight=0.7)
    source = {(i, LABELS[i]): SOFT_WEIGHTS[LABELS[i]] for i in SOURCE}
    target = {(i, k): SOFT_WEIGHTS[k] * case.probs[i, k].item() for i, k in product(TARGET, range(3))}
    gain = sum(SOFT_WEIGHTS) ** 2 / sum(weight**2 for weight in SOFT_WEIGHTS)
    selective = sum(
        weight
        / sum(domain.values())
        / 2
        * case.compute_domain_bce(case.method.adversary, i, 0.07 * RAMP / gain, k)
        for domain in (source, target)
        for (i, k), weight in domain.items()
    )
    with_gain = gain * selective - (gain - 1) * selective.detach()
    case.assert_loss_matches(case.compute_cross_entropy() + 0.2 * RAMP * case.compute_entropy() + with_gain)


def test_srl_cautious_selection_keeps_minority_classes():
    gamma = torch.tensor([[0.6, 0.2, 0.1, 0.09, *[0.002] * 5]])
    selected_counts = {}
    for selection in ("cautious", "otsu"):
        method = find_method("srl")(Setup(Network(5, 9)), selection=selection)
        method.observe_target(gamma, PROGRESS)
        selected_counts[selection] = method.class_weights.binary().sum().item()
    assert selected_counts == {"cautious": 4, "otsu": 1}


def test_srl_cautious_selection_keeps_predicted_classes():
    probs = torch.tensor([[0.5, 0.49, 0.005, 0.005]] * 9 + [[0.3, 0.3, 0.39, 0.01]])
    method = find_method("srl")(Setup(Network(5, 4)), selection="cautious")
    method.observe_target(probs, PROGRESS)
    assert method.class_weights.binary().tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(("name", "entropy_weight"), [("dann", 0), ("san_no_selection", 0.2)])
def test_single_discriminator_methods_match_equation(name, entropy_weight):
    case = MethodCase(name, adversary_weight=0.7)
    adversarial = case.compute_adversarial_loss(case.method.adversary, 0.7 * RAMP)
    case.assert_loss_matches(
        case.compute_cross_entropy() + entropy_weight * RAMP * case.compute_entropy() + adversarial
    )


@pytest.mark.parametrize(("weights_from", "weights"), [(0.1, SOFT_WEIGHTS), (0.9, UNIFORM_WEIGHTS)])
def test_pada_matches_equation(weights_from, weights):
    case = MethodCase("pada", adversary_weight=0.7, weights_from=weights_from)
    adversarial = case.compute_adversarial_loss(
        case.method.adversary, 0.7 * RAMP, [weights[k] for k in LABELS]
    )
    case.assert_loss_matches(case.compute_cross_entropy(weights) + adversarial)


def test_iwan_matches_equation():
    case = MethodCase("iwan", adversary_weight=0.7)
    importance = [
        1 - case.compute_source_prob(case.method.importance_discriminator.fused, i, 0).item() for i in SOURCE
    ]
    importance = [weight / statistics.mean(importance) for weight in importance]
    case.assert_loss_matches(
        case.compute_cross_entropy()
        + 0.2 * RAMP * case.compute_entropy()
        + case.compute_adversarial_loss(case.method.importance_discriminator, 0)
        + case.compute_adversarial_loss(case.method.adversary, 0.7 * RAMP, importance)
    )


def test_iwan_weights_have_unit_mean_with_saturated_discriminator():
    case = MethodCase("iwan")
    case.method.importance_discriminator.fused.biases[1].data.fill_(200)
    assert case.method.compute_importance(case.features).mean().item() == pytest.approx(1)


def test_dan_matches_equation():
    case = MethodCase("dan", mmd_weight=0.7)
    case.assert_loss_matches(
        case.compute_cross_entropy() + 0.7 * (compute_mmd(case.features) + compute_mmd(case.logits))
    )


def test_rtn_matches_equation():
    case = MethodCase("rtn", mmd_weight=0.7)
    torch.nn.init.normal_(case.method.residual[2].weight)
    source_logits = case.logits + case.method.residual(case.logits)
    products = [torch.outer(case.features[i], case.logits[i]) for i in ROWS]
    case.assert_loss_matches(
        case.compute_cross_entropy(logits=source_logits)
        + 0.7 * compute_mmd(products)
        + 0.1 * RAMP * case.compute_entropy()
    )


@pytest.mark.parametrize("name", ["dan", "rtn"])
@pytest.mark.parametrize("equal_rows", [7, 8])
def test_mmd_stays_finite_when_distances_are_zero(name, equal_rows):
    case = MethodCase(name)
    case.inputs[:equal_rows] = 1
    loss = case.method.loss(case.batch, PROGRESS)
    loss.backward()
    assert loss.isfinite()
    assert all(parameter.grad.abs().max() < 100 for parameter in case.network.parameters())


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("source_count", "target_count"), [(1, 1), (1, 3), (3, 1)])
def test_loss_and_gradients_are_finite_with_single_row_domain(name, source_count, target_count):
    case = MethodCase(name, images=name == "sspda")
    batch = Batch(case.inputs[: source_count + target_count], torch.tensor(LABELS[:source_count]))
    loss = case.method.train().loss(batch, PROGRESS)
    gradients = torch.autograd.grad(loss, list(case.network.parameters()), materialize_grads=True)
    assert loss.isfinite()
    assert all(gradient.abs().max() < 100 for gradient in gradients)


def test_adda_first_stage_uses_only_source_loss():
    case = MethodCase("adda", source_share=0.9)
    case.assert_loss_matches(case.compute_cross_entropy())


def test_adda_second_stage_trains_target_encoder_with_inverted_labels():
    case = MethodCase("adda", adversary_weight=0.7)
    case.network.neck[0].weight.data *= 2  # Simulates the first stage.
    source = case.network.encode(case.inputs[:4]).detach()
    case.method.loss(case.batch, PROGRESS)
    case.network.neck[0].weight.data += 0.1  # Simulates the second stage.
    target = case.network.encode(case.inputs[4:])

    discriminator = case.method.discriminator
    w0, b0, w1, b1 = (parameter.detach() for parameter in discriminator.parameters())
    encoder_log_likelihood = ((target @ w0.T + b0).relu() @ w1.T + b1).sigmoid().log().mean()
    discriminator_log_likelihood = (
        discriminator(source).sigmoid().log().mean()
        + (1 - discriminator(target.detach()).sigmoid()).log().mean()
    )
    case.assert_loss_matches(-discriminator_log_likelihood - 0.7 * encoder_log_likelihood)


@pytest.mark.parametrize(
    ("images", "options", "weights"),
    [
        (False, {}, BINARY_WEIGHTS),
        (True, {}, BINARY_WEIGHTS),
        (False, {"selection": "soft", "scale_invariant": False}, SOFT_WEIGHTS),
        (False, {"selection": "none"}, UNIFORM_WEIGHTS),
        (False, {"weights_from": 0.9}, UNIFORM_WEIGHTS),
    ],
)
def test_srl_matches_equation(images, options, weights):
    case = MethodCase("srl", images, reconstruction_weight=0.01, difference_weight=500, **options)
    row_weights = [weights[k] for k in LABELS] + [1] * 4
    expected = case.compute_cross_entropy(weights) + 0.2 * RAMP * case.compute_entropy()
    for branch, rows in zip(case.method.branches, (SOURCE, TARGET), strict=True):
        inputs, shared = case.inputs[rows], case.features[rows]
        private = branch.neck(branch.backbone(inputs) if images else inputs)
        reconstruction = branch.decoder(torch.cat([shared, private], 1))
        for i, error in zip(rows, (inputs - reconstruction).flatten(1), strict=True):
            shift = error.sum() ** 2 / len(error) ** 2 if options.get("scale_invariant", True) else 0
            expected += 0.01 * row_weights[i] * (error @ error / len(error) - shift)
            expected += (
                row_weights[i] * case.compute_domain_bce(case.method.adversary.fused, i, 0.1 * RAMP) / 4
            )
        centered = zip(shared - shared.mean(0), private - private.mean(0), strict=True)
        expected += 500 * sum(torch.outer(s / s.norm(), p / p.norm()) for s, p in centered).square().mean()
    case.assert_loss_matches(expected)


def test_srl_builds_no_private_branches_at_zero_weights():
    case = MethodCase("srl", reconstruction_weight=0, difference_weight=0, entropy_weight=0, selection="none")
    assert not case.method.branches
    case.assert_loss_matches(
        case.compute_cross_entropy() + 2 * case.compute_adversarial_loss(case.method.adversary, 0.1 * RAMP)
    )


@pytest.mark.parametrize(("unshuffled_share", "puzzle"), [(0.0, 1), (1.0, 0)])
def test_sspda_matches_equation(unshuffled_share, puzzle):
    case = MethodCase("sspda", images=True, puzzles=1, unshuffled_share=unshuffled_share, jigsaw_weight=0.7)
    tiles = [tile for band in case.inputs[4:].split(8, 2) for tile in band.split(8, 3)]
    permuted_tiles = [tiles[index] for index in case.method.permutations[puzzle]]
    shuffled = torch.cat([torch.cat(permuted_tiles[start : start + 3], 3) for start in (0, 3, 6)], 2)
    assert torch.equal(shuffled, case.inputs[4:]) == (puzzle == 0)
    puzzle_log_likelihood = (
        case.method.puzzle_head(case.network.encode(shuffled)).softmax(1)[:, puzzle].log().mean()
    )
    case.assert_loss_matches(
        case.compute_cross_entropy() + 0.2 * RAMP * case.compute_entropy() - 0.7 * puzzle_log_likelihood
    )


def test_jigsaw_permutations_are_distant_and_preserve_pixels():
    orders = MethodCase("sspda", images=True).method.permutations
    assert min((first != second).sum() for first, second in combinations(orders, 2)) >= 6
    images = torch.arange(100.0).reshape(10, 10).expand(31, 1, 10, 10)
    assert torch.equal(shuffle_tiles(images, orders).flatten(1).sort().values, images.flatten(1))
