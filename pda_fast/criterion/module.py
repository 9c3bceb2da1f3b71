"""The public criterion: its arguments, the differentiable terms, and its stored state."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pda_fast.criterion import inputs
from pda_fast.criterion.running_statistics import compute_shared_mask
from pda_fast.criterion.state import AdaptationState, update_state_op
from pda_fast.criterion.terms import compute_agreement, compute_diversity
from pda_fast.storage.versioning import VERSION_KEY, add_version, validate_state
from pda_fast.utils.torch_internals import assert_tensor

FORMAT_VERSION = 1  # Format version of `state_dict()` and of pickles.


class CriterionStats(NamedTuple):
    """Detached 0-d tensors. The four weighted terms add up to the loss."""

    cross_entropy: Tensor
    agreement: Tensor
    diversity: Tensor
    adversary: Tensor
    discriminator_accuracy: Tensor  # The accuracy is 0.5 during the warm-up and for aligned domains.


class PartialAdaptationLoss(nn.Module):
    """The whole objective for a labeled source and an unlabeled target with some of its classes.

    It adds self-training and a class-matched domain adversary to the source's cross-entropy. It trains its
    own discriminators inside each call, so `parameters()` is empty. Its state follows the inputs' device.

    Parameters
    ----------
    in_features, num_classes
        D, the width of the features that the classifier reads, and K, the number of source classes.
    total_steps
        The number of calls in training. With gradient accumulation, count every call.
    warmup_fraction
        The fraction of `total_steps` before self-training starts. In it the adversary only aligns the means.
    cross_entropy_weight
        0 leaves the cross-entropy out, for a loop that adds its own.
    agreement_weight, diversity_weight, adversary_weight
        Multiply the other terms' schedules. 0 disables a term.
    class_wise_fraction
        The class-wise discriminators' part of the adversary. The rest is one discriminator for all classes.
    backend
        As for `SelectiveAdversarialLoss`.

    Attributes
    ----------
    last_stats
        The last training call's weighted terms `cross_entropy`, `agreement`, `diversity` and `adversary`,
        and `discriminator_accuracy`, as 0-d tensors. None before the first.
    """

    _state: AdaptationState

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        total_steps: int,
        *,
        warmup_fraction: float = 0.3,
        cross_entropy_weight: float = 1.0,
        agreement_weight: float = 1.0,
        diversity_weight: float = 1.0,
        adversary_weight: float = 0.4,
        class_wise_fraction: float = 0.5,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.in_features = inputs.validate_count("in_features", in_features)
        self.num_classes = inputs.validate_count("num_classes", num_classes)
        self.cross_entropy_weight = inputs.validate_weight("cross_entropy_weight", cross_entropy_weight)
        self.agreement_weight = inputs.validate_weight("agreement_weight", agreement_weight)
        self.diversity_weight = inputs.validate_weight("diversity_weight", diversity_weight)
        self.adversary_weight = inputs.validate_weight("adversary_weight", adversary_weight)
        self.last_stats: CriterionStats | None = None
        total_steps = inputs.validate_count("total_steps", total_steps)
        warmup_steps = int(inputs.validate_weight("warmup_fraction", warmup_fraction, 1) * total_steps)
        class_wise_fraction = inputs.validate_weight("class_wise_fraction", class_wise_fraction, 1)
        with torch.device("cpu"):
            state = AdaptationState(
                self.in_features, self.num_classes, total_steps, warmup_steps, class_wise_fraction, backend
            )
        # `_state` is no submodule, so a parent does not cast it to 16 bits and DDP does not broadcast it.
        vars(self)["_state"] = state

    def forward(
        self,
        source_features: Tensor,
        source_logits: Tensor,
        source_labels: Tensor,
        target_features: Tensor,
        target_logits: Tensor,
    ) -> Tensor:
        """Returns the 0-d loss, and takes one step of its own state.

        In evaluation mode or without gradients it changes nothing, and returns the cross-entropy term alone.
        A batch with a NaN or an infinite feature gives NaN, and changes nothing but `step_count`.

        Parameters
        ----------
        source_features, target_features
            [n, D, ...] and [m, D, ...]. With logits [n, K], a feature map is averaged over its positions.
        source_logits, target_logits
            [n, K] and [m, K], or with the features' positions, each of which then counts as a row.
        source_labels
            Class indices [n], or with the logits' positions. Negative ones are ignored.
        """
        shape = (self.in_features, self.num_classes)
        source, flat_source_logits = inputs.flatten_domain("source", source_features, source_logits, *shape)
        target, target_logits = inputs.flatten_domain("target", target_features, target_logits, *shape)
        labels = inputs.flatten_labels(source_labels, source_logits)
        assert_tensor(
            (labels < self.num_classes).all(),
            f"`source_labels` has an index of {self.num_classes} or more; pass indices below `num_classes`.",
        )
        with torch.autocast(target.device.type, enabled=False):
            cross_entropy = self._compute_cross_entropy(flat_source_logits, labels)
            if not (self.training and torch.is_grad_enabled()):
                return cross_entropy
            terms, accuracy = self._compute_target_terms(source, labels, target, target_logits.float())
        agreement, diversity, adversary = terms.detach()
        self.last_stats = CriterionStats(cross_entropy.detach(), agreement, diversity, adversary, accuracy)
        return cross_entropy + terms.sum()

    def _compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss_sum = functional.cross_entropy(logits, labels.clamp(min=-1), ignore_index=-1, reduction="sum")
        return self.cross_entropy_weight * loss_sum / (labels >= 0).sum().clamp(min=1)

    def _compute_target_terms(
        self, source: Tensor, labels: Tensor, target: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Updates the state. Returns the three weighted terms, and the discriminators' accuracy."""
        target = inputs.normalize_features(target)
        batch = (inputs.normalize_features(source.detach()), labels, target.detach(), logits.detach())
        if torch.compiler.is_compiling():
            pseudo_labels, target_grad, scalars = update_state_op(self._state.key, *batch)
        else:
            pseudo_labels, target_grad, scalars = self._state.update(*batch)
        agreement_ramp, diversity_ramp, adversary_loss, accuracy = scalars
        # `surrogate` is 0, and its gradient is the discriminators' reversed gradient.
        surrogate = ((target - target.detach()) * target_grad).sum()
        if not len(target):  # The terms' means are undefined, but DDP needs the outputs in the graph.
            return (surrogate + logits.sum()).expand(3), accuracy
        terms = [
            agreement_ramp * self.agreement_weight * (1 - compute_agreement(logits, pseudo_labels)),
            diversity_ramp * self.diversity_weight * (1 - compute_diversity(logits)),
            self.adversary_weight * (adversary_loss + surrogate),
        ]
        return torch.stack(terms), accuracy

    @property
    def total_steps(self) -> int:
        return self._state.total_steps

    @property
    def step_count(self) -> int:
        """The training calls so far. Beyond `total_steps`, the terms keep their final weights."""
        return self._state.step

    @property
    def class_weights(self) -> Tensor:
        """γ, [K]: the estimated fraction of the target in each class."""
        return self._state.statistics.class_weights.clone()

    @property
    def shared_classes(self) -> list[int]:
        """The classes estimated to be in the target. Reading it synchronizes with the device."""
        return compute_shared_mask(self.class_weights).nonzero()[:, 0].tolist()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, total_steps={self.total_steps}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Applies the device change of `fn` to the state, but not its dtype change."""
        device = fn(torch.empty(0, device=self._state.device)).device
        if device.type != "meta":
            self._state.move_to(device)
        return self

    def _get_stored_tensors(self) -> dict[str, Tensor]:
        scalars = {VERSION_KEY: FORMAT_VERSION, "step": self._state.step, "seed": self._state.seed}
        tensors = {name: torch.tensor(value, device="cpu") for name, value in scalars.items()}
        return tensors | self._state.get_stored_tensors()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._get_stored_tensors().items():
            destination[prefix + name] = tensor.detach().clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads all of the state or none of it, since its parts are only valid together."""
        saved_tensors = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        validate_state(self, saved_tensors, FORMAT_VERSION)
        current_tensors = self._get_stored_tensors()
        missing_names = [prefix + name for name in current_tensors if name not in saved_tensors]
        mismatches = [
            f"{prefix}{name} has shape {tuple(saved_tensors[name].shape)}, but this criterion's has shape "
            f"{tuple(tensor.shape)}; pass the `in_features` and `num_classes` that it was saved with."
            for name, tensor in current_tensors.items()
            if name in saved_tensors and saved_tensors[name].shape != tensor.shape
        ]
        missing_keys += missing_names
        unexpected_keys += [prefix + name for name in saved_tensors if name not in current_tensors]
        error_msgs += mismatches
        if missing_names or mismatches:
            return
        with torch.no_grad():
            for name, tensor in current_tensors.items():
                tensor.copy_(saved_tensors[name])
        self._state.step = int(saved_tensors["step"])
        self._state.seed = int(saved_tensors["seed"])

    def __getstate__(self) -> dict[str, Any]:
        return add_version(super().__getstate__(), FORMAT_VERSION)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(validate_state(self, state, FORMAT_VERSION))
