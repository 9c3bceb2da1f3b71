"""No way of reading a parameter or a gradient gives a stale number."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from pda_fast import SelectiveSGD
from tests.oracle import assert_close, compute_loss_and_grads, create_oracle, parametrize_backends
from tests.selective_sgd.reference_pair import ReferencePair


def alias_through_data(tensor):
    alias = torch.empty(0)
    alias.data = tensor
    return alias


UNINTERCEPTED_READS = {
    "torch.tensor": torch.tensor,
    "as_tensor": lambda tensor: torch.as_tensor(tensor, dtype=torch.float64),
    "TorchScript": lambda tensor: torch.jit.CompilationUnit("def copy(x):\n    return x * 1\n").copy(tensor),
    "DLPack": lambda tensor: from_dlpack(to_dlpack(tensor)),
    "vmap": lambda tensor: torch.vmap(torch.clone)(tensor),
    "data setter": alias_through_data,
}


@parametrize_backends("cpu")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNINTERCEPTED_READS)
def test_unintercepted_read_gives_nan_or_current_values(backend, name):
    read = UNINTERCEPTED_READS[name]
    pair = ReferencePair(backend).step()
    weights = (pair.module.weights[0], pair.oracle.weights[0])
    buffers = (
        pair.optimizer.state[weights[0]]["momentum_buffer"],
        pair.sgd.state[weights[1]]["momentum_buffer"],
    )
    for tensor, expected in (weights, buffers):
        assert pair.step(count=2).has_pending_updates()
        if not (values := read(tensor)).isnan().all():
            assert_close([values], [expected])
        pair.optimizer.flush()
        assert_close([read(tensor)], [expected])
        del values


@parametrize_backends("cpu")
@pytest.mark.parametrize("kind", ["data setter", "DLPack", "storage", "shared memory"])
def test_alias_made_after_flush_stays_current(backend, kind):
    pair = ReferencePair(backend).step(count=2)
    pair.optimizer.flush()
    weight = pair.module.weights[0]
    if kind == "storage":
        storage = weight.untyped_storage()
    elif kind == "shared memory":
        pair.module.share_memory()
    else:
        alias = UNINTERCEPTED_READS[kind](weight)
    assert not pair.step(count=2).has_pending_updates()
    if kind != "shared memory":
        alias = torch.empty(0).set_(storage).view(weight.shape) if kind == "storage" else alias
        assert_close([alias], [pair.oracle.weights[0]])


@parametrize_backends("cpu")
def test_nothing_is_hidden_without_momentum_and_weight_decay(backend):
    pair = ReferencePair(backend, momentum=0, weight_decay=0).step(count=2)
    assert_close([UNINTERCEPTED_READS["as_tensor"](pair.module.weights[0])], [pair.oracle.weights[0]])


@parametrize_backends("cpu")
def test_module_that_shares_parameters_reads_current_values(backend):
    pair = ReferencePair(backend)
    sharing = backend.create_module(num_classes=3)
    sharing.weights = pair.module.weights
    sharing.biases = pair.module.biases
    inputs = backend.create_inputs(sharing)
    pair.step(count=2)
    assert_close(compute_loss_and_grads(sharing, inputs), compute_loss_and_grads(pair.oracle, inputs))
    pair.step(count=2)
    with torch.no_grad():
        expected = create_oracle(pair.oracle).eval().logits(inputs.features)
        assert_close([sharing.eval().logits(inputs.features)], [expected])
    pair.step(count=2)
    second_optimizer = SelectiveSGD(sharing)
    assert_close(second_optimizer.param_groups[0]["params"], pair.oracle.parameters())
    with pytest.raises(RuntimeError, match="no longer owns"):
        pair.optimizer.step()


@parametrize_backends("cpu")
def test_threads_that_read_during_training_do_not_corrupt_parameters(backend, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    pair = ReferencePair(backend, backend.create_module(128, 30, (64,)))
    is_done = threading.Event()

    def read_until_done():
        while not is_done.wait(1e-4):
            assert pair.module.weights[0].sum().isfinite()

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read_until_done) for _ in range(2)]
        try:
            pair.step(count=15)
        finally:
            is_done.set()
    for reader in readers:
        reader.result()
    pair.assert_equal_state()


class GradientReadingWrapper:
    """Skips parameters without a gradient after the inner step, as Lookahead does."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self):
        self.optimizer.step()
        return self.count_gradients()

    def count_gradients(self):
        return sum(parameter.grad is not None for parameter in self.optimizer.param_groups[0]["params"])


@parametrize_backends("cpu")
def test_wrapper_that_reads_gradients_after_step_raises(backend):
    pair = ReferencePair(backend)
    wrapper = GradientReadingWrapper(pair.optimizer)
    pair.compute_loss(pair.module).backward()
    with pytest.raises(RuntimeError, match=r"GradientReadingWrapper reads \.grad after SelectiveSGD"):
        wrapper.step()
    # Other readers get None, and so does the wrapper after zero_grad.
    assert pair.module.weights[0].grad is None
    torch.optim.Adam(pair.module.parameters()).step()
    nn.Sequential(pair.module).zero_grad()
    assert wrapper.count_gradients() == 0


@parametrize_backends("cpu")
def test_step_post_hook_reads_applied_gradient(backend):
    pair = ReferencePair(backend)
    norms = []
    for optimizer in (pair.optimizer, pair.sgd):
        optimizer.register_step_post_hook(
            lambda optimizer, *_: norms.append(optimizer.param_groups[0]["params"][0].grad.norm())
        )
    assert pair.step().module.weights[0].grad is None
    assert_close(norms[:1], norms[1:])


@parametrize_backends("cpu")
def test_foreach_norm_with_dtype(backend):
    pair = ReferencePair(backend)
    norms = []
    for module in (pair.module, pair.oracle):
        pair.compute_loss(module).backward()
        norms.append(torch._foreach_norm([value.grad for value in module.parameters()], 2, torch.float64))
    assert {norm.dtype for norm in norms[0]} == {torch.float64}
    assert_close(*norms)
