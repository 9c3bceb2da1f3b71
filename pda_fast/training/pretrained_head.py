"""Runs that keep a backbone's own classifier, with or without a source."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize

from pda_fast.data.head_classes import HeadClasses
from pda_fast.data.loaders import BatchLoader
from pda_fast.exceptions import InputError
from pda_fast.models.backbone import load_backbone
from pda_fast.models.encoder import is_custom_name
from pda_fast.training.config import TrainingConfig

SOURCE_FREE_METHODS = ("default", "source_only")  # Every other method trains on source rows.
NORM_SAMPLE_ROWS = 1024


def check_source_free_config(config: TrainingConfig) -> None:
    """Raises `InputError` unless `config` can run without a source."""
    if not config.pretrained_head:
        raise InputError(
            "`source` is missing; pass the labelled data, or `pretrained_head=True` to use the classes of "
            "the backbone's own classifier."
        )
    if config.finetune:
        raise InputError("Fine-tuning needs labelled images; pass a `source`, or keep the backbone frozen.")
    if config.method not in SOURCE_FREE_METHODS:
        raise InputError(
            f"`method` is {config.method}, which trains on source rows; pass a `source`, or choose "
            f"{' or '.join(SOURCE_FREE_METHODS)}."
        )


def read_head_classes(config: TrainingConfig) -> HeadClasses:
    """Returns the classes of the backbone's head: those of its configuration, ImageNet's, or indices."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    name = config.backbone_name
    if is_custom_name(name):
        raise _build_no_head_error(name)
    backbone, classifier = load_backbone(name, pretrained=False, image_size=config.image_size)
    if not isinstance(classifier, nn.Linear):
        raise _build_no_head_error(name)
    class_count = classifier.out_features
    timm_config = getattr(backbone.body, "pretrained_cfg", {})
    names = timm_config.get("label_names")
    if not names and (subset := infer_imagenet_subset({"num_classes": class_count})):
        imagenet_info = ImageNetInfo(subset)
        return HeadClasses(name, imagenet_info.label_names(), list(imagenet_info.label_descriptions()))
    # timm allows a list, or a sparse mapping from index to name.
    labels_by_index = names if isinstance(names, dict) else dict(enumerate(names or ()))
    labels_by_index = {int(index): str(label) for index, label in labels_by_index.items()}
    labels = [labels_by_index.get(index, str(index)) for index in range(class_count)]
    if len(set(labels)) < class_count:  # Classes need distinct labels, so the names become descriptions.
        return HeadClasses(name, list(map(str, range(class_count))), labels)
    descriptions = timm_config.get("label_descriptions")
    return HeadClasses(
        name, labels, [descriptions.get(label, label) for label in labels] if descriptions else ()
    )


def validate_head(classifier: nn.Module | None, name: str, class_count: int) -> nn.Linear:
    """Returns the `classifier` of the backbone `name`, which must be linear with `class_count` outputs."""
    if not isinstance(classifier, nn.Linear):
        raise _build_no_head_error(name)
    if classifier.out_features != class_count:
        raise InputError(
            f"{name}'s head has {classifier.out_features} classes but the source has {class_count}; "
            "`pretrained_head=True` needs a source with exactly the head's classes, or no source."
        )
    return classifier


@torch.no_grad()
def estimate_class_means(head: nn.Linear, target: BatchLoader) -> np.ndarray:
    """Returns one feature row per class [K, D], from the rows of `head` and the features of `target`.

    A trained head's rows align with the centered class means. They are scaled to the target's median norm,
    and clipped at zero if the backbone ends in a ReLU.
    """
    rows = np.random.default_rng(0).permutation(len(target))[:NORM_SAMPLE_ROWS]
    features = torch.cat(list(target.load_rows(rows))).cpu()
    weight = head.weight.cpu().float()
    directions = weight - weight.mean(0)
    if features.min() >= 0:
        directions = directions.relu()
    return (normalize(directions) * features.norm(dim=1).median()).numpy()


@torch.no_grad()
def equalize_row_norms(head: nn.Linear) -> None:
    """Rescales the centered weight rows of `head`, and its biases, in place to their mean norm.

    A row's norm acts as a prior that was fitted to the source. Between similar classes it would decide
    the label of a whole target cluster.
    """
    head.weight -= head.weight.mean(0)
    norms = head.weight.norm(dim=1)
    scales = torch.where(norms > 0, norms.mean() / norms, 1)
    head.weight *= scales[:, None]
    head.bias.copy_((head.bias - head.bias.mean()) * scales)


def _build_no_head_error(name: str) -> InputError:
    return InputError(f"{name} has no single linear classifier to keep; remove `pretrained_head=True`.")
