"""Interrupt a run with a signal, as a user or a scheduler would."""

import itertools
import signal

import pytest

from pda_fast.exceptions import Interrupted
from pda_fast.training.loop import TrainingLoop
from pda_fast.training.pipeline import RunOptions, run_training

RESUME = RunOptions(resume=True)


def interrupt_at_step(step, domains, output_directory, config, signal_number=signal.SIGINT, options=RESUME):
    """Raises the signal during `step`, counted from the start of this call."""
    counter = itertools.count(1)

    def run_step(self, batch, run_step=TrainingLoop.run_step):
        is_head_warmup = self.config.steps != config.steps
        if not is_head_warmup and next(counter) == step:
            signal.raise_signal(signal_number)
        run_step(self, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingLoop, "run_step", run_step)
        with pytest.raises(Interrupted, match="`resume=True`"):
            run_training(*domains, output_directory, config, options)
