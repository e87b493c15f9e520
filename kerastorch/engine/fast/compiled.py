"""The whole step as one compiled program: forward, loss, backward, update and metrics."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from torch import Tensor

from kerastorch._torch import tree_flatten, tree_leaves, tree_unflatten
from kerastorch.engine.fast.purity import Impure, Watch
from kerastorch.engine.fast.tracing import build_program
from kerastorch.engine.logs import Entry
from kerastorch.engine.objective import update_metrics
from kerastorch.engine.runtime import Purpose
from kerastorch.engine.update import LONE
from kerastorch.losses import Sum

if TYPE_CHECKING:
    from kerastorch.engine.phase import Batch, Phase

MAX_COMPILATIONS = 8  # for one `compile` call, over all phases


def flatten(tree: Any) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The tensors in a structure, and what `unflatten` needs to put others in their place."""
    leaves, spec = tree_flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float | None):
            raise Impure(f"a {type(leaf).__name__} goes in or comes out")
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], (
        spec,
        *(... if isinstance(leaf, Tensor) else leaf for leaf in leaves),
    )


def unflatten(tensors: Sequence[Tensor], layout: tuple[Any, ...]) -> Any:
    """Undo `flatten`."""
    remaining = iter(tensors)
    return tree_unflatten([next(remaining) if leaf is ... else leaf for leaf in layout[1:]], layout[0])


def describe(batch: "Batch") -> tuple[list[Tensor], Hashable]:
    """A batch's tensors, and all that a program assumes about them."""
    x, y, weight = batch
    if type(x) is Tensor and type(y) is Tensor and weight is None:
        return [x.contiguous(), y.contiguous()], (x.shape, x.dtype, y.shape, y.dtype)
    tensors, layout = flatten(batch)
    return [t.contiguous() for t in tensors], (layout, *((t.shape, t.dtype) for t in tensors))


class Program:
    """A traced step, valid while its `watch` sees no change. What cannot be traced is done after it, as ever."""

    def __init__(self, phase: "Phase", batch: "Batch", watch: Watch, updates: bool) -> None:
        runtime = phase.runtime
        self.watch = watch
        self._updates = updates
        self._measures = all(metric.additive for metric in runtime.objective.metrics)
        self._variables = _metric_variables(phase)
        self._names: list[tuple[str, float | None]] = []
        self._layout: tuple[Any, ...] = ()
        self._counts: list[Any] | None = None  # if the outputs are just each entry's value and one tensor
        layout = flatten(batch)[1]

        def step(*leaves: Tensor) -> list[Tensor]:
            return self._trace(phase, unflatten(leaves, layout))

        state = [*runtime.module.parameters(), *runtime.module.buffers(), *self._variables]
        state += runtime.updater.optimizers[LONE].tensors() if updates else []
        compiled = runtime.cache.setdefault("graphs", {})
        try:
            self._run = build_program(step, describe(batch)[0], state, compiled, len(compiled) < MAX_COMPILATIONS)
        finally:
            runtime.updater.release_gradients()

    def is_valid(self, phase: "Phase") -> bool:
        """Whether a new trace would be the same, on the same tensors."""
        return self.watch.unchanged() and list(map(id, _metric_variables(phase))) == list(map(id, self._variables))

    def __call__(self, phase: "Phase", tensors: list[Tensor]) -> tuple[Any, Any]:
        results, runtime = self._run(*tensors), phase.runtime
        if self._counts is not None:
            values, counts, outputs, gradients, unmeasured = results, self._counts, results[-1], None, None
        else:
            values, counts, outputs, gradients, unmeasured = unflatten(results, self._layout)
        runtime.last_outputs = outputs
        if unmeasured:
            update_metrics(phase.plan.metrics or [], *unmeasured)
        if gradients:
            for parameter, gradient in zip(runtime.updater.parameters(None), gradients, strict=True):
                parameter.grad = gradient
            runtime.updater.finish(None, ())
        entries = [Entry(name, values[at], counts[at], weight) for at, (name, weight) in enumerate(self._names)]
        return entries, outputs if phase.purpose is Purpose.PREDICT else None

    def _trace(self, phase: "Phase", batch: "Batch") -> list[Tensor]:
        runtime, gradients, unmeasured = phase.runtime, [], []
        with ExitStack() as stack:
            measure = update_metrics if self._measures else lambda _, *pair: unmeasured.extend(pair)
            stack.enter_context(patch.object(phase, "measure", measure))
            if not self._updates:
                collect = lambda *_: gradients.extend(p.grad for p in runtime.updater.parameters(None))  # noqa: E731
                stack.enter_context(patch.object(runtime.updater, "finish", collect))
            entries = list(phase.compute(batch)[0])
        self._names = [(entry.name, entry.loss_weight) for entry in entries]
        values, counts = [entry.value for entry in entries], [entry.count for entry in entries]
        tensors, self._layout = flatten((values, counts, runtime.last_outputs, gradients, unmeasured))
        if type(runtime.last_outputs) is Tensor and len(tensors) == len(values) + 1:
            self._counts = counts
        return [tensor.detach() for tensor in tensors]


def _metric_variables(phase: "Phase") -> list[Tensor]:
    return [variable for term in phase.plan.metrics or () if term.metric.additive for variable in term.metric.variables]


class CompiledStep:
    """Runs batches of the first batch's shape through a program, and traces again when the watch sees a change."""

    def __init__(self, phase: "Phase", example: "Batch") -> None:
        self._phase = phase
        self._signature = describe(example)[1]
        self._programs: dict[Hashable, Program] = {}
        self._optimizer: Any = None
        self._stale = True
        self.hooked = False
        self._traces = 0

    def refresh(self) -> None:
        """Look at the watch before the next step."""
        self._stale = True

    def run(self, batch: "Batch") -> tuple[Any, Any]:
        """As `Phase.compute`. Raises `Impure`, having done nothing, if the step cannot be compiled."""
        phase = self._phase
        tensors, signature = describe(batch)
        if self._stale:
            self._check()
        if signature != self._signature or self.hooked:
            return phase.compute(batch)
        updater = phase.runtime.updater
        key = updater.begin() if self._optimizer else None
        program = self._programs.get(key) or self._trace(batch, key)
        updater.begun = False
        return program(phase, tensors)

    def _check(self) -> None:
        phase, self._stale = self._phase, False
        runtime = phase.runtime
        self._optimizer = None if phase.observed or phase.purpose is not Purpose.FIT else runtime.updater.traceable()
        trained = len(runtime.updater.parameters(None))
        place = (phase.purpose, self._signature, phase.set_modes, self._optimizer is None, trained)
        self._programs = runtime.cache.setdefault(place, {})
        if not all(program.is_valid(phase) for program in self._programs.values()):
            self._programs.clear()
        watch = next(iter(self._programs.values())).watch if self._programs else self._watch()
        self.hooked = bool(watch.hooks())
        if self._optimizer and not self._programs:
            self._optimizer.allocate(i for i, p in enumerate(self._optimizer.parameters) if p.requires_grad)

    def _trace(self, batch: "Batch", key: Hashable) -> Program:
        self._traces += 1
        if self._traces > 4 * MAX_COMPILATIONS:
            raise Impure("the state that it reads changes too often")
        if len(self._programs) > 1:
            self._programs.clear()
        watch = self._watch()
        try:
            self._programs[key] = Program(self._phase, batch, watch, self._optimizer is not None)
        except Impure:
            raise
        except Exception as error:  # If the step itself is at fault, its uncompiled run says so.
            raise Impure(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}") from error
        return self._programs[key]

    def _watch(self) -> Watch:
        runtime = self._phase.runtime
        objective = runtime.objective
        if self._phase.purpose is Purpose.PREDICT:
            return Watch([runtime.module])
        traced = [metric for metric in objective.metrics if metric.additive]
        losses = [part for loss in tree_leaves(objective.losses) for part in _parts(loss)]
        return Watch([runtime.module, *losses, *traced, *objective.regularizers.values()])


def _parts(loss: Any) -> list[Any]:
    return [part for term, _ in loss.terms.values() for part in _parts(term)] if isinstance(loss, Sum) else [loss]
