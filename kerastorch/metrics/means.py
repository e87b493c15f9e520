"""Sums and means of values, and the metrics that are the mean of a loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kerastorch import losses
from kerastorch.losses.function_loss import in_keras_order, name_of
from kerastorch.losses.functions import CLASSES
from kerastorch.losses.loss import BoundLoss, BuiltinLoss
from kerastorch.losses.outputs import OutputInfo, attach_info
from kerastorch.losses.shapes import as_arguments, as_tensor, count_rows, match_weights, meets
from kerastorch.losses.targets import TargetShaper
from kerastorch.metrics.metric import BuiltinMetric, Metric, Update, ratio


class Sum(Metric):
    """The sum of the values that `update_state` is given. The result is float64, so that a count stays exact."""

    _exact = True

    def __init__(self, name: str = "sum", dtype: Any = None) -> None:
        super().__init__(dtype, name)
        self.total = self._add_sum()

    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        values, weights = _on_state_device(self, values, sample_weight)
        self.total.add_((values if weights is None else values * match_weights(weights, values)).sum())

    def result(self) -> Tensor:
        return self.total

    def settle(self, y_true: Any, y_pred: Any, info: OutputInfo) -> Update:
        _refuse_in_compile(self, Sum)
        return super().settle(y_true, y_pred, info)


class Mean(Metric):
    """The mean of the values that `update_state` is given, such as a loss in a custom step.

    >>> mean = kt.metrics.Mean()
    >>> mean.update_state([1.0, 3.0])
    >>> mean(5.0)
    tensor(3.)
    """

    def __init__(self, name: str | None = "mean", dtype: Any = None) -> None:
        super().__init__(dtype, name)
        self.total, self.count = self._add_sum(), self._add_sum()

    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        values, weights = _on_state_device(self, values, sample_weight)
        if values.ndim > 1 and values.numel():
            # As in Keras, each row counts once, however many values it has.
            share = torch.ones((), dtype=values.dtype, device=values.device) / values[0].numel()
            weights = share if weights is None else weights * share
        self._add(values, weights)

    def result(self) -> Tensor:
        return self._mean()

    def settle(self, y_true: Any, y_pred: Any, info: OutputInfo) -> Update:
        _refuse_in_compile(self, Mean)
        return super().settle(y_true, y_pred, info)

    def _mean(self) -> Tensor:
        return ratio(self.total, self.count)

    def _add(self, values: Tensor, weights: Tensor | None = None, kept: Tensor | None = None) -> None:
        """Add values. `kept` is false where one is ignored, or else holds the class weights that they include."""
        if kept is not None:
            values = values.masked_fill(kept == 0, 0)
        if weights is None:
            self.total.add_(values.sum(dtype=torch.float64))
            self.count.add_(values.numel() if kept is None else kept.sum(dtype=torch.float64))
            return
        values = values.double()
        weights = match_weights(weights, values)
        self.total.add_((values * weights).sum())
        self.count.add_((weights if kept is None else weights * kept).sum())


class MeanOfFormula(BuiltinMetric, Mean):  # type: ignore[misc]
    """The mean of the values that `bind_values` defines."""

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        Mean.__init__(self, name, dtype)

    def bind_values(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        raise NotImplementedError

    def formula(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> Update:
        bound = self.bind_values(y_true, y_pred, info)
        bound.check_targets(y_true)

        def update(y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> None:
            values, kept = bound.values(y_true, y_pred)
            if values.ndim == 0:
                weights = torch.tensor(count_rows(y_pred)) if weights is None else weights.sum()
            self._add(values, weights, kept)

        return update

    def unreduced(self, y_true: Any, y_pred: Any) -> Tensor:
        """The values that Keras's function of the same name returns."""
        info = self._memory.describe(y_pred)
        y_true, y_pred, _ = as_arguments(y_true, y_pred, None, None)
        bound = self.bind_values(y_true, y_pred, info)
        bound.check_targets(y_true)
        return bound.values(y_true, y_pred)[0].to(y_pred.dtype)


class LossMetric(MeanOfFormula):
    """The mean of one of the built-in losses. `compile` wraps one that is listed among the metrics in this."""

    _direction = "down"

    def __init__(self, loss: BuiltinLoss, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name or loss.name, dtype)
        self.loss = loss

    @property
    def additive(self) -> bool:
        return super().additive and not self.loss.compares_rows

    def bind_values(self, y_true: Tensor, y_pred: Tensor, info: OutputInfo) -> BoundLoss:
        return self.loss.formula(y_true, y_pred, info)


class MeanMetricWrapper(Mean):
    """The mean of what `fn(y_true, y_pred, **kwargs)` returns for each batch. A single number counts its rows.

    >>> metric = kt.metrics.MeanMetricWrapper(lambda y_true, y_pred: y_pred > y_true, name="too_high")
    >>> metric([1.0, 1.0], [0.0, 2.0])
    tensor(0.5000)
    """

    def __init__(self, fn: Callable[..., Any], name: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(name or (name_of(fn) if type(self) is MeanMetricWrapper else None), dtype)
        self._function, self._options, self._shaped = in_keras_order(fn), kwargs, TargetShaper()
        if isinstance(fn, losses.Loss) or any(fn is function for function in CLASSES):
            self._direction = "down"

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        info = self._memory.describe(y_pred)
        y_true, y_pred, weights = as_arguments(y_true, y_pred, sample_weight, self.dtype)
        with torch.no_grad():
            values = self._shaped(self._function, y_true, attach_info(y_pred, info), **self._options)
        values, weights = _on_state_device(self, values, weights)
        if values.ndim == 0:
            self.takes_weights = False
            if weights is not None and weights.numel() > 1:
                self.require_weights()
            rows = torch.tensor(count_rows(y_pred, y_true))
            weights = rows if weights is None else weights.sum() * rows
        self._add(values, weights, kept_labels(y_true, values, info))

    def settle(self, y_true: Any, y_pred: Any, info: OutputInfo) -> Update:
        return lambda y_true, y_pred, weights: self.update_state(y_true, attach_info(y_pred, info), weights)


def kept_labels(y_true: Any, values: Tensor, info: OutputInfo) -> Tensor | None:
    """Which of a function's values belong to labels that the loss does not ignore, if it gives one for each label."""
    if info.ignore_class is None or not isinstance(y_true, Tensor) or not values.ndim:
        return None
    if not meets(y_true.shape, values.shape) and values.shape != (y_true.numel(),):
        return None
    return (y_true != info.ignore_class).reshape(values.shape).to(values.device)


def _on_state_device(metric: Metric, values: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
    values = as_tensor(values).detach()
    if not values.is_cpu:
        metric._place(values.device)
    device = metric.variables[0].device
    return values.to(device).double(), None if weights is None else as_tensor(weights).detach().to(device)


def _refuse_in_compile(metric: Metric, base: type[Metric]) -> None:
    if type(metric).update_state is base.update_state:
        raise TypeError(
            f"{base.__name__} takes values, not targets and outputs, so it cannot be compiled. "
            "Update it in a custom step, or pass a function of (y_true, y_pred)."
        )
