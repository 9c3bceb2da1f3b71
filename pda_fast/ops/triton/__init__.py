"""The Triton backend: grouped GEMMs with the gather and the epilogue fused in."""

from importlib.util import find_spec

if find_spec("triton") is None:
    raise ImportError(
        "The GPU backends need Triton, which comes with torch's CUDA builds for Linux. Install it with "
        '`pip install triton`, or use the slower backend="reference".'
    )

from pda_fast.ops.triton.bookkeeping import (
    copy_inputs,
    copy_loss,
    launch_test_kernel,
    prepare_step,
    start_backward,
)
from pda_fast.ops.triton.fused_pass import compute_logits, run_pass
from pda_fast.ops.triton.gradients import apply_update, compute_square_sums, store_gradients
from pda_fast.ops.triton.launching import get_replay_key
from pda_fast.ops.triton.pair_plan import plan_pairs

__all__ = [
    "apply_update",
    "compute_logits",
    "compute_square_sums",
    "copy_inputs",
    "copy_loss",
    "get_replay_key",
    "launch_test_kernel",
    "plan_pairs",
    "prepare_step",
    "run_pass",
    "start_backward",
    "store_gradients",
]

LOGIT_CHUNK_BYTES = 2**27  # Only networks of several hidden layers store any activations.
