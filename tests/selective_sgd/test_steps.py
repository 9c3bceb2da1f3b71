import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from pda_fast import SelectiveSGD
from pda_fast.ops import execution_plan
from tests.oracle import (
    CPU_VARIANTS,
    HAS_GPU,
    assert_close,
    compute_relative_error,
    parametrize_backends,
    rehearse_without_gpu,
)
from tests.selective_sgd.reference_pair import ReferencePair

BACKENDS = ("cpu", "triton", "cuda", "reference")


@parametrize_backends(*BACKENDS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"nesterov": True}, {"momentum": 0}, {"weight_decay": 0}, {"max_grad_norm": 0.01}],
    ids=str,
)
def test_matches_sgd_with_lr_scheduler(backend, settings):
    pair = ReferencePair(backend, **settings)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(owner, 0.8) for owner in (pair.optimizer, pair.sgd)]
    for _ in range(4 if backend.is_emulated else 20):
        pair.step()
        for schedule in schedules:
            schedule.step()
    assert pair.module.weights[0].grad is None
    assert pair.has_pending_updates() == (backend.name != "reference") or "weight_decay" in settings
    pair.assert_equal_state()


@parametrize_backends(*CPU_VARIANTS)
@pytest.mark.parametrize("pairs_per_sample", [None, 2])
@pytest.mark.parametrize(("classes", "hidden"), [(300, ()), (7, (140,)), (4, (70, 270))])
def test_matches_sgd_on_wide_layers(backend, pairs_per_sample, classes, hidden):
    pair = ReferencePair(
        backend, backend.create_module(150, classes, hidden, pairs_per_sample=pairs_per_sample), 1e-3
    )
    for rows in (3, 80, 20, 80, 5):
        pair.step(lambda module, rows=rows: pair.compute_loss(module, rows=rows).backward())
    pair.assert_equal_state()


@parametrize_backends("cpu")
def test_matches_sgd_with_changing_momentum(backend):
    pair = ReferencePair(backend, momentum=0)
    for momentum in (0, 0.5, 0.9, 0, 0.8):
        pair.optimizer.param_groups[0]["momentum"] = pair.sgd.param_groups[0]["momentum"] = momentum
        pair.step(count=2)
    pair.assert_equal_state()


@parametrize_backends("cpu", "triton", "cuda")
@pytest.mark.parametrize("recomputed", [False, True])
def test_gradient_accumulation_matches_sgd(backend, recomputed, monkeypatch):
    if recomputed:
        monkeypatch.setattr(
            execution_plan, "MAX_SAVED_FACTOR_BYTES", 1700
        )  # The first batch fits, and the others do not.
        monkeypatch.setattr(execution_plan, "MAX_CHUNK_FACTOR_BYTES", 1)

    def accumulate_gradients(module):
        (0.5 * pair.compute_loss(module, rows=2)).backward()
        (pair.compute_loss(module, 1) - 1.5 * pair.compute_loss(module, 3)).backward()

    pair = ReferencePair(backend, max_grad_norm=0.01)
    pair.step(accumulate_gradients, count=2 if backend.is_emulated else 5).assert_equal_state()


@parametrize_backends("triton")
@pytest.mark.parametrize("autocast_flags", [(True, True), (True, False), (False, True)], ids=str)
def test_gradient_accumulation_under_autocast(backend, autocast_flags):
    """bfloat16 factors are stored premultiplied by the logit gradients."""
    pair = ReferencePair(backend, backend.create_module(num_classes=3, dropout=0), lr=0.1)

    def accumulate_gradients(module):
        for batch_index, (use_autocast, scale) in enumerate(zip(autocast_flags, (0.5, -1.5), strict=True)):
            with torch.autocast(backend.device, torch.bfloat16, enabled=use_autocast):
                (scale * pair.compute_loss(module, 3 * batch_index, rows=20)).backward()

    pair.optimizer.param_groups[0]["weight_decay"] = pair.sgd.param_groups[0]["weight_decay"] = 0
    pair.step(accumulate_gradients, count=2).optimizer.flush()
    actual, expected = (
        [entry["momentum_buffer"] for entry in owner.state.values()] for owner in (pair.optimizer, pair.sgd)
    )
    assert_close(actual, expected, tolerance=0.02)


@parametrize_backends("cpu")
def test_class_idle_for_100000_steps_matches_sgd(backend):
    """The idle classes only decay, so torch.optim.SGD can run them in float64 with zero gradients."""
    pair = ReferencePair(backend, lr=0.01, weight_decay=5e-4).step(count=3)
    module = pair.module
    oracle = pair.oracle
    inputs = backend.create_inputs(module, rows=2)
    gamma = torch.tensor([1.0, 0, 0])
    loss = module(*inputs, gamma)
    loss.backward()
    gradients = {parameter: parameter.grad for parameter in module.parameters()}
    pair.sgd.zero_grad(set_to_none=False)
    for _ in range(100_000):
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        pair.optimizer.step()
        pair.sgd.step()
    assert_close([p[1:] for p in module.parameters()], [p[1:] for p in oracle.parameters()], tolerance=1e-6)


@parametrize_backends("cpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_error_is_at_most_twice_sgd_error(backend, dtype):
    module = backend.create_module(40, 3, (30,)).to(dtype)
    # Keeps every preactivation far from 0, where rounding would decide the ReLU.
    module.biases[0].data.copy_(4 * (-1) ** torch.arange(30))
    baseline = copy.deepcopy(module)
    pair = ReferencePair(backend, module)
    optimizer = torch.optim.SGD(baseline.parameters(), 0.5, 0.9, weight_decay=0.05)
    for _ in range(6):
        optimizer.zero_grad()
        pair.compute_loss(baseline).backward()
        optimizer.step()
        pair.step()
    exact = pair.oracle.weights[0]
    assert compute_relative_error(module.weights[0], exact) <= 2 * compute_relative_error(
        baseline.weights[0], exact
    )


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@parametrize_backends(*BACKENDS)
def test_save_and_resume(backend):
    pair = ReferencePair(backend).step(count=2)
    state = save_and_load((pair.module.state_dict(), pair.optimizer.state_dict()))
    resumed = ReferencePair(backend, lr=9.0, momentum=0.1).step()
    resumed.module.load_state_dict(state[0])
    resumed.optimizer.load_state_dict(state[1])
    pair.module, pair.optimizer = resumed.module, resumed.optimizer
    pair.step(count=2).assert_equal_state()


@parametrize_backends("cpu")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_module_and_optimizer_can_be_copied_together(backend, clone):
    pair = ReferencePair(backend).step(count=2)
    pair.module, pair.optimizer = clone((pair.module, pair.optimizer))
    pair.step(count=2).assert_equal_state()


@parametrize_backends("cpu")
def test_incompatible_state_raises(backend):
    pair = ReferencePair(backend).step()
    with pytest.raises(ValueError, match="state of a SelectiveSGD"):
        pair.optimizer.load_state_dict(torch.optim.Adam(pair.oracle.parameters()).state_dict())
    with pytest.raises(ValueError, match="momentum_buffer 0 has shape"):
        pair.optimizer.load_state_dict(
            ReferencePair(backend, backend.create_module(5, 3)).optimizer.state_dict()
        )


@parametrize_backends("cpu")
@pytest.mark.parametrize(
    "read",
    [
        lambda module: [module.weights[0]],
        lambda module: [module.biases[0]],
        lambda module: module.state_dict().values(),
        lambda module: [module.eval().logits(torch.ones(1, 9))],
        lambda module: copy.deepcopy(module).parameters(),
        lambda module: pickle.loads(pickle.dumps(module)).parameters(),
        lambda module: nn.Sequential(module).parameters(),
        lambda module: nn.Sequential(module).state_dict().values(),
        lambda module: nn.Sequential(module).double()[0].parameters(),
    ],
)
def test_reads_return_current_values(backend, read):
    pair = ReferencePair(backend).step(count=4)
    assert pair.has_pending_updates()
    assert_close(read(pair.module), read(pair.oracle))


@parametrize_backends("cpu")
def test_averaged_model_gets_current_weights(backend):
    pair = ReferencePair(backend)
    parents = [nn.Sequential(module) for module in (pair.module, pair.oracle)]
    averages = [AveragedModel(parent) for parent in parents]
    for _ in range(4):
        pair.step()
        for average, parent in zip(averages, parents, strict=True):
            average.update_parameters(parent)
    assert_close(averages[0].parameters(), averages[1].parameters())


@parametrize_backends(*BACKENDS)
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_grad_scaler_unscales_clips_and_skips_overflows(backend, unscale_first):
    pair = ReferencePair(backend, max_grad_norm=0.01 if unscale_first else None)
    scaler = torch.amp.GradScaler(backend.device)
    for multiplier in (1, torch.inf, 1, torch.nan, 1):
        pair.module.zero_grad()
        scaler.scale(pair.compute_loss(pair.module) * multiplier).backward()
        if unscale_first:
            scaler.unscale_(pair.optimizer)
        scaler.step(pair.optimizer)
        scaler.update()
        if multiplier == 1:
            pair.sgd.zero_grad()
            pair.compute_loss(pair.oracle).backward()
            nn.utils.clip_grad_norm_(pair.oracle.parameters(), pair.max_grad_norm or torch.inf)
            pair.sgd.step()
        pair.step_count += 1
    assert scaler.get_scale() == 2**14
    pair.assert_equal_state()


@parametrize_backends("cpu")
def test_grad_scaler_skips_step_on_nan_features(backend):
    pair = ReferencePair(backend).step()
    scaler = torch.amp.GradScaler("cpu")
    features, *rest = backend.create_inputs(pair.module)
    scaler.scale(pair.module(features * torch.nan, *rest)).backward()
    scaler.step(pair.optimizer)
    pair.assert_equal_state()


@parametrize_backends("cpu")
@pytest.mark.parametrize(
    "variant",
    [
        "grad of features",
        "discarded",
        "checkpoints",
        "saved copies",
        "flush between",
        "inputs reused",
        "logits too",
        "frozen",
    ],
)
def test_only_accumulated_gradients_are_applied(backend, variant):
    def run_backward(module):
        features, *rest = backend.create_inputs(module, seed=pair.step_count)
        loss = pair.compute_loss(module)
        if variant == "grad of features":
            torch.autograd.grad(module(features, *rest), features)
        elif variant == "discarded":
            module(features, *rest).backward()
            nn.Sequential(module).zero_grad()
        elif variant == "checkpoints":
            loss = checkpoint(module, features, *rest, use_reentrant=True) + loss
            loss = loss + checkpoint(module, features, *rest, use_reentrant=False) + module(features, *rest)
        elif variant == "saved copies":
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
                loss = pair.compute_loss(module)
        elif variant == "flush between":
            module.state_dict()
        elif variant == "inputs reused":
            module(features, *rest).backward()
            features.detach().zero_()
        elif variant == "logits too":
            module.eval()
            loss = loss + module.logits(features).square().mean()
            module.train()
        loss.backward()

    pair = ReferencePair(backend).step(count=2)
    for module in (pair.module, pair.oracle):
        module.biases[0].requires_grad_(variant != "frozen")
    pair.step(run_backward, count=3).assert_equal_state()


@parametrize_backends("cpu")
def test_steps_do_not_leak_tensors(backend):
    def count_tensors_after(steps):
        for _ in range(steps):
            inputs = backend.create_inputs(pair.module)
            torch.autograd.grad(pair.module(*inputs), inputs.features)
            pair.step()
        gc.collect()
        return sum(type(owner) is torch.Tensor for owner in gc.get_objects())

    pair = ReferencePair(backend)
    assert count_tensors_after(3) == count_tensors_after(30)


@parametrize_backends("cpu")
def test_step_without_gradient_is_no_op(backend):
    ReferencePair(backend).step(count=2).step(lambda module: None).assert_equal_state()


@parametrize_backends("cpu")
def test_step_between_forward_and_backward_raises(backend):
    pair = ReferencePair(backend)
    stale = pair.compute_loss(pair.module)
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@parametrize_backends("cpu")
def test_release_restores_plain_parameters_and_dense_gradients(backend):
    pair = ReferencePair(backend).step(count=2)
    pair.optimizer.release()
    pair.compute_loss(pair.module).backward()
    assert {(type(owner), type(owner.grad)) for owner in pair.module.parameters()} == {
        (nn.Parameter, torch.Tensor)
    }
    pair.assert_equal_state()
    with pytest.raises(RuntimeError, match="no longer owns"):
        pair.optimizer.step()


@parametrize_backends("cpu")
def test_deleting_optimizer_flushes_updates(backend):
    pair = ReferencePair(backend).step(count=2)
    stored = pair.optimizer.param_groups[0]["params"][0]
    del pair.optimizer
    assert_close([stored], [pair.oracle.weights[0]])


def capture_step(run_step, stream):
    """Returns a function that replays `run_step` and returns its result. Without a GPU, it calls it."""
    if not HAS_GPU:
        return run_step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        result = run_step()
    return lambda: graph.replay() or result


def warm_up(run_step):
    """Calls `run_step` on a side stream, as a capture requires, and returns that stream."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    stream.synchronize()
    return stream


@rehearse_without_gpu
@parametrize_backends(*(["triton", "cuda"] if HAS_GPU else ["cpu"]))
def test_sampled_step_replays_in_cuda_graph(backend):
    # pairs_per_sample is large enough that every pair is selected.
    module = backend.create_module(40, 6, (24,), dropout=0, pairs_per_sample=10**5)
    pair = ReferencePair(backend, module)
    inputs = backend.create_inputs(module, sharpness=0.5)
    lr = torch.tensor(0.5, device=backend.device)
    reverse = torch.tensor(1.0, device=backend.device)
    gamma = torch.ones(6, device=backend.device)
    pair.optimizer.param_groups[0]["lr"] = lr

    def run_step(owner=module, optimizer=pair.optimizer):
        optimizer.zero_grad()
        features = inputs.features.detach().requires_grad_()
        owner(features, *inputs[1:], gamma, reverse).backward()
        optimizer.step()
        return features.grad

    stream = warm_up(run_step)
    run_step(pair.oracle, pair.sgd)
    replay = capture_step(run_step, stream)
    for index in range(4):
        pair.sgd.param_groups[0]["lr"] = lr.fill_(0.5**index).item()
        reverse.fill_(index + 0.5)
        gamma.copy_(torch.arange(6) % 2 == index % 2)
        assert_close([replay()], [run_step(pair.oracle, pair.sgd)])
        if index % 2:
            pair.assert_equal_state()


@parametrize_backends("cpu", "reference")
@pytest.mark.parametrize("name", ["lr", "momentum", "weight_decay"])
def test_tensor_hyperparameter_is_reread(backend, name):
    pair = ReferencePair(backend)
    pair.optimizer.param_groups[0][name] = tensor = torch.tensor(0.0)
    for value in (0.5, 0.125, 0.0, 0.25):
        tensor.fill_(value)
        pair.sgd.param_groups[0][name] = value
        pair.step(count=2)
    pair.assert_equal_state()


@parametrize_backends("cpu")
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_stored_tensors_restore_on_reference_backend(backend, momentum):
    pair = ReferencePair(backend, momentum=momentum).step(count=4)
    saved = pair.optimizer.get_stored_tensors()
    pair.module = backend._replace(name="reference").create_module(num_classes=3)
    _previous_optimizer = pair.optimizer  # Deleting it would flush `saved`.
    pair.optimizer = SelectiveSGD(pair.module, 0.5, momentum, 0.05)
    for name, tensor in pair.optimizer.get_stored_tensors().items():
        tensor.copy_(saved[name])
    pair.step().assert_equal_state()


@rehearse_without_gpu
@parametrize_backends("triton" if HAS_GPU else "cpu")
def test_momentum_change_after_capture_leaves_graph_valid(backend):
    pair = ReferencePair(backend, backend.create_module(num_classes=3, dropout=0))
    features, *others = backend.create_inputs(pair.module)
    gamma = torch.eye(3, device=backend.device)[0]

    def run_step(owner=pair.module, optimizer=pair.optimizer):
        optimizer.zero_grad()
        owner(features.detach(), *others, gamma).backward()
        optimizer.step()

    stream = warm_up(run_step)
    replay = capture_step(run_step, stream)
    captured_table = weakref.ref(pair.optimizer._table)
    for momentum in (0.5, 0.9):
        pair.optimizer.param_groups[0]["momentum"] = momentum
        pair.optimizer.step()  # Without a gradient, it only builds a new table.
    assert (captured_table() is not None) == HAS_GPU
    replay()
    for _ in range(2):
        run_step(pair.oracle, pair.sgd)
    pair.assert_equal_state()


@parametrize_backends("cpu")
@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("flatten", [False, True])
def test_resumes_through_distributed_checkpoint_api(backend, momentum, flatten):
    pair = ReferencePair(backend, momentum=momentum).step(count=2)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model_state, optimizer_state = copy.deepcopy(get_state_dict(pair.module, pair.optimizer, options=options))
    pair.module = backend.create_module(num_classes=3)
    pair.optimizer = SelectiveSGD(pair.module, lr=9.0, momentum=momentum)
    set_state_dict(
        pair.module,
        pair.optimizer,
        model_state_dict=model_state,
        optim_state_dict=optimizer_state,
        options=options,
    )
    pair.step(count=2).assert_equal_state()


@parametrize_backends("cpu")
def test_resumes_from_torch_sgd_state(backend):
    pair = ReferencePair(backend).step(count=2)
    pair.optimizer.state.clear()
    pair.optimizer.load_state_dict(pair.sgd.state_dict())
    pair.step(count=2).assert_equal_state()
