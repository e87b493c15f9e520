"""How a batch's inputs become the arguments of `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from kerastorch._torch import uncompiled
from kerastorch.utils.errors import did_you_mean

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
TARGET_NAMES = ("labels", "targets")


class ForwardSignature:
    """Spreads tuples and mappings over `forward`'s parameters where the signature asks for that."""

    def __init__(self, module: nn.Module) -> None:
        parameters = inspect.signature(uncompiled(module).forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        # A parameter with a default such as False or 0.5 is a setting, not a place for an input.
        self._positional = [p.name for p in named if p.kind != p.KEYWORD_ONLY and p.default in (p.empty, None)]
        self._any_positional = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self._any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.target_name = next((name for name in TARGET_NAMES if name in self._names), None)

    def bind(self, x: Any, y: Any = None) -> Arguments:
        """The arguments for inputs `x`, and for targets `y` if they are given and `forward` names them."""
        targets = {self.target_name: y} if y is not None and self.target_name else {}
        if isinstance(x, Mapping):
            return self._by_name(x, targets)
        if type(x) in (tuple, list):
            return self._by_position(x, targets), targets
        return (x,), targets

    def _by_name(self, x: Mapping[str, Any], targets: dict[str, Any]) -> Arguments:
        missing = [name for name in self._required if name not in x and name not in targets]
        unknown = [] if self._any_keyword else [key for key in x if key not in self._names]
        if not missing and not unknown:
            return (), {**x, **targets}
        takes_mapping = len(set(self._required) - set(targets)) == 1 or (self._any_positional and not missing)
        if takes_mapping and not (len(self._names) > 1 and any(key in self._names for key in x)):
            return (x,), targets
        problem = f"has no parameter {unknown[0]!r}" if unknown else f"also needs {missing[0]!r}"
        raise ValueError(
            f"x has the keys {list(x)}, but forward({', '.join(self._names)}) {problem}."
            f"{did_you_mean(unknown[0], self._names) if unknown else ''} Name the inputs as forward does."
        )

    def _by_position(self, x: Any, targets: dict[str, Any]) -> tuple[Any, ...]:
        # A detector's images, in a list or a tuple of any length, are one input.
        if self._positional[1:] == ["targets"] and self._required == self._positional[:1]:
            return (x,)
        optional_target = self.target_name not in self._required and isinstance(x, list)
        places = [name for name in self._positional if name != self.target_name or not (targets or optional_target)]
        required = [name for name in places if name in self._required]
        if self._any_positional or (len(required) <= len(x) <= len(places) and (len(places) > 1 or type(x) is tuple)):
            return tuple(x)
        if len(required) > 1:
            raise ValueError(f"x holds {len(x)} inputs, but forward takes {len(places)}: {', '.join(places)}.")
        return (x,)
