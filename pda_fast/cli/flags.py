"""Translates the parameter names in the library's messages to command-line flags."""

import logging

from pda_fast.exceptions import rename_parameters

_VALUE_PARAMETERS = (
    "backbone batch_size checkpoint_every device finetune_blocks id_column image_size label_column "
    "learning_rate method pairs_per_sample precision root seed source steps target target_root task workers"
)
_BOOLEAN_PARAMETERS = (
    "all_classes compile finetune header overwrite pretrained_head refine resume skip_broken tensorboard"
)
FLAGS = {
    **{name: "--" + name.replace("_", "-") for name in _VALUE_PARAMETERS.split()},
    **{f"{name}=True": "--" + name.replace("_", "-") for name in _BOOLEAN_PARAMETERS.split()},
    "feature_columns": "--feature-column",
    "header=False": "--no-header",
    "ignored_columns": "--ignore-column",
    "method_options": "--option",
    "output_directory": "--out",
    "pretrained=False": "--no-pretrained",
    "target_annotations": "--labelled-target",
}


def format_flags(message: object) -> str:
    """Returns the text of `message`, with each backticked parameter written as its flag."""
    return rename_parameters(str(message), FLAGS)


class FlagFormatter(logging.Formatter):
    """Applies `format_flags` to log records."""

    def format(self, record: logging.LogRecord) -> str:
        return format_flags(super().format(record))
