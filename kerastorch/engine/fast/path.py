"""Chooses how a phase's step runs: from the job's shape and the module's code, never from a clock."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from kerastorch.engine.fast.deferred import DeferredMetrics
from kerastorch.engine.fast.kernels import Kernels
from kerastorch.engine.fast.purity import Impure, Watch
from kerastorch.engine.runtime import Purpose

if TYPE_CHECKING:
    from kerastorch.engine.fast.compiled import CompiledStep
    from kerastorch.engine.phase import Batch, Phase

# Compiling saves a small step about 100 microseconds, and costs about 20 seconds.
STEPS_THAT_REPAY_COMPILING = 200_000


class Path:
    """Layers the tuned paths over the plain step. Each steps aside when it cannot be sure of the same result."""

    def __init__(self, phase: "Phase") -> None:
        self._phase = phase
        self._compiled: CompiledStep | None = None
        self._not_compiled = "the job is too short to repay it"
        self._may_compile = False
        self._kernels: Kernels | None = None
        self._no_kernels: str | None = "no call has been planned"
        self._watch: Watch | None = None
        self._stale = True
        self._hooked = False
        self._idle: set[Any] = set()  # input shapes for which no kernel is swapped
        self._example: Batch | None = None

    def choose(self, example: "Batch") -> None:
        """Decide what may be tried, once the plan is settled."""
        phase, runtime = self._phase, self._phase.runtime
        if runtime.run_eagerly:
            self._not_compiled = self._no_kernels = "run_eagerly=True"
            return
        if phase.built_in and all(metric.additive for metric in runtime.objective.metrics):
            phase.measure = deferred = DeferredMetrics()
            phase.tally.before_read = deferred.flush
        self._no_kernels = _obstacle(
            {
                "the step is custom": phase.custom_step,
                "they are for float32 on a CPU": runtime.strategy.device.type != "cpu" or runtime.precision.dtype,
            }
        )
        obstacle = _obstacle(
            {
                "jit_compile=False": not runtime.jit_compile,
                "the step is custom": not phase.built_in or phase.model._overrides("prepare_outputs", "minimize"),
                "several devices share the step": runtime.strategy.size > 1 or runtime.call is not runtime.module,
                "float16 skips the steps that overflow": phase.purpose is Purpose.FIT and runtime.updater.scalers,
                "the optimizer runs the step several times": runtime.updater.needs_closure,
                "on a GPU it needs jit_compile=True": runtime.strategy.device.type != "cpu"
                and runtime.jit_compile == "auto",
            }
        )
        self._example, self._may_compile = example, not obstacle
        if obstacle:
            self._give_up_compiling(obstacle)
        elif runtime.jit_compile != "auto":
            self._start_compiling()

    def begin_epoch(self, certain_steps: int) -> None:
        """Choose afresh for an epoch of a fit that will have taken at least this many steps."""
        self._idle.clear()
        if self._may_compile and not self._compiled and certain_steps >= STEPS_THAT_REPAY_COMPILING:
            self._start_compiling()

    def refresh(self) -> None:
        """Take in what may have changed since the last batch."""
        self._stale = True
        if self._compiled:
            self._compiled.refresh()

    def run(self, batch: "Batch") -> tuple[Any, Any]:
        """As `Phase.compute`."""
        if self._compiled:
            try:
                return self._compiled.run(batch)
            except Impure as reason:
                self._give_up_compiling(str(reason))
        return self._phase.compute(batch)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The module's forward pass, on the quickest kernels."""
        module = self._phase.runtime.call
        shape = args[0].shape if len(args) == 1 and not kwargs and type(args[0]) is Tensor else None
        if self._no_kernels or shape in self._idle:
            return module(*args, **kwargs)
        if self._stale:
            self._check()
        if self._kernels is None or self._hooked:
            return module(*args, **kwargs)
        shape = shape or tuple(getattr(leaf, "shape", None) for leaf in (*args, *kwargs.values()))
        if shape in self._idle:
            return module(*args, **kwargs)
        swaps = self._kernels.swaps
        outputs = self._kernels.call(module, args, kwargs)
        if self._kernels.swaps == swaps and len(self._idle) < 4096:
            self._idle.add(shape)
        return outputs

    def __str__(self) -> str:
        compiled = "compiled" if self._compiled else f"eager (not compiled: {self._not_compiled})"
        if self._compiled and self._compiled.hooked:
            compiled = "eager (not compiled: the module has hooks)"
        if self._kernels and self._kernels.used and not self._hooked:
            return f"{compiled}; tuned kernels: {', '.join(sorted(self._kernels.used))}"
        reason = self._no_kernels or ("the module has hooks" if self._hooked else "none would be quicker")
        return f"{compiled}; stock kernels ({reason})"

    def _check(self) -> None:
        self._stale = False
        if self._watch is None or not self._watch.unchanged():
            try:
                self._watch = Watch([self._phase.runtime.module])
            except Impure as reason:
                self._no_kernels, self._kernels = str(reason), None
                return
            self._kernels = Kernels(not self._watch.aliases, self._phase.built_in)
        # Another's hook may keep an activation, and expect PyTorch's layout of it.
        self._hooked = any(not _is_ours(hook) for hook in self._watch.hooks())

    def _start_compiling(self) -> None:
        from kerastorch.engine.fast.compiled import CompiledStep

        assert self._example is not None
        try:
            self._compiled = CompiledStep(self._phase, self._example)
        except Impure as reason:
            self._give_up_compiling(str(reason))

    def _give_up_compiling(self, reason: str) -> None:
        runtime = self._phase.runtime
        self._compiled, self._may_compile, self._not_compiled = None, False, reason
        if runtime.jit_compile is True and not runtime.cache.get("warned"):
            runtime.cache["warned"] = True
            warnings.warn(f"jit_compile=True, but the step runs uncompiled: {reason}.", stacklevel=2)


def _obstacle(candidates: Mapping[str, Any]) -> str | None:
    return next((reason for reason, applies in candidates.items() if applies), None)


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("kerastorch.")
