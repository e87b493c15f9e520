"""The small interfaces that the layers of the package share."""

import os
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

# Nested dicts (str or int keys), lists and tuples of tensors, arrays, None, bools, numbers and strings.
State: TypeAlias = dict[str, Any]
Logs: TypeAlias = dict[str, Any]
PathLike: TypeAlias = str | os.PathLike[str]


@runtime_checkable
class Stateful(Protocol):
    """Anything that is saved, resumed or snapshotted. As in PyTorch, the state may alias live tensors."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
