"""The one step, and the pieces of it that a subclass of `Model` overrides or calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from kerastorch import data as data_layer
from kerastorch.devices.precision import widen
from kerastorch.engine.logs import LazyLogs, Running
from kerastorch.engine.phase import Phase
from kerastorch.engine.runtime import Purpose, Runtime
from kerastorch.metrics import Metric
from kerastorch.protocols import Logs
from kerastorch.utils import unpack_x_y_sample_weight


class Steps:
    """The half of `Model` that says what happens to one batch."""

    _runtime: Runtime

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.compute_loss is not Steps.compute_loss and not hasattr(cls.compute_loss, "logs_its_result"):
            cls.compute_loss = _logging_its_result(cls.compute_loss)  # type: ignore[method-assign]

    def prepare_batch(self, batch: Any) -> tuple[Any, Any, Any]:
        """Turn what the data yields into `(x, y, sample_weight)`, before it moves to the device."""
        return data_layer.unpack_batch(batch)

    def prepare_outputs(self, x: Any, y: Any, y_pred: Any) -> tuple[Any, Any]:
        """Choose the `(y, y_pred)` that the losses and metrics see."""
        return y, y_pred

    def train_step(self, data: Any) -> Mapping[str, Any] | None:
        """Train on one batch, which is `x`, `(x, y)` or `(x, y, sample_weight)`, and return the logs."""
        loss, logs = self._score(data)
        if self._runtime.updater.needs_closure:
            self._runtime.updater.search(loss, lambda: self._unlogged_loss(data))
        else:
            self.minimize(loss)
        return logs

    def test_step(self, data: Any) -> Mapping[str, Any] | None:
        """Evaluate one batch, and return the logs."""
        return self._score(data)[1]

    def predict_step(self, data: Any) -> Any:
        """The outputs for one batch."""
        return self._runtime.forward(unpack_x_y_sample_weight(data)[0])

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        """The compiled losses and regularizers, summed. The result is logged as `loss`."""
        runtime, phase = self._runtime, self._phase()
        if runtime.precision.dtype is None:
            phase.loss = runtime.loss(phase, y, y_pred, sample_weight)
        else:
            with runtime.precision.autocast(False):
                phase.loss = runtime.loss(phase, y, widen(y_pred), sample_weight)
        return phase.loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Logs:
        """Update the compiled metrics, and return the epoch's logs so far."""
        runtime, phase = self._runtime, self._phase()
        if runtime.precision.dtype is None:
            runtime.measure(phase, x, y, y_pred, sample_weight)
        else:
            with runtime.precision.autocast(False):
                runtime.measure(phase, x, y, widen(y_pred), sample_weight)
        if phase.built_in:
            return {}
        return LazyLogs(lambda: {key: Running(value) for key, value in phase.tally.read().items()})

    def minimize(
        self, loss: Tensor, optimizer_key: str | None = None, *, inputs: Sequence[Tensor] = ()
    ) -> list[Tensor | None]:
        """Lower `loss` by a step of one optimizer, or of all. Returns the gradients of `inputs` from the same pass."""
        runtime = self._runtime
        built_in = runtime.stepping is not None and runtime.stepping.built_in
        if runtime.precision.dtype is None:
            return runtime.updater.minimize(loss, optimizer_key, inputs, built_in)
        with runtime.precision.autocast(False):
            return runtime.updater.minimize(widen(loss), optimizer_key, inputs, built_in)

    def gradients(self, loss: Tensor, tensors: Tensor | Sequence[Tensor], create_graph: bool = False) -> Any:
        """The true gradients of `loss` for one tensor or several. `minimize(loss)` can still follow."""
        with self._runtime.precision.autocast(False):
            listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
            found = self._runtime.updater.gradients(widen(loss), listed, create_graph)
        return found[0] if isinstance(tensors, Tensor) else found

    def log(self, name: str, value: Any) -> None:
        """Add a number to this step's logs. It is averaged over the epoch's rows."""
        self._phase().tally.log(name, value)

    @property
    def metrics(self) -> list[Metric]:
        """A tracker for the loss, the compiled metrics, and those that are attributes of the model."""
        own = self._own_metrics()
        if not any(metric.name == "loss" for metric in own):
            own.insert(0, self._runtime.loss_tracker)
        return list({id(metric): metric for metric in (own[0], *self._runtime.objective.metrics, *own)}.values())

    def reset_metrics(self) -> None:
        """Reset everything in `metrics`."""
        for metric in self.metrics:
            metric.reset_state()

    def _own_metrics(self) -> list[Metric]:
        values = [list(value.values()) if type(value) is dict else value for value in vars(self).values()]
        flat = [item for value in values for item in (value[:100] if type(value) in (list, tuple) else [value])]
        return [item for item in flat if isinstance(item, Metric)]

    def _overrides(self, *names: str) -> bool:
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(Steps, name) for name in names)

    def _score(self, data: Any) -> tuple[Tensor, Logs]:
        x, y, weight = unpack_x_y_sample_weight(data)
        y, y_pred = self.prepare_outputs(x, y, self._runtime.forward(x, y))
        loss = self.compute_loss(x, y, y_pred, weight)
        return loss, self.compute_metrics(x, y, y_pred, weight)

    def _unlogged_loss(self, data: Any) -> Tensor:
        x, y, weight = unpack_x_y_sample_weight(data)
        with self._phase().tally.muted():
            return self.compute_loss(x, *self.prepare_outputs(x, y, self._runtime.forward(x, y)), weight)

    def _phase(self) -> Phase:
        return self._runtime.stepping or Phase(self, Purpose.EVALUATE)


def _logging_its_result(compute_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(compute_loss)
    def wrapper(self: Steps, *args: Any, **kwargs: Any) -> Tensor:
        loss = compute_loss(self, *args, **kwargs)
        if not isinstance(loss, Tensor):
            raise TypeError(f"compute_loss must return a tensor, but it returned a {type(loss).__name__}.")
        if (phase := self._runtime.stepping) and loss is not phase.loss:
            phase.tally.log("loss", loss.detach())
        return loss

    wrapper.logs_its_result = True  # type: ignore[attr-defined]
    return wrapper
