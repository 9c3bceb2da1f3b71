"""The states and pickles of the loss, SelectiveSGD and ClassWeights that earlier releases stored."""

import pickle
from pathlib import Path

import pytest
import torch

from pda_fast import ClassWeights, SelectiveAdversarialLoss, SelectiveSGD

RELEASED = Path(__file__).parents[1] / "released"
parametrize_releases = pytest.mark.parametrize("release", ["599c3c7", "8e8954e"])


@parametrize_releases
def test_released_states_load_and_give_the_same_step(release):
    saved = torch.load(RELEASED / release / "library.pt")
    adversary = SelectiveAdversarialLoss(16, 6, hidden=(8,), dropout=0.0, balance_domains=False)
    optimizer = SelectiveSGD(adversary)
    class_weights = ClassWeights(6)
    for owner, key in ((adversary, "loss"), (optimizer, "optimiser"), (class_weights, "class_weights")):
        owner.load_state_dict(saved[key])
    adversary(saved["features"], saved["probs"], saved["is_source"], class_weights()).backward()
    optimizer.step()
    torch.testing.assert_close(adversary.state_dict(), saved["loss_after_one_more_step"])


@parametrize_releases
def test_released_pickles_load_and_give_the_same_loss(release):
    saved = torch.load(RELEASED / release / "library.pt")
    objects = pickle.loads((RELEASED / release / "objects.pkl").read_bytes())
    released = (objects["loss"], objects["class_weights"])
    for adversary, class_weights in (released, pickle.loads(pickle.dumps(released))):
        loss = adversary(saved["features"], saved["probs"], saved["is_source"], class_weights())
        assert loss.item() == pytest.approx(objects["loss_value"], rel=1e-6)
        assert vars(adversary).keys() == vars(SelectiveAdversarialLoss(1, 1)).keys()


def test_format_1_optimizer_pickle_resumes():
    """`expected` is the state after two more steps."""
    adversary, optimizer, batch, expected = pickle.loads((RELEASED / "599c3c7/optimizer.pkl").read_bytes())
    for _ in range(2):
        adversary(*batch).backward()
        optimizer.step()
    torch.testing.assert_close(adversary.state_dict(), expected)


@pytest.mark.parametrize(
    "build_owner",
    [
        lambda: SelectiveAdversarialLoss(2, 2),
        lambda: ClassWeights(2),
        lambda: SelectiveSGD(SelectiveAdversarialLoss(2, 2)),
    ],
)
def test_newer_pickle_version_raises(build_owner):
    owner = build_owner()
    state = owner.__getstate__()
    with pytest.raises(ValueError, match="upgrade"):
        owner.__setstate__(state | {"format_version": state["format_version"] + 1})
