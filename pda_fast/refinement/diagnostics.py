"""The verdict and the warnings of a refined run, computed without target labels."""

from dataclasses import dataclass

MIN_FAIR_CONFIDENCE = 0.74
MIN_GOOD_CONFIDENCE = 0.9
MAX_CHANGED_FRACTION = 0.6
MAX_OUTLIER_FRACTION = 0.01


@dataclass(frozen=True)
class Diagnostics:
    """The field names are keys of `trust` in `summary.json`."""

    mean_confidence: float
    views_agree: float  # fraction of the per-transform and network labels that equal the final label
    changed_share: float  # fraction of the source classifiers' labels that adaptation changed
    shift: float  # a typical class's displacement, over its distance to the nearest other class
    wild_share: float  # fraction of target rows that are outliers

    @property
    def verdict(self) -> str:
        """One of "poor", "fair" and "good"."""
        if self.mean_confidence < MIN_FAIR_CONFIDENCE or self.changed_share > MAX_CHANGED_FRACTION:
            return "poor"
        return "fair" if self.mean_confidence < MIN_GOOD_CONFIDENCE else "good"

    def get_warnings(self) -> dict[str, str]:
        """Returns the message of each warning that applies, by its key."""
        messages = {}
        if self.mean_confidence < MIN_FAIR_CONFIDENCE:
            messages["low_confidence"] = (
                f"Many labels may be wrong: the mean confidence is only {self.mean_confidence:.0%}. "
                "Label the first 20 items of to_label.csv, and pass them as `target_annotations`."
            )
        if self.changed_share > MAX_CHANGED_FRACTION:
            messages["disagreement"] = (
                f"Adaptation changed {self.changed_share:.0%} of the source classifiers' labels. "
                "Check that the target's features were computed in the same way as the source's."
            )
        if self.wild_share >= MAX_OUTLIER_FRACTION:
            messages["wild_rows"] = (
                f"{self.wild_share:.0%} of the target's rows are outliers: all zeros, or far larger than the "
                "others. They are flagged unknown. Check for a missing-value code such as -9999."
            )
        return messages
