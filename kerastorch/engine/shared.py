"""What a phase does besides when several processes share each batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from kerastorch.data import Filler, Shard, share_batch
from kerastorch.engine.phase import Batch, Phase
from kerastorch.engine.runtime import Purpose

if TYPE_CHECKING:
    from kerastorch.devices.distributed import Distributed
    from kerastorch.engine.steps import Steps


def new_phase(model: "Steps", purpose: Purpose, class_weight: Mapping[int, float] | None = None) -> Phase:
    """The phase that suits the model's strategy."""
    return (Phase if model._runtime.strategy.size == 1 else SharedPhase)(model, purpose, class_weight)


class SharedPhase(Phase):
    """Weighs this process's part of each batch, so that all parts together make the step of a single process."""

    _is_filler = False

    @property
    def _strategy(self) -> "Distributed":
        return cast("Distributed", self.runtime.strategy)

    @contextmanager
    def job(self, is_fit: bool = False) -> Iterator[None]:
        self._strategy.agree_on_weights(self.runtime.module, again=is_fit)
        with self._strategy.own_random_numbers() if self.purpose is Purpose.FIT else nullcontext():
            yield

    def share(self, batch: Batch) -> Any:
        strategy = self._strategy
        return share_batch(batch, Shard(strategy.rank, strategy.size, strategy.gather), self.refuses_single_row)

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), self._strategy.polling(every_step=self.observed or not self.built_in):
            yield
        if self.purpose is Purpose.FIT:  # Each process's BatchNorm has kept statistics of its own.
            self._strategy.agree_on_weights(self.runtime.module)

    def __call__(self, raw: Any) -> Any:
        if not isinstance(raw, Filler):
            return super().__call__(raw)
        # The step still runs, since the other processes wait for this one in every collective.
        with self.tally.undone(self.model.metrics):
            self._is_filler = True
            try:
                outputs = super().__call__(raw.batch)
            finally:
                self._is_filler, self.tally.rows = False, 0
        return outputs

    def compute(self, batch: Batch, step: Callable[[Any], Any] | None = None, record: bool = False) -> tuple[Any, Any]:
        strategy = self._strategy
        strategy.weight = 0 if self._is_filler else self.tally.rows
        with strategy.stepping(is_custom=self.custom_step):
            return super().compute(batch, step, record)

    def balance(self, name: str, value: Tensor, count: Tensor | int, terms: int) -> Tensor:
        """Rescale a mean over `count` items, so that weighing it by rows gives the mean over all processes' items."""
        strategy = self._strategy
        if self.purpose is not Purpose.FIT:
            return value
        is_sum = any(term[0] == name and term[2].summed for term in self.plan.losses or ())
        count = 0 if self._is_filler else count
        if self.built_in and terms == 1 and not is_sum:  # The count can be the weight, which saves asking the others.
            strategy.weight = count
            return value
        rows = self.tally.rows
        all_rows, all_items = strategy.total(strategy.weight, count)
        if is_sum:
            return value.detach() + (value - value.detach()) * (all_rows / rows).to(value.dtype)
        return value * torch.where(all_items > 0, count / all_items * all_rows / rows, 0).to(value.dtype)
