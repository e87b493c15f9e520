"""Keras's verbs for a PyTorch module."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from kerastorch import data, saving
from kerastorch.analysis.learning_rate import LearningRateSweep
from kerastorch.analysis.summary import count_params, summarize
from kerastorch.callbacks import CallbackList, History
from kerastorch.callbacks.learning_rate_finder import find_learning_rate
from kerastorch.devices.choice import choose_strategy
from kerastorch.devices.placement import DeviceLike, map_tensors
from kerastorch.devices.strategy import Strategy
from kerastorch.engine import jobs
from kerastorch.engine.compilation import compile_arguments, compile_config
from kerastorch.engine.loop import Progress
from kerastorch.engine.objective import Objective
from kerastorch.engine.predictions import get_activation
from kerastorch.engine.run import Run
from kerastorch.engine.runtime import Purpose, Runtime
from kerastorch.engine.steps import Steps
from kerastorch.engine.weights import Weights, get_weights, set_weights
from kerastorch.optimizers import Optimizer
from kerastorch.protocols import PathLike, State
from kerastorch.saving.export import export_model
from kerastorch.utils.checks import optional_number, whole_number


class Model(Steps, Weights):
    """Gives a `torch.nn.Module` Keras's interface. The module stays plain PyTorch, and is trained in place.

    `device` is one device, or a list for DataParallel; "auto" takes CUDA, then MPS, then the CPU. `precision` is
    "float32", "mixed_bfloat16" or "mixed_float16". `strategy` is "auto" (data-parallel under torchrun) or "fsdp".

    >>> x = np.random.rand(64, 3)
    >>> model = kt.Model(nn.Linear(3, 2))
    >>> model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    >>> model.fit(x, x[:, 0] > 0.5, epochs=2, verbose=0).epoch
    [0, 1]
    >>> model.predict(x, verbose=0).shape
    (64, 2)
    """

    def __init__(
        self,
        module: nn.Module,
        device: DeviceLike | Sequence[DeviceLike] = "auto",
        precision: str = "float32",
        strategy: str = "auto",
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Model needs an instance of torch.nn.Module, not {module!r}.")
        self._runtime = Runtime(module, choose_strategy(strategy, device, module), precision)
        self.compiled = False
        self.history: History | None = None
        self.run: Run | None = None
        self.stop_training = self.stop_evaluating = self.stop_predicting = False

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        *,
        regularizers: Mapping[str, Any] | None = None,
    ) -> None:
        """Choose the optimizer, losses and metrics, each by name or as an object. A later call replaces them all.

        With `loss=None` the module returns its own loss. `regularizers` maps patterns of parameter names, such as
        "*.weight", to penalties. `jit_compile=True` compiles the whole step; `run_eagerly=True` is the plain path.
        """
        objective = Objective(loss, loss_weights, metrics, weighted_metrics, regularizers)
        self._runtime.compile(optimizer, objective, run_eagerly, steps_per_execution, jit_compile)
        self.compiled = True

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
        *,
        loader_options: Mapping[str, Any] | None = None,
    ) -> History:
        """Train until epoch number `epochs`, or with `epochs=None` until a callback stops it, and return the History.

        `loader_options` go to the DataLoader that reads a `Dataset`, as in `{"num_workers": 2}`.
        """
        self._require_compiled("fit")
        span = whole_number("initial_epoch", initial_epoch, 0), optional_number("epochs", epochs, 0)
        steps = optional_number("steps_per_epoch", steps_per_epoch)
        validation_steps = optional_number("validation_steps", validation_steps)
        arrays, held_out = (x, y, sample_weight), None
        if validation_data is not None:
            held_out = data.unpack_validation(validation_data)
        elif validation_split:
            arrays, held_out = data.split_validation(*arrays, validation_split)
        with ExitStack() as stack:
            training = jobs.opened(
                self, Purpose.FIT, arrays, batch_size, steps, loader_options, shuffle=shuffle, class_weight=class_weight
            )
            phase, stream = stack.enter_context(training)
            params = {"verbose": verbose, "epochs": epochs, "steps": steps or stream.steps}
            hooks = stack.enter_context(closing(CallbackList(callbacks, True, verbose != 0, self, **params)))
            validate = None
            if held_out is not None:
                reading = validation_batch_size or batch_size, validation_steps, data.validation_options(loader_options)
                validation = stack.enter_context(jobs.opened(self, Purpose.EVALUATE, held_out, *reading))
                validate = partial(jobs.evaluate, *validation, hooks, validation_steps)
            stack.callback(setattr, self, "run", self.run)
            self.stop_training = False
            self.run = Run(phase, stream, hooks, span, steps, validate, validation_freq)
            self.run.validation_stream = validation[1] if validate else None
            self.run.execute()
        assert self.history is not None
        return self.history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        *,
        loader_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """The loss and metrics over the data: one number, a list in the order of `metrics_names`, or a dict."""
        self._require_compiled("evaluate")
        steps = optional_number("steps", steps)
        job = jobs.opened(self, Purpose.EVALUATE, (x, y, sample_weight), batch_size, steps, loader_options)
        with (
            jobs.aside(self),
            job as (phase, stream),
            self._callbacks(callbacks, verbose, steps or stream.steps) as hooks,
        ):
            progress = Progress(lambda: self.strategy.poll(self.stop_evaluating))
            return self._results(jobs.evaluate(phase, stream, hooks, steps, progress), return_dict)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
        *,
        activation: Any = None,
        loader_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """What the module returns for each row, in order, as NumPy. `activation` is "softmax" or "sigmoid"."""
        if not (verbose or callbacks or steps) and jobs.is_one_batch(x, batch_size):
            return self.predict_on_batch(x, activation=activation)
        steps = optional_number("steps", steps)
        job = jobs.opened(self, Purpose.PREDICT, (x, None, None), batch_size, steps, loader_options)
        with (
            jobs.aside(self),
            job as (phase, stream),
            self._callbacks(callbacks, verbose, steps or stream.steps) as hooks,
        ):
            return jobs.predict(phase, stream, hooks, steps, self._activation(activation))

    def predict_batches(
        self,
        x: Any,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        activation: Any = None,
        loader_options: Mapping[str, Any] | None = None,
    ) -> Iterator[Any]:
        """As `predict`, but yields one batch at a time, for outputs that would not fit in memory."""
        with jobs.opened(self, Purpose.PREDICT, (x, None, None), batch_size, steps, loader_options) as (_, stream):
            for batch in islice(stream.batches(), steps):
                yield jobs.predict_batch(self, batch, self._activation(activation), stream.shard)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Take one step on this batch, and return its loss and metrics as `evaluate` does."""
        self._require_compiled("train_on_batch")
        logs = jobs.score_batch(self, Purpose.FIT, data.as_batch(x, y, sample_weight), class_weight)
        return self._results(logs, return_dict)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        """`evaluate`, for one batch."""
        self._require_compiled("test_on_batch")
        return self._results(jobs.score_batch(self, Purpose.EVALUATE, data.as_batch(x, y, sample_weight)), return_dict)

    def predict_on_batch(self, x: Any, *, activation: Any = None) -> Any:
        """`predict`, for one batch."""
        return jobs.predict_batch(self, data.as_batch(x), self._activation(activation))

    def __call__(self, *inputs: Any, training: bool | None = None, **keywords: Any) -> Any:
        """The module's outputs, as tensors. Inside a step it runs in the step's mode; outside, it infers."""
        return jobs.call(self, inputs, keywords, training)

    def build(self, x: Any = None, *, input_shape: Sequence[int | None] | None = None) -> None:
        """Build lazy layers on an example batch, or on a shape such as `(None, 8)`. `fit` does this itself."""
        jobs.build(self._runtime, x if input_shape is None else tuple(input_shape))

    def get_weights(self) -> list[np.ndarray]:
        """Copies of the parameters and buffers, in the order of the module's `state_dict`."""
        return get_weights(self._runtime)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Load what `get_weights` returned. Nothing changes unless all of it fits."""
        set_weights(self._runtime, weights)

    def save(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write the weights, compile settings and optimizer state to one HDF5 file, whatever its suffix."""
        saving.save_model(self, filepath, overwrite)

    def load(self, filepath: PathLike) -> None:
        """Restore in place all that `save` wrote."""
        saving.restore_model(self, filepath)

    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write the parameters and buffers: as safetensors if the name ends in ".safetensors", else as HDF5."""
        saving.save_weights(self, filepath, overwrite)

    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False) -> Any:
        """Load weights from one of our files, safetensors, or a PyTorch state dict."""
        return saving.load_weights(self, filepath, skip_mismatch)

    def export(
        self,
        filepath: PathLike,
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        activation: Any = None,
        **options: Any,
    ) -> None:
        """Write the module for inference, with a dynamic batch axis, as "onnx" or "torch_export" (for ".pt2").

        `input_signature` is an example batch, by default the latest one. `options` are `input_names`, `output_names`,
        `opset_version`, `dynamic_axes`, `verify` and `overwrite`.
        """
        x = self.example_input if input_signature is None else jobs.placed_input(self, input_signature)
        export_model(self, filepath, format, x, self._activation(activation), **options)
        if verbose and self.is_main_process:
            print(f"Exported to {filepath}.")

    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = True,
        show_trainable: bool = False,
        layer_range: Sequence[str] | None = None,
        *,
        x: Any = None,
    ) -> None:
        """Print each layer's parameter count, and its output shape for the example batch `x` or the latest batch."""
        text = summarize(self, x, line_length, positions, expand_nested, show_trainable, layer_range)
        if self.is_main_process:
            (print_fn or print)(text)

    def count_params(self) -> int:
        """The number of weights, with BatchNorm's running statistics as in Keras. Shared ones count once."""
        return count_params(self.module)

    def find_learning_rate(
        self, x: Any, y: Any = None, *, start: float = 1e-6, end: float = 10.0, steps: int = 100, **options: Any
    ) -> LearningRateSweep:
        """Try `steps` updates at growing rates, and leave the model as it was. `options` go to `fit`.

        The result has a `suggestion` and a `plot()`.
        """
        return find_learning_rate(self, x, y, start, end, steps, **options)

    def state_dict(self) -> State:
        """The state of the module, optimizers and loss scalers. A subclass adds its own, to have it saved."""
        updater = self._runtime.updater
        return {
            "module": self.strategy.module_state(self.module),
            "optimizers": {key: optimizer.state_dict() for key, optimizer in updater.optimizers.items()},
            "scalers": {key: scaler.state_dict() for key, scaler in updater.scalers.items()},
            "losses": {name: p.detach() for name, p in self._runtime.objective.loss_parameters().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""
        self.strategy.load_module_state(self.module, state["module"])
        self._runtime.build()
        for key, optimizer in self.optimizers.items():
            if key in state["optimizers"]:
                optimizer.load_state_dict(state["optimizers"][key])
        for key, scaler in self._runtime.updater.scalers.items():
            if key in state["scalers"]:
                scaler.load_state_dict(state["scalers"][key])
        for name, parameter in self._runtime.objective.loss_parameters().items():
            if name in state.get("losses", {}):
                parameter.detach().copy_(state["losses"][name].view_as(parameter))

    def get_compile_config(self) -> State | None:
        """The arguments of `compile`, as plain data."""
        return compile_config(self._runtime) if self.compiled else None

    def compile_from_config(self, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> None:
        """Compile as `get_compile_config` describes."""
        Model.compile(self, **compile_arguments(config, custom_objects or {}))

    def forward_arguments(self, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments that the module's `forward` gets for inputs `x`."""
        return self._runtime.signature.bind(x)

    def metric_direction(self, key: str) -> str | None:
        """Whether the logged value `key` improves "up" or "down", or None if that is not known."""
        return jobs.direction(self, key.removeprefix("val_"))

    @property
    def module(self) -> nn.Module:
        """Your own module, never a wrapper."""
        return self._runtime.module

    @property
    def device(self) -> torch.device:
        """Where this process computes."""
        return self.strategy.device

    @property
    def precision(self) -> str:
        """The name of the precision policy."""
        return self._runtime.precision.name

    @property
    def strategy(self) -> Strategy:
        """How the work is shared: its `rank` and `size` number the processes."""
        return self._runtime.strategy

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.strategy.rank == 0

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by submodule name. One that was given alone has the key ""."""
        return self._runtime.updater.optimizers

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the dict of them if `compile` was given a dict."""
        return self.optimizers.get("", self.optimizers or None)

    @property
    def loss(self) -> Any:
        """The `loss` that `compile` was given. A subclass may use the name for something else."""
        return vars(self).get("loss", self._runtime.objective.arguments["loss"])

    @loss.setter
    def loss(self, value: Any) -> None:
        vars(self)["loss"] = value

    @property
    def metrics_names(self) -> list[str]:
        """The names of the numbers that `evaluate` returns."""
        return self._runtime.cache.get("names") or [metric.name for metric in self.metrics]

    @property
    def execution_path(self) -> str | None:
        """How the latest step ran, and why no faster way was taken."""
        return None if self._runtime.last_path is None else str(self._runtime.last_path)

    @property
    def last_batch(self) -> Any:
        """The latest `(x, y, sample_weight)`, on the device."""
        return self._runtime.last_batch

    @property
    def last_outputs(self) -> Any:
        """The module's latest outputs, detached."""
        return map_tensors(lambda tensor, _: tensor.detach(), self._runtime.last_outputs)

    @property
    def example_input(self) -> Any:
        """The inputs of the latest batch, or None. A ported model knows its shapes before it has seen any."""
        if not self.last_batch and hasattr(self.module, "make_example_input"):
            return self.module.make_example_input(self.device)  # type: ignore[operator]
        return self.last_batch and self.last_batch[0]

    def _require_compiled(self, verb: str) -> None:
        if not self.compiled:
            raise ValueError(f'Call compile() before {verb}(), as in model.compile(optimizer="adam", loss="mse").')

    def _callbacks(self, callbacks: Any, verbose: int | str, steps: int | None) -> closing[CallbackList]:
        return closing(CallbackList(callbacks, False, verbose != 0, self, verbose=verbose, epochs=1, steps=steps))

    def _activation(self, activation: Any) -> Any:
        return activation and get_activation(activation, self._runtime.objective.class_axis)

    def _results(self, logs: dict[str, float], return_dict: bool) -> Any:
        self._runtime.cache["names"] = list(logs)
        values = list(logs.values())
        return logs if return_dict else values[0] if len(values) == 1 else values
