"""The trainer as a scikit-learn estimator."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, _safe_indexing, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from pda_fast.data.data_frames import is_data_frame, read_data_frame
from pda_fast.data.known_labels import align_series, encode_known_labels
from pda_fast.data.loaders import FeatureLoader
from pda_fast.data.pairing import select_columns, select_common_columns
from pda_fast.data.readers.options import ExpectedFeatures
from pda_fast.data.table_encoding import TableEncoding, encode_table, fit_table_encoding
from pda_fast.data.validation import check_shape, densify
from pda_fast.exceptions import InputError, format_list, rename_parameters
from pda_fast.inference.predictions import predict_probabilities, predict_rows
from pda_fast.models.serialization import pack_model, unpack_model
from pda_fast.storage.migrations.pickled_model import migrate_estimator_state
from pda_fast.storage.output_directory import TO_LABEL_FILE
from pda_fast.storage.versioning import add_version, validate_state
from pda_fast.training.config import TrainingConfig
from pda_fast.training.task import build_task
from pda_fast.training.trainer import train_model

_PICKLE_VERSION = 3
_PARAMETER_NAMES = {
    "ignored_columns": "`DataFrame.drop`",
    "seed": "`random_state`",
    "target_annotations": "`known_labels`",
}
_SKADA_KEYWORDS = {"sample_domain": True, "allow_source": True}


class PartialAdapter(ClassifierMixin, BaseEstimator):
    """Learns from a labelled source and an unlabelled target that holds only some of its classes.

    Rows are features, dense or sparse, signals [channels, length] or small images [channels, height, width].
    A DataFrame may also have missing values and categorical columns, and its columns match by name.

    Parameters
    ----------
    method : str
        A method's name, or "module:Class".
    method_options : dict, optional
        Its keyword arguments.
    refine : bool, optional
        Whether to refine the network's labels. By default only "default" does.
    backbone : str, optional
        Your own encoder, as "module:Class".
    steps : int, optional
        Training steps. By default at least 1,000, growing with the data, but none for "default" on features.
    batch_size : int
        Rows of each domain in a step.
    learning_rate : float
        The initial rate.
    pairs_per_sample : int, optional
        Discriminators sampled for each row, or 0 for all. By default 16, past 100 classes.
    random_state : int, RandomState, Generator or None
        Seeds the training.
    device : str, optional
        Where to train. By default a GPU, if there is one.

    Attributes
    ----------
    classes_ : ndarray
        The source's classes and those of `known_labels`, sorted.
    shared_classes_ : ndarray
        Those found in the target.
    class_weights_ : ndarray
        Each class's mean probability over the target.
    warnings_ : dict
        Reasons to doubt the result, by name. `fit` raises each as a `UserWarning`.
    to_label_ : ndarray
        Up to 100 row numbers of the target, the most useful to label first.
    excluded_columns_ : dict
        For each column of a DataFrame that is not used, such as an id, the reason.
    frame_columns_ : list of str
        The column names of `X`, if it was a DataFrame. An array is later read with these columns.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    __metadata_request__fit: ClassVar = {"sample_domain": True}
    # skada's scorers pass these keywords. Rows are predicted independently, so they have no effect.
    __metadata_request__predict: ClassVar = _SKADA_KEYWORDS
    __metadata_request__predict_proba: ClassVar = _SKADA_KEYWORDS
    __metadata_request__score: ClassVar = _SKADA_KEYWORDS | {"sample_weight": True}

    def __init__(
        self,
        method: str = TrainingConfig.method,
        *,
        method_options: dict[str, Any] | None = None,
        refine: bool | None = None,
        backbone: str | None = None,
        steps: int | None = None,
        batch_size: int = TrainingConfig.batch_size,
        learning_rate: float = TrainingConfig.learning_rate,
        pairs_per_sample: int | None = None,
        random_state: int | np.random.RandomState | np.random.Generator | None = TrainingConfig.seed,
        device: str | None = None,
    ) -> None:
        self.method = method
        self.method_options = method_options
        self.refine = refine
        self.backbone = backbone
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.pairs_per_sample = pairs_per_sample
        self.random_state = random_state
        self.device = device

    def fit(
        self,
        X: Any,
        y: Any,
        X_target: Any = None,
        *,
        sample_domain: Any = None,
        known_labels: Any = None,
    ) -> Self:
        """Train on the source, and adapt to the target. With no target, this is a plain classifier.

        Parameters
        ----------
        X, y : array-like
            The source's rows and labels.
        X_target : array-like, optional
            The target's rows. A Pipeline would not transform them: use `sample_domain` there.
        sample_domain : array-like, optional
            Negative for the rows of `X` that are the target. Their `y` is never read.
        known_labels : dict or Series, optional
            Labels by row number of the target. They may name new classes. A Series is aligned on the index
            of a target DataFrame, and its missing values are skipped.
        """
        source, y, target = self._split_domains(X, y, X_target, sample_domain)
        self.frame_columns_ = list(map(str, X.columns)) if is_data_frame(X) else []
        self.excluded_columns_: dict[str, str] = {}
        columns: Sequence[str] = ()
        encoding = None
        source_classes, source_labels = np.unique(y, return_inverse=True)
        if len(source_classes) < 2:
            raise ValueError(f"y has one class, {y[0].item()!r}, but the source needs at least two.")
        if self.frame_columns_:
            source, target, columns, encoding = self._encode_frames(source, source_labels, target)
        if hasattr(known_labels, "iloc"):
            known_labels = align_series(known_labels, _get_target_index(X, X_target, sample_domain))
        annotations, model_classes = encode_known_labels(known_labels, source_classes, target)
        class_names = list(map(str, model_classes.tolist()))
        with (
            _translate_errors(),
            torch.random.fork_rng(range(torch.cuda.device_count())),
            torch.enable_grad(),
        ):
            config = self._build_config(has_target=target is not None)
            task = build_task(
                class_names, source, source_labels, source if target is None else target, config, annotations
            )
            result = train_model(replace(task, columns=columns, table_encoding=encoding), config)
        self.model_ = result.model.cpu()  # A CPU model can be unpickled without a GPU.
        if self.model_.backbone is not None:
            self.model_.backbone.compute_dtype = torch.float32
        # The model's outputs are the source's classes and then the new ones, while `classes_` is sorted.
        self.output_indices_ = model_classes.argsort()
        self.classes_ = model_classes[self.output_indices_]
        is_shared = np.isin(class_names, result.predictions.get_shared_classes())
        self.shared_classes_ = self.classes_[is_shared[self.output_indices_]]
        self.class_weights_ = result.predictions.weights[self.output_indices_]
        self.to_label_ = np.empty(0, np.int64) if target is None else result.rows_to_annotate
        messages = {} if target is None else result.warnings
        self.warnings_ = {name: _translate_message(message) for name, message in messages.items()}
        for message in self.warnings_.values():
            warnings.warn(message, UserWarning, stacklevel=2)
        return self

    def predict_proba(self, X: Any, *, sample_domain: Any = None, allow_source: bool = True) -> np.ndarray:
        """Probabilities [rows, classes]. A row's largest is its label's confidence."""
        loader = self._build_loader(X)
        return predict_probabilities(self.model_, loader)[:, self.output_indices_]

    def predict(self, X: Any, *, sample_domain: Any = None, allow_source: bool = True) -> np.ndarray:
        """Each row's label, with a warning if `X` has drifted. The keywords only serve skada's scorers."""
        loader = self._build_loader(X)
        predictions = predict_rows(self.model_, loader)
        if drift := predictions.get_drift_warning():
            warnings.warn(drift, UserWarning, stacklevel=2)
        return self.classes_[self.output_indices_.argsort()[predictions.predicted]]

    def predict_unknown(self, X: Any) -> np.ndarray:
        """Returns a boolean mask [n] of the rows of `X` that are predicted to be outside `classes_`."""
        loader = self._build_loader(X)
        return predict_rows(self.model_, loader).unknown

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        sample_domain: Any = None,
        allow_source: bool = True,
    ) -> float:
        """The accuracy of `predict(X)`."""
        return super().score(X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = add_version(super().__getstate__(), _PICKLE_VERSION)
        return state | {"model_": pack_model(self.model_)} if "model_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = validate_state(self, migrate_estimator_state(state), _PICKLE_VERSION)
        if "model_" in state:
            state["model_"] = unpack_model(state["model_"])
        super().__setstate__(state)

    def _split_domains(
        self, X: Any, y: Any, X_target: Any, sample_domain: Any
    ) -> tuple[Any, np.ndarray, Any]:
        """Returns the source, its labels, and the target or None. A data frame is not converted yet."""
        if X_target is not None and sample_domain is not None:
            raise ValueError(
                "Give the target rows either as X_target, or in X with a negative sample_domain, not both."
            )
        if y is None:
            raise ValueError("PartialAdapter requires y to be passed, but the target y is None.")
        target = X_target
        if is_data_frame(X):
            source = validate_data(self, X, skip_check_array=True)
        else:
            source = self._validate_array("X", X, reset=True)
            if X_target is not None:
                target = self._validate_array("X_target", X_target, shape=source.shape[1:])
        y = column_or_1d(y, warn=True)
        check_consistent_length(source, y, sample_domain)
        if sample_domain is not None:
            in_target = column_or_1d(sample_domain) < 0
            if in_target.all() or (not in_target.any() and len(np.unique(sample_domain)) > 1):
                raise ValueError(
                    "sample_domain must be negative for the target's rows, and not for the source's."
                )
            if in_target.any():
                target = _safe_indexing(source, in_target)
                source = _safe_indexing(source, ~in_target)
                y = y[~in_target]
        y = np.array(y.tolist()) if y.dtype == object else y
        check_classification_targets(y)
        return source, y, target

    def _encode_frames(
        self, source: Any, labels: np.ndarray, target: Any
    ) -> tuple[np.ndarray, np.ndarray | None, Sequence[str], TableEncoding]:
        """Returns the features of `source` and `target`, the columns that they use, and the encoding."""
        with _translate_errors():
            datasets = [read_data_frame("X", source, labels=list(map(str, labels.tolist())))]
            if target is not None:
                expected_features = ExpectedFeatures.from_source(datasets[0].inputs)
                datasets.append(
                    read_data_frame(
                        "X_target", target, expected=expected_features, column_names=self.frame_columns_
                    )
                )
                datasets = select_common_columns(datasets)
            inputs = datasets[0].inputs
            encoding = fit_table_encoding(inputs)
            source, *targets = (encode_table(dataset, encoding).inputs.features for dataset in datasets)
        self.excluded_columns_ = dict(inputs.excluded_columns)
        if reasons := [f"{title}: {reason}" for title, reason in self.excluded_columns_.items()]:
            warnings.warn(
                f"These columns of X are not used:{format_list(reasons)}", UserWarning, stacklevel=3
            )
        return source, next(iter(targets), None), inputs.columns, encoding

    def _validate_array(
        self, name: str, X: Any, reset: bool = False, shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Keeps uint8, since small images would take four times the memory as float32."""
        dtypes = [np.float32, np.uint8]
        array = validate_data(self, X, dtype=dtypes, accept_sparse="csr", allow_nd=True, reset=reset)
        check_shape(name, array.shape)
        if shape and array.shape[1:] != shape:
            raise ValueError(
                f"{name} has rows of shape {list(array.shape[1:])}, but the source's are {list(shape)}."
            )
        return densify(name, array)

    def _build_loader(self, X: Any) -> FeatureLoader:
        check_is_fitted(self)
        model = self.model_
        if self.frame_columns_:
            with _translate_errors():
                dataset = read_data_frame(
                    "X", X, expected=model.expected_features, column_names=self.frame_columns_
                )
                dataset = select_columns(dataset, model.columns, "the model")
                features = encode_table(dataset, model.table_encoding).inputs.features
            assert features is not None
        else:
            features = self._validate_array("X", X, shape=tuple(model.network.input_shape))
        return FeatureLoader(features, torch.device("cpu"))

    def _build_config(self, has_target: bool) -> TrainingConfig:
        parameters = _to_builtin(self.get_params() | {"method_options": self.method_options or {}})
        for name in ("steps", "batch_size", "pairs_per_sample"):
            value = parameters[name]
            if not isinstance(value, int) and (value is not None or name == "batch_size"):
                raise ValueError(f"`{name}` must be a whole number, not {value!r}.")
        seed = parameters.pop("random_state")
        if isinstance(seed, np.random.Generator):
            seed = seed.integers(2**32)
        elif not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**32, dtype=np.int64)
        config = TrainingConfig(seed=int(seed), **parameters)
        return (
            config if has_target else replace(config, method="source_only", method_options={}, refine=False)
        )


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(_translate_message(str(error))) from None


def _translate_message(message: str) -> str:
    """Replaces the trainer's parameter and file names with the estimator's."""
    return rename_parameters(message, _PARAMETER_NAMES).replace(TO_LABEL_FILE, "to_label_")


def _get_target_index(X: Any, X_target: Any, sample_domain: Any) -> Any:
    """Returns the pandas index of the target's rows, or None if they have none."""
    if sample_domain is not None and hasattr(X, "iloc"):
        return X.index[column_or_1d(sample_domain) < 0]
    return X_target.index if hasattr(X_target, "iloc") else None


def _to_builtin(value: Any) -> Any:
    """Converts NumPy scalars and arrays, which a parameter grid may hold, to Python values."""
    if isinstance(value, dict):
        return {name: _to_builtin(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
