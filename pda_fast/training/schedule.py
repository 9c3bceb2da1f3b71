"""Split the steps into a source-only stage and an adaptation stage, and schedule the target's evaluations."""

from dataclasses import dataclass
from itertools import pairwise

ADAPTATION_EVALUATIONS = 20
SOURCE_STAGE_EVALUATIONS = 4  # These evaluations are used only for the training curves.
# Adapting would reinforce the random pseudo-labels of an untrained encoder.
SOURCE_STAGE_FRACTION = 0.6


@dataclass(frozen=True)
class Schedule:
    """The first `source_steps` of `steps` train on the source alone."""

    steps: int
    source_steps: int

    @classmethod
    def from_steps(cls, steps: int, from_scratch: bool) -> "Schedule":
        """Only an encoder that is trained `from_scratch` has a source stage."""
        return cls(steps, int(SOURCE_STAGE_FRACTION * steps) if from_scratch else 0)

    def get_progress(self, step: int) -> float:
        """Returns 0 to 1 over the adaptation stage, and a negative number before it."""
        return (step - self.source_steps) / max(1, self.steps - self.source_steps)

    def get_step_ranges(self) -> list[range]:
        """Returns a partition of the steps. The target is evaluated after each range."""
        boundaries = {
            *_split_evenly(0, self.source_steps, SOURCE_STAGE_EVALUATIONS),
            *_split_evenly(self.source_steps, self.steps, ADAPTATION_EVALUATIONS),
        }
        return [range(*pair) for pair in pairwise(sorted(boundaries))]


def _split_evenly(start: int, stop: int, part_count: int) -> list[int]:
    return [start + (stop - start) * index // part_count for index in range(part_count + 1)]
