"""The one loop. Fit, evaluate and predict differ only in the phase that they hand it."""

import weakref
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from kerastorch.engine.logs import LazyLogs
from kerastorch.engine.phase import Phase
from kerastorch.engine.predictions import Predictions, to_numpy
from kerastorch.engine.runtime import Purpose


class Progress:
    """How far a pass over the data has come, and whether it should end."""

    step = 0

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self.should_stop = should_stop


def run_batches(
    phase: Phase, batches: Iterable[Any], callbacks: Any, progress: Progress, predictions: Predictions | None = None
) -> None:
    """Run the phase on each batch, calling the batch hooks once every `steps_per_execution` batches."""
    begin, end = (_hook(phase, callbacks, f"on_{phase.purpose}_batch_{edge}") for edge in ("begin", "end"))
    group = 1 if callbacks.needs_every_batch else phase.runtime.steps_per_execution
    should_stop, unreported, outputs = progress.should_stop, 0, None
    phase.observed = any(callbacks.runs_user_code(f"on_{phase.purpose}_batch_{edge}") for edge in ("begin", "end"))

    def logs() -> dict[str, Any]:
        if phase.purpose is Purpose.PREDICT:
            return {"outputs": to_numpy(outputs)}
        return dict(sorted(phase.tally.read().items()))

    with phase.active():
        for batch in batches:
            if begin and not unreported:
                begin(progress.step, dict)
            outputs = phase(batch)
            if predictions is not None:
                predictions.add(outputs, phase.tally.rows)
            progress.step += 1
            unreported = progress.step % group
            if not unreported:
                if end:
                    end(progress.step - 1, logs)
                if should_stop():
                    break
        if end and unreported:
            end(progress.step - 1, logs)


def _hook(phase: Phase, callbacks: Any, name: str) -> Callable[[int, Callable[[], Any]], None] | None:
    if not callbacks.overrides(name):
        return None
    method, foreign = getattr(callbacks, name), callbacks.runs_user_code(name)
    bar = callbacks.lone_bar(name)

    def call(index: int, source: Callable[[], Any]) -> None:
        if bar and monotonic() < bar.next_redraw:
            return
        logs = LazyLogs(source)
        if foreign and phase.tally.before_read:
            phase.tally.before_read()
        method(index, logs)
        if foreign:
            # Logs that a callback kept for later must hold this batch's values, not those of the day they are read.
            kept = weakref.ref(logs)
            del logs
            if (survivor := kept()) is not None:
                survivor.fill()
            phase.refresh()

    return call
