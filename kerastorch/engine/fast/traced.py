"""Keeps a phase's programs: records one for each shape of batch that repays it, and again when the module changes."""

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from kerastorch.engine.fast.program import Program, describe, watch_step
from kerastorch.engine.fast.purity import Impure, Watch
from kerastorch.engine.runtime import Purpose
from kerastorch.optimizers import Optimizer

if TYPE_CHECKING:
    from kerastorch.engine.phase import Batch, Phase

# Recording and checking a replay costs about as much as this many replays save.
STEPS_THAT_REPAY_RECORDING = {Purpose.FIT: 24, Purpose.EVALUATE: 200, Purpose.PREDICT: 200}
MAX_PROGRAMS = 16
MAX_RECORDINGS = 48
MAX_COMPILED_UPDATE = 1 << 17  # elements of one weight


class TracedStep:
    """Stands in for `Phase.compute`. Raises `Impure`, having done nothing, if the step cannot be recorded."""

    def __init__(self, phase: "Phase", compiles: bool) -> None:
        self.compiles = compiles
        self.hooked = False
        self.program: Program | None = None  # the latest to run
        self._phase = phase
        self._programs: dict[Hashable, Program] = {}
        self._seen: Counter[Hashable] = Counter()
        self._repays = STEPS_THAT_REPAY_RECORDING[phase.purpose]
        self._optimizer: Any = None
        self._stale = True
        self._recordings = 0
        self._watch: Watch | None = None
        # A user's optimizer, constraint or metric runs between two programs, and may for one rebind a weight's `.data`.
        runtime = phase.runtime
        self._interleaved = (phase.purpose is Purpose.FIT and runtime.updater.runs_user_code) or (
            phase.purpose is not Purpose.PREDICT and not all(metric.additive for metric in runtime.objective.metrics)
        )

    def expect(self, example: "Batch", steps: int) -> None:
        """Learn that this many batches like `example` are coming."""
        self._seen[describe(example)[1]] += self._repays if self.compiles else steps

    def refresh(self) -> None:
        """Look at the watched state before the next program runs."""
        self._stale = True

    def run(self, batch: "Batch") -> tuple[Any, Any]:
        """Run the step, as a program if there is one or it is time for one."""
        phase = self._phase
        tensors, signature = describe(batch)
        if self._seen[signature] < self._repays:
            # A compiled step rounds in its own way, so which batches it takes must not depend on a count.
            if not self.compiles and len(self._seen) < 4096:
                self._seen[signature] += 1
            return phase.compute(batch)
        if self._stale or self._interleaved:
            self._check()
        if self.hooked:
            return phase.compute(batch)
        updater = phase.runtime.updater
        key = (signature, updater.begin()) if self._optimizer else signature
        program = self._programs.get(key) or self._record(batch, key)
        if program is None:
            return phase.compute(batch)
        self.program, updater.begun = program, False
        return program(phase, batch, tensors)

    def _check(self) -> None:
        phase, self._stale = self._phase, False
        runtime = phase.runtime
        updates = self.compiles and phase.purpose is Purpose.FIT and not phase.observed
        optimizer = runtime.updater.traceable() if updates and not runtime.updater.runs_user_code else None
        self._optimizer = None if optimizer is None or _is_quicker_alone(optimizer) else optimizer
        place = ("programs", phase.purpose, phase.set_modes, self.compiles, self._optimizer is None)
        self._programs = runtime.cache.setdefault(place, {})
        # The programs were recorded one after another, with no change between, so one speaks for all.
        first = next(iter(self._programs.values()), None)
        if first and not first.is_valid(phase):
            self._programs.clear()
            if not self.compiles:  # What changed once may change at every step, so wait and see.
                self._seen.clear()
        if first and self._programs:
            self._watch = first.watch
        elif not (self._watch and self._watch.unchanged()):
            self._watch = watch_step(phase, self.compiles)
        self.hooked = bool(self._watch.hooks())
        if self._optimizer and not self._programs:
            self._optimizer.allocate(i for i, p in enumerate(self._optimizer.parameters) if p.requires_grad)

    def _record(self, batch: "Batch", key: Hashable) -> Program | None:
        if len(self._programs) >= MAX_PROGRAMS:
            if not self.compiles:
                return None
            self._programs.clear()
        self._recordings += 1
        if self._recordings > MAX_RECORDINGS:
            raise Impure("the state that it reads changes too often")
        try:
            self._programs[key] = Program(self._phase, batch, self.compiles, self._optimizer is not None)
        except Impure:
            raise
        except Exception as error:  # If the step itself is at fault, its eager run says so.
            raise Impure(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}") from error
        return self._programs[key]


def _is_quicker_alone(optimizer: Optimizer) -> bool:
    """On a CPU, Inductor's loops over large weights lose to PyTorch's, by far where a gradient has another layout."""
    return any(weight.is_cpu and weight.numel() > MAX_COMPILED_UPDATE for weight in optimizer.parameters)
