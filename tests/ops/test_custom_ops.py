"""The custom ops under opcheck and torch.compile."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pda_fast import SelectiveSGD
from tests.oracle import (
    HAS_GPU,
    LossInputs,
    assert_close,
    compute_loss_and_grads,
    compute_relative_error,
    create_oracle,
    parametrize_backends,
)
from tests.selective_sgd.reference_pair import ReferencePair


@pytest.fixture(autouse=True)
def reset_compiler():
    from torch._inductor import config

    torch.compiler.reset()
    with config.patch(fallback_random=True):  # The same seed as in eager mode.
        yield


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pda_fast":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


@parametrize_backends("cpu")
@pytest.mark.parametrize(("hidden", "pairs_per_sample"), [((), None), ((6, 5), None), ((6,), 2)])
def test_opcheck(backend, hidden, pairs_per_sample):
    module = backend.create_module(hidden=hidden, pairs_per_sample=pairs_per_sample)
    with Recorder() as recorder:
        module(*backend.create_inputs(module)).backward()
    forward, backward = recorder.calls
    assert recorder.calls[forward][0].requires_grad
    torch.library.opcheck(forward, recorder.calls[forward])
    torch.library.opcheck(backward, tree_map_only(torch.Tensor, torch.detach, recorder.calls[backward]))


@parametrize_backends("cpu", "triton", "cuda", "reference")
def test_fullgraph_matches_oracle(backend):
    module = backend.create_module(num_classes=3)
    inputs = backend.create_inputs(module)
    compiled = torch.compile(
        module, fullgraph=True, backend="inductor" if backend.name == "cpu" or HAS_GPU else "aot_eager"
    )
    assert_close(
        compute_loss_and_grads(compiled, inputs, reverse=0.3),
        compute_loss_and_grads(create_oracle(module), inputs, reverse=0.3),
    )
    assert module.last_stats.total_weight > 0


@parametrize_backends("cpu")
def test_changing_row_count_and_reverse_does_not_recompile(backend):
    module = backend.create_module(pairs_per_sample=2)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for step in range(7):
        inputs = backend.create_inputs(module, rows=10 + step)
        with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
            actual = compute_loss_and_grads(compiled, inputs, reverse=0.1 + step / 10)
        assert_close(actual, compute_loss_and_grads(create_oracle(module), inputs, reverse=0.1 + step / 10))


@parametrize_backends("cpu")
def test_two_compiled_calls_draw_different_dropout_masks(backend):
    module = backend.create_module()
    call_twice = torch.compile(lambda *inputs: (module(*inputs), module(*inputs)), fullgraph=True)
    first, second = call_twice(*backend.create_inputs(module))
    assert first != second


@parametrize_backends("cpu")
def test_selective_sgd_under_compile(backend):
    module = backend.create_module(pairs_per_sample=2)
    oracle = create_oracle(module)
    compiled = torch.compile(module, fullgraph=True)
    compiled.register_forward_hook(lambda *_: module.flush())  # Changes the strides before backward.
    optimizers = (
        SelectiveSGD(compiled, 0.5, 0.9, 0.01),
        torch.optim.SGD(oracle.parameters(), 0.5, 0.9, weight_decay=0.01),
    )
    for step in range(5):
        for variant, optimizer in zip((compiled, oracle), optimizers, strict=True):
            torch.manual_seed(step)
            optimizer.zero_grad()
            for batch_index in range(2):
                variant(
                    *backend.create_inputs(module, seed=2 * step + batch_index), torch.eye(4)[step % 4]
                ).backward()
            optimizer.step()
    assert compute_relative_error(module._lazy_state.stored[0], oracle.weights[0]) > 1e-3
    assert_close(module.parameters(), oracle.parameters())


@parametrize_backends("cpu")
@pytest.mark.parametrize("features_require_grad", [False, True])
def test_compiled_gradient_is_deferred_and_matches_eager(backend, features_require_grad):
    pair = ReferencePair(backend, backend.create_module(num_classes=3, dropout=0))

    def sum_two_calls(module, features, *rest):
        return module(features, *rest) + 0.5 * module(2 * features, *rest)

    compiled = torch.compile(sum_two_calls, fullgraph=True, backend="aot_eager")

    def run_backward(module):
        loss = compiled if module is pair.module else sum_two_calls
        features, *rest = (
            *backend.create_inputs(module, seed=pair.step_count),
            torch.eye(3)[pair.step_count % 3],
        )
        if features_require_grad:
            torch.autograd.grad(loss(module, features, *rest), features)
        features.requires_grad_(features_require_grad)
        loss(module, features, *rest).backward(inputs=list(module.parameters()))
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01)

    assert pair.step(run_backward, count=4).has_pending_updates()
    pair.assert_equal_state()


@parametrize_backends("cpu")
def test_compiled_function_steps_and_reads_parameters(backend):
    pair = ReferencePair(backend).step(count=2)

    def step_and_read(optimizer, parameter):
        optimizer.step()
        return 2 * parameter

    compiled = torch.compile(step_and_read, backend="aot_eager")
    for _ in range(2):
        for module, optimizer in ((pair.module, pair.optimizer), (pair.oracle, pair.sgd)):
            optimizer.zero_grad()
            pair.compute_loss(module).backward()
        read = compiled(pair.optimizer, pair.module.weights[0])
        assert_close([read], [step_and_read(pair.sgd, pair.oracle.weights[0])])


@parametrize_backends("cpu")
def test_feature_maps_labels_and_gain_compile_to_one_graph(backend):
    module = backend.create_module()
    is_source = torch.tensor([True, False, True])
    inputs = LossInputs(torch.randn(3, 9, 5), torch.rand(3, 4, 5), is_source)
    options = {"labels": torch.randint(4, (2, 5)), "gain": torch.tensor(3.0)}
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(
        compute_loss_and_grads(compiled, inputs, **options),
        compute_loss_and_grads(create_oracle(module), inputs, **options),
    )


@parametrize_backends("cpu")
@pytest.mark.filterwarnings("error")
def test_compiled_whole_step_defers_and_matches_sgd(backend):
    pair = ReferencePair(backend, backend.create_module(num_classes=3, dropout=0))

    def run_step(module, optimizer, *inputs):
        optimizer.zero_grad()
        module(*inputs).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01)
        optimizer.step()
        module.zero_grad()

    compiled = torch.compile(run_step, backend="aot_eager")
    for step in range(5):
        inputs = (*backend.create_inputs(pair.module, seed=step), torch.eye(3)[step % 3])
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            compiled(pair.module, pair.optimizer, *inputs)
        run_step(pair.oracle, pair.sgd, *inputs)
    assert pair.has_pending_updates()
    pair.assert_equal_state()


@parametrize_backends("cpu")
def test_fullgraph_read_of_lazy_parameters_matches_sgd(backend):
    pair = ReferencePair(backend, backend.create_module(num_classes=3, dropout=0)).step(count=2)
    inputs = backend.create_inputs(pair.module)

    def compute_loss(module):
        return module(*inputs) + module.logits(inputs.features).mean() + module.weights[0].square().mean()

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    pair.step(
        lambda module: (compiled if module is pair.module else compute_loss)(module).backward(), count=2
    )
    pair.step(count=2).assert_equal_state()
