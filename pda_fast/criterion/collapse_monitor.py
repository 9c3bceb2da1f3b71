"""Detects a collapse of the target onto too few classes, without synchronizing with the device."""

import warnings
from typing import Any

import torch
from torch import Tensor

CHECK_INTERVAL_STEPS = 10


class CollapseMonitor:
    """Copies two counts to the host asynchronously, and compares them in a later call. It warns once."""

    def __init__(self) -> None:
        self.has_warned = False
        self._host_counts: Tensor | None = None
        self._copy_event: torch.Event | None = None

    def is_check_due(self, step: int) -> bool:
        return step % CHECK_INTERVAL_STEPS == 0 and self._host_counts is None and not self.has_warned

    def start_check(self, class_count: Tensor, min_class_count: Tensor) -> None:
        """Starts to copy the 0-d number of predicted classes, and the minimum expected."""
        counts = torch.stack([class_count.to(min_class_count.dtype), min_class_count])
        self._host_counts = counts.to("cpu", non_blocking=True)
        if not counts.is_cpu:
            self._copy_event = torch.Event(counts.device)
            self._copy_event.record(torch.accelerator.current_stream(counts.device))

    def poll_check(self) -> None:
        """Warns if a started check has finished, and found too few classes."""
        if self._host_counts is None or (self._copy_event is not None and not self._copy_event.query()):
            return
        class_count, min_class_count = self._host_counts.tolist()
        self._host_counts = None
        self._copy_event = None
        if class_count < min_class_count:
            self.has_warned = True
            warnings.warn(
                f"The target has collapsed onto {class_count:.0f} class(es), but it seemed to hold at least "
                f"{min_class_count:.0f} when adaptation began. Unless it does hold so few, raise "
                "`warmup_fraction` or `diversity_weight`, or lower `adversary_weight` or the learning rate.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_host_counts": None, "_copy_event": None}  # An event cannot be pickled.
