"""The selective adversarial loss as a module."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pda_fast.loss import validation, wrapper_guard
from pda_fast.loss.conversion import read_mlp
from pda_fast.loss.dispatch import LossConfig, get_loss_function, is_tracing
from pda_fast.loss.feature_maps import flatten_inputs, flatten_positions
from pda_fast.loss.sharding import Shard
from pda_fast.loss.trunk import apply_trunk
from pda_fast.ops import kernel_args
from pda_fast.ops.backend_selection import choose_backend
from pda_fast.ops.backends import BACKENDS
from pda_fast.ops.buffers import get_shared_pool
from pda_fast.ops.kernel_args import compute_dropout_cutoff, draw_seed
from pda_fast.ops.logits import compute_all_logits, compute_library_logits, is_library_faster
from pda_fast.ops.loss_args import LossArgs
from pda_fast.ops.reference import compute_dense_logits, scale_gradient
from pda_fast.optim.deferred_gradient import DeferredGradient
from pda_fast.optim.lazy_parameter import expose_tensors
from pda_fast.optim.lazy_state import LazyState
from pda_fast.storage.migrations.optimizer import upgrade_loss_pickle, upgrade_loss_state
from pda_fast.storage.shard_keys import format_shard_key, parse_shard_key
from pda_fast.storage.versioning import add_version, validate_state
from pda_fast.utils.torch_internals import disable_torch_function, get_list_parameters, has_torch_dispatch

PICKLE_VERSION = 3
_TRANSIENT_ATTRIBUTES = ("_lazy_state", "_last_loss_stats", "_buffer_pool", "_layer_keys")


class DomainStats(NamedTuple):
    """Detached 0-d tensors. The ratios are 0 where there is no weight."""

    accuracy: Tensor  # The fraction of the weight on pairs whose domain was predicted correctly.
    total_weight: Tensor
    source_share: Tensor


class SelectiveAdversarialLoss(nn.Module):
    """One domain discriminator per class, behind gradient reversal (Cao et al., 2018).

    Its parameters are `weights[layer]`, [K, out, in], `biases[layer]`, [K, out], and any `trunk_layers`.

    Parameters
    ----------
    in_features, num_classes
        D and K.
    hidden
        The widths of each discriminator's hidden layers. `()` makes them linear.
    dropout
        The rate after each hidden ReLU, in training mode.
    pairs_per_sample
        None is exact. m gives an unbiased estimate from at most m · n pairs, in evaluation mode too.
    balance_domains
        Give each domain half of a total weight of 1. False is the paper's equation 4.
    backend
        "auto", "cpu", "triton", "cuda" or "reference".
    process_group
        Shard the classes over these ranks.
    trunk
        The widths of Linear, ReLU and dropout layers that all classes share, before `hidden` (SAN++).
    skip_negligible
        Let exact mode skip pairs that together hold at most 2⁻²⁴ of the weight.
    device, dtype
        As for `nn.Linear`.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: Sequence[int] = (128,),
        dropout: float = 0.5,
        pairs_per_sample: int | None = None,
        balance_domains: bool = True,
        backend: str = "auto",
        process_group: "torch.distributed.ProcessGroup | None" = None,
        *,
        trunk: Sequence[int] = (),
        skip_negligible: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = _validate_positive("in_features", in_features)
        self.num_classes = _validate_positive("num_classes", num_classes)
        self.hidden = _validate_widths("hidden", hidden)
        self.trunk = _validate_widths("trunk", trunk)
        if self.trunk and process_group is not None:
            raise ValueError(
                f"trunk is {self.trunk}, but process_group shards by class and the trunk belongs to all "
                "classes; omit process_group=, and wrap the loss in DistributedDataParallel."
            )
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}; pass a rate of at least 0 and below 1.")
        if backend not in ("auto", *BACKENDS):
            raise ValueError(f"backend is {backend!r}; choose 'auto' or one of {BACKENDS}.")
        self.dropout = float(dropout)
        if pairs_per_sample is not None:
            pairs_per_sample = _validate_positive("pairs_per_sample", pairs_per_sample)
        self.pairs_per_sample = pairs_per_sample
        self.balance_domains = balance_domains
        self.backend = backend
        self.skip_negligible = skip_negligible

        self.shard = None if process_group is None else Shard(process_group, self.num_classes)
        self._init_transient_state()

        def create_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(len(self.classes), *shape, device=device, dtype=dtype))

        trunk_widths = (self.in_features, *self.trunk)
        widths = (trunk_widths[-1], *self.hidden, 1)
        self.weights = nn.ParameterList(
            create_parameter(out_width, width) for width, out_width in pairwise(widths)
        )
        self.biases = nn.ParameterList(create_parameter(width) for width in widths[1:])
        if self.trunk:
            self.trunk_layers = nn.ModuleList(
                nn.Linear(*shape, device=device, dtype=dtype) for shape in pairwise(trunk_widths)
            )
        self.reset_parameters()
        self._update_wrapper_guard()

    def _init_transient_state(self) -> None:
        """Sets the attributes that are not pickled."""
        self._lazy_state: LazyState | None = None
        # The statistics are stored in a list, since `nn.Module.__setattr__` is slow.
        self._last_loss_stats: list[Tensor | None] = [None]
        self._buffer_pool = get_shared_pool()  # Keeps the pool alive.
        self._layer_keys = tuple(map(str, range(len(self.hidden) + 1)))

    @property
    def classes(self) -> range:
        """The classes whose discriminators this module holds: all, unless it is sharded."""
        return range(self.num_classes) if self.shard is None else self.shard.classes

    def reset_parameters(self) -> None:
        """Initializes each class's layers as nn.Linear does."""
        class_counts = [self.num_classes] if self.shard is None else self.shard.class_counts
        local_rank = 0 if self.shard is None else self.shard.rank
        for weight, bias in zip(self.weights, self.biases, strict=True):
            init_bound = weight.shape[2] ** -0.5
            for stacked_tensor in (weight, bias):
                # Each rank also draws the other ranks' values, or equal seeds would give equal shards.
                for rank, class_count in enumerate(class_counts):
                    values = (
                        stacked_tensor
                        if rank == local_rank
                        else stacked_tensor.new_empty(class_count, *stacked_tensor.shape[1:])
                    )
                    nn.init.uniform_(values, -init_bound, init_bound)
        for layer in self.trunk_layers if self.trunk else ():
            layer.reset_parameters()  # type: ignore[operator]

    @classmethod
    def from_modules(cls, modules: Iterable[nn.Module], **options: Any) -> Self:
        """Copies one Linear/ReLU/Dropout network per class. `options` go to the constructor.

        A final Sigmoid is dropped, a missing bias becomes zero, and any other layer raises.
        """
        if options.get("trunk"):
            raise ValueError(
                f"trunk is {options['trunk']}, but from_modules copies unshared layers; omit trunk=."
            )
        modules = list(modules)
        mlps = [read_mlp(module, f"Discriminator {index}") for index, module in enumerate(modules)]
        if not mlps:
            raise ValueError("from_modules got no discriminators; pass one for each source class.")
        first_mlp = mlps[0]
        for index, other_mlp in enumerate(mlps):
            if (other_mlp.widths, other_mlp.dropout) != (first_mlp.widths, first_mlp.dropout):
                raise ValueError(
                    f"Discriminator {index} has widths {other_mlp.widths} and dropout {other_mlp.dropout}, "
                    f"but the first has {first_mlp.widths} and {first_mlp.dropout}; "
                    "all must have the same shape."
                )
        weight = first_mlp.linears[0].weight
        options = {"dropout": first_mlp.dropout, "device": weight.device, "dtype": weight.dtype, **options}
        adversary = cls(first_mlp.widths[0], len(mlps), first_mlp.widths[1:-1], **options)
        with torch.no_grad():
            for index, class_index in enumerate(adversary.classes):
                for layer, linear in enumerate(mlps[class_index].linears):
                    adversary.weights[layer][index] = linear.weight
                    adversary.biases[layer][index] = 0 if linear.bias is None else linear.bias
        return adversary.train(modules[0].training)

    def forward(
        self,
        features: Tensor,
        probs: Tensor,
        is_source: Tensor,
        class_weights: Tensor | None = None,
        reverse: Tensor | float = 1.0,
        *,
        labels: Tensor | None = None,
        gain: Tensor | float = 1.0,
        seed: Tensor | int | None = None,
    ) -> Tensor:
        """The loss, in float32 (float64 for such parameters).

        Parameters
        ----------
        features, probs, is_source
            [n, D, ...], the classifier's softmax [n, K, ...], and booleans [n].
        class_weights
            γ, [K]. By default, the mean of `probs` over the target rows; with `balance_domains`, it is
            leveled if the source rows already follow it, as those of `ClassWeights.draw` do.
        reverse
            `features` gets the gradient times minus this.
        labels
            [n, ...], or the source rows' alone. A source row then counts at its true class, unless its label
            is negative. Target rows' entries are not read.
        gain
            Each class's parameters get the gradient times this. The trunk's do not.
        seed
            Decides the dropout masks and the sampled pairs. By default it is drawn from torch's generator.
        """
        parameters = self.get_stacked_parameters()
        config = self._build_config()
        shard = self.shard
        with disable_torch_function():  # The kernels apply pending updates themselves.
            lazy_state = self._get_lazy_state(parameters)
            if has_seed := seed is not None:
                seed = validation.validate_seed(seed, parameters[0])
            else:
                seed = draw_seed(parameters[0], bool(config.dropout or config.pairs_per_sample))
            if type(reverse) is not float or type(gain) is not float:
                reverse = validation.validate_scalar("reverse", reverse, parameters[0])
                gain = validation.validate_scalar("gain", gain, parameters[0])
            args = LossArgs(
                features, probs, is_source, class_weights, labels, seed, reverse, gain, parameters, lazy_state
            )
            if labels is not None or getattr(features, "ndim", 2) != 2:
                args = flatten_inputs(args, use_kernels=config.backend != "reference")
            if self.trunk:
                validation.check_features(args.features, self._get_first_weight(parameters))
                # The gradient is reversed below the trunk, which is trained with the discriminators.
                features = scale_gradient(args.features, -args.reverse)
                features = self._apply_trunk(features, seed if has_seed else None)
                args = args._replace(features=features, reverse=-1.0)
            if shard is not None:
                get_loss_function(config, args)  # Validates the local rows before any collective.
                shard.track_gradients(parameters)
                args = shard.gather_rows(args)
            outputs = get_loss_function(config, args)(args)
        loss, self._last_loss_stats[0] = outputs if shard is None else shard.reduce_loss(*outputs)
        return loss

    def _get_first_weight(self, parameters: list[Tensor]) -> Any:
        return self.trunk_layers[0].weight if self.trunk else parameters[0]

    def _apply_trunk(self, features: Tensor, seed: Tensor | None = None) -> Tensor:
        return apply_trunk(self.trunk_layers, features, self.dropout if self.training else 0.0, seed)

    def _build_config(self) -> LossConfig:
        return LossConfig(
            self.backend,
            self.num_classes,
            0 if self.shard is None else self.shard.classes.start,
            self.num_classes if self.shard is None else len(self.shard.classes),
            self.dropout if self.training and self.hidden else 0.0,
            self.pairs_per_sample or 0,
            self.balance_domains,
            self.skip_negligible,
        )

    def _get_lazy_state(self, parameters: list[Tensor]) -> LazyState | None:
        """Returns the `LazyState` that the kernels must read, or None if `parameters` are up to date."""
        lazy_state = self._lazy_state
        if lazy_state is not None or self.shard is not None:
            wrapper_guard.check_not_in_fsdp(self)
        # Parameters may be replaced, as by functional_call, or shared with another module's SelectiveSGD.
        if lazy_state is None or not lazy_state.owns_parameters(parameters):
            expose_tensors(parameters)
            return None
        if not lazy_state.can_defer:
            lazy_state.flush()  # Pending maps may have been restored from a checkpoint.
            return None
        if not torch.compiler.is_compiling():  # The custom op synchronizes at run time.
            lazy_state.synchronize()
        return lazy_state

    def logits(self, features: Tensor) -> Tensor:
        """[n, K, ...] logits, positive for "source". Differentiable, not reversed; dropout if training."""
        if isinstance(features, Tensor) and features.ndim > 2:
            position_shape = (features.shape[0], *features.shape[2:])
            return self.logits(flatten_positions(features)).unflatten(0, position_shape).movedim(-1, 1)
        parameters = self.get_stacked_parameters()
        with disable_torch_function():
            validation.check_parameters(parameters, len(self.classes))
            validation.check_features(features, self._get_first_weight(parameters))
        if self.trunk:
            features = self._apply_trunk(features)
        if self.shard is None:
            return self._compute_local_logits(features, parameters)
        self.shard.track_gradients(parameters)
        return self.shard.compute_logits(features, lambda rows: self._compute_local_logits(rows, parameters))

    def _compute_local_logits(self, features: Tensor, parameters: list[Tensor]) -> Tensor:
        dropout = self._build_config().dropout
        tensors = (features, *parameters)
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_single_gemm = not self.hidden
        if is_single_gemm or needs_grad or is_tracing() or any(map(has_torch_dispatch, tensors)):
            return compute_dense_logits(features, parameters, lambda x, _: functional.dropout(x, dropout))
        backend = choose_backend(self.backend, parameters, 0, len(features))
        if is_library_faster(backend, parameters[0]):
            return compute_library_logits(features, parameters, dropout)
        dropout_cutoff = compute_dropout_cutoff(dropout)
        with disable_torch_function():
            if (lazy_state := self._get_lazy_state(parameters)) is None:
                return compute_all_logits(backend, features, parameters, [], None, dropout_cutoff)
            with lazy_state.lock:
                stored_parameters = lazy_state.stored[: len(parameters)]
                momenta = lazy_state.stored[len(parameters) :]
                return compute_all_logits(
                    backend, features, stored_parameters, momenta, lazy_state.pending, dropout_cutoff
                )

    def full_state_dict(self) -> dict[str, Tensor]:
        """All classes' state, which loads on any number of ranks. If sharded, all ranks must call it."""
        state = self.state_dict()
        if self.shard is None:
            return state
        return {
            parse_shard_key(key)[0]: self.shard.gather_classes(stacked_tensor)
            for key, stacked_tensor in state.items()
        }

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips the gradient by its Euclidean norm, and returns that. If sharded, all ranks must call it."""
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if self.shard is not None:
            norm = self.shard.sum_over_ranks(norm.square()).sqrt()
        for gradient in gradients:
            if isinstance(gradient, DeferredGradient):
                gradient.norm_was_read = False
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm

    @property
    def last_stats(self) -> DomainStats | None:
        """The last call's weighted domain `accuracy`, `total_weight` and `source_share`, as tensors."""
        if (loss_stats := self._last_loss_stats[0]) is None:
            return None
        min_divisor = torch.finfo(loss_stats.dtype).tiny
        source_weight = loss_stats[kernel_args.SOURCE_WEIGHT]
        total_weight = source_weight + loss_stats[kernel_args.TARGET_WEIGHT]
        planned_weight = loss_stats[kernel_args.PLANNED_WEIGHT]
        accuracy = loss_stats[kernel_args.CORRECT_WEIGHT] / planned_weight.clamp(min=min_divisor)
        return DomainStats(accuracy, total_weight, source_weight / total_weight.clamp(min=min_divisor))

    def extra_repr(self) -> str:
        attribute_names = (
            "in_features",
            "num_classes",
            "trunk",
            "hidden",
            "dropout",
            "pairs_per_sample",
            "backend",
        )
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in attribute_names)

    def flush(self) -> None:
        """Writes the updates that `SelectiveSGD` has deferred."""
        expose_tensors(self.get_stacked_parameters())

    def get_stacked_parameters(self) -> list[Tensor]:
        """Internal. Returns the weights [K, out, in], then the biases [K, out]."""
        return get_list_parameters(self, ("weights", "biases"), self._layer_keys)

    def get_trunk_parameters(self) -> list[Tensor]:
        """Internal. Returns the parameters that all classes share."""
        return list(self.trunk_layers.parameters()) if self.trunk else []

    def start_lazy_updates(self) -> LazyState:
        """Internal. Returns a new state for a SelectiveSGD, after releasing that of any earlier one."""
        wrapper_guard.check_not_wrapped(self)
        self.stop_lazy_updates(self._lazy_state)
        self._lazy_state = LazyState(self.get_stacked_parameters())
        self._update_wrapper_guard()
        return self._lazy_state

    def stop_lazy_updates(self, lazy_state: LazyState | None) -> None:
        """Internal. Releases `lazy_state`, unless it has already been replaced."""
        if lazy_state is not None and lazy_state is self._lazy_state:
            lazy_state.release()
            self._lazy_state = None
            self._update_wrapper_guard()

    def _update_wrapper_guard(self) -> None:
        wrapper_guard.set_guarded(self, self._lazy_state is not None or self.shard is not None)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self.shard is not None:
            prefix = kwargs.get("prefix", "")
            for key in _get_stacked_keys(state, prefix):
                state[prefix + format_shard_key(key.removeprefix(prefix), self.classes)] = state.pop(key)
        return state

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        upgrade_loss_state(state_dict, prefix)
        for key in _get_stacked_keys(state_dict, prefix):
            if self.shard is not None:
                state_dict[key] = self.shard.select_local_classes(state_dict[key])
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name, saved_classes = parse_shard_key(key.removeprefix(prefix))
            if saved_classes is not None:
                validation.check_saved_classes(saved_classes, self.classes)
                state_dict[prefix + name] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self._lazy_state is not None and self._lazy_state.owns_parameters(self.get_stacked_parameters()):
            with disable_torch_function():
                self._lazy_state.synchronize()  # Converts the momentum buffers too.
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in _TRANSIENT_ATTRIBUTES:
            del state[name]
        return add_version(state, PICKLE_VERSION)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(validate_state(self, upgrade_loss_pickle(state), PICKLE_VERSION))
        self._init_transient_state()
        self._update_wrapper_guard()


def _get_stacked_keys(state: dict[str, Any], prefix: str) -> list[str]:
    return [key for key in state if key.startswith((prefix + "weights.", prefix + "biases."))]


def _validate_widths(name: str, widths: Any) -> tuple[int, ...]:
    if not isinstance(widths, Iterable):
        raise TypeError(f"{name} is {widths!r}; pass a tuple of widths, such as ({widths},) or ().")
    return tuple(_validate_positive(f"A width in {name}", width) for width in widths)


def _validate_positive(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}; pass an integer of at least 1.")
    return int(value)
