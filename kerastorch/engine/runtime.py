"""A module on its device, and the parts from which every step is made: forward, loss, update and metrics."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kerastorch.devices.placement import Placement
from kerastorch.devices.precision import Precision, widen
from kerastorch.devices.strategy import Strategy
from kerastorch.engine.arguments import ForwardSignature
from kerastorch.engine.fast.memory import make_room
from kerastorch.engine.modes import Modes, apply_trainable_flags
from kerastorch.engine.objective import Objective
from kerastorch.engine.pairing import own_losses
from kerastorch.engine.probe import is_lazy, with_settled_integers
from kerastorch.engine.update import Updater
from kerastorch.metrics import Mean
from kerastorch.utils.checks import whole_number

if TYPE_CHECKING:
    from kerastorch.engine.phase import Phase


class Purpose(enum.StrEnum):
    """The values are Keras's words, as in `test_step` and `on_test_batch_end`."""

    FIT = "train"
    EVALUATE = "test"
    PREDICT = "predict"


class Runtime:
    """What outlives a call to `fit`, `evaluate` or `predict`."""

    def __init__(self, module: nn.Module, strategy: Strategy, precision: str) -> None:
        self.module = module
        self.strategy = strategy
        self.precision = Precision(precision, strategy.device)
        self.signature = ForwardSignature(module)
        self.call: Callable[..., Any] = module
        self.objective = Objective()
        self.updater = Updater(None, self.precision, strategy)
        self.run_eagerly = False
        self.jit_compile: bool | str = "auto"
        self.steps_per_execution = 1
        self.stepping: Phase | None = None  # whose step is running
        self.open_phases: list[Phase] = []
        self.loss_tracker = Mean(name="loss")  # for custom steps that update `model.metrics` as in Keras
        self.last_batch: Any = None
        self.last_outputs: Any = None
        self.last_path: object = None
        self.cache: dict[Any, Any] = {}  # plans and fast paths, until the next compile
        make_room(module)
        strategy.place(module)

    def __getstate__(self) -> dict[str, Any]:
        # Plans hold closures, and the last outputs a graph. A copy or a pickle makes its own.
        return vars(self) | {"cache": {}, "last_outputs": None, "last_path": None}

    def compile(
        self, optimizer: Any, objective: Objective, run_eagerly: bool, steps_per_execution: int, jit_compile: bool | str
    ) -> None:
        """Take new settings. If any is refused, the old ones stay."""
        if jit_compile not in (True, False, "auto"):
            raise ValueError(f'jit_compile must be True, False or "auto", not {jit_compile!r}.')
        steps_per_execution = whole_number("steps_per_execution", steps_per_execution)
        updater = Updater(optimizer, self.precision, self.strategy)
        objective.penalties(self.module)
        if not is_lazy(self.module):
            self._distribute(updater)
        self.updater, self.objective, self.cache = updater, objective, {}
        self.run_eagerly, self.steps_per_execution, self.jit_compile = run_eagerly, steps_per_execution, jit_compile

    def build(self, x: Any = None) -> bool:
        """Build lazy layers on `x`, place, shard and bind the optimizers. False if lazy layers remain."""
        self.strategy.place(self.module)
        self.signature.read_first_layer(self.module)
        if x is not None and is_lazy(self.module):
            modes = Modes(self.module)
            modes.infer()
            try:
                with torch.no_grad():
                    with_settled_integers(Placement(self.module, self.strategy.device), x, self._call_bare)
            finally:
                modes.restore()
        if is_lazy(self.module):
            return False
        self._distribute(self.updater)
        return True

    def _distribute(self, updater: Updater) -> None:
        apply_trainable_flags(self.module.modules())
        if self.strategy.size > 1:  # Sharding replaces the parameters, so a torch optimizer must learn their names.
            updater.bind(self.module)
        self.call = self.strategy.distribute(self.module)
        updater.bind(self.module)

    def forward(self, x: Any, y: Any = None) -> Any:
        """The module's outputs, never in half precision. It is given `y` only if it computes its own loss."""
        if self.objective.losses is not None:
            y = None
        if y is None and type(x) is Tensor and x.ndim != self.signature.rank_without_channel:
            return self.invoke((x,), {})
        return self.invoke(*self.signature.bind(x, y))

    def invoke(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call the module, through whatever spreads it over devices."""
        outputs = self.stepping.path.call(args, kwargs) if self.stepping else self.call(*args, **kwargs)
        if self.precision.dtype or type(outputs) is not Tensor or outputs.dtype is not torch.float32:
            outputs = widen(outputs)
        self.last_outputs = outputs
        return outputs

    def loss(self, phase: "Phase", y: Any, y_pred: Any, weight: Any) -> Tensor:
        """The total loss of a batch. Each term is also reported to the phase's tally."""
        tally, total, terms = phase.tally, None, self._loss_terms(phase, y, y_pred, weight)
        for name, scale, value, count in terms:
            tally.log(name, value, count, scale)
            if phase.balance and count is not None:
                value = phase.balance(name, value, count, len(terms))
            value = value if scale == 1.0 else value * scale
            total = value if total is None else total + value
        assert total is not None
        return total

    def measure(self, phase: "Phase", x: Any, y: Any, y_pred: Any, weight: Any) -> None:
        """Add a batch to the compiled metrics."""
        if not self.objective.metrics:
            return
        if y is None and isinstance(x, Mapping):
            y = x.get(self.signature.target_name)
        terms = phase.plan.metrics
        if terms is None:
            terms = phase.plan.settle_metrics(y, y_pred, weight)
            phase.tally.metrics |= {term.key: term.metric for term in terms}
        phase.measure(terms, y, y_pred, weight)

    def _loss_terms(self, phase: "Phase", y: Any, y_pred: Any, weight: Any) -> list[tuple[str, float, Tensor, Any]]:
        if self.objective.losses is None:
            terms = self._own_loss_terms(y_pred, weight)
        else:
            terms = []
            for name, scale, bound, route in phase.plan.losses or phase.plan.settle_losses(y, y_pred, weight):
                value, count = bound(*route.select(y, y_pred, weight))
                terms.append((name, scale, value, count))
        if phase.penalties or phase.own_penalties:
            penalties = [penalize(self.strategy.whole(p)) for penalize, p in phase.penalties if p.requires_grad]
            penalties += [penalty for penalize in phase.own_penalties if (penalty := penalize()) is not None]
            if penalties:
                terms.append(("_penalty", 1.0, sum(penalties[1:], penalties[0]), None))
        return terms

    def _own_loss_terms(self, y_pred: Any, weight: Any) -> list[tuple[str, float, Tensor, Any]]:
        found = own_losses(y_pred)
        if not found:
            raise NoLossError(
                "compile() was given no loss, and the module's output holds none. Pass loss=, or return a scalar, "
                "a dict with 'loss' or a dict of scalars from forward (y goes to its `labels` or `targets`)."
            )
        if weight is not None:
            raise ValueError("Sample and class weights cannot apply to a loss that the module computes. Pass loss=.")
        scales = self.objective.loss_weights or {}
        if not isinstance(scales, Mapping) or scales.keys() - found.keys():
            raise ValueError(f"loss_weights must be a dict with keys among the module's losses: {list(found)}.")
        return [(name, float(scales.get(name, 1.0)), value.mean(), None) for name, value in found.items()]

    def _call_bare(self, x: Any) -> Any:
        args, kwargs = self.signature.bind(x)
        return self.module(*args, **kwargs)


class NoLossError(ValueError):
    """The module was expected to return its loss, and did not."""
