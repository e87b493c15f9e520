"""Objects described as plain data, and rebuilt from a closed list of names."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

from kerastorch.utils.errors import did_you_mean


class Configurable:
    """Remembers its constructor's arguments, so that no subclass has to write `get_config`."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance._arguments = (args, kwargs)
        return instance

    def get_config(self) -> dict[str, Any]:
        """The keyword arguments that build an equal object."""
        args, kwargs = self._arguments
        return dict(zip(inspect.signature(self.__init__).parameters, args, strict=False)) | kwargs  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Build an object from `get_config`'s result."""
        return cls(**config)


def serialize(value: Any) -> Any:
    """Describe `value` as state. Functions and foreign objects leave only their names."""
    if value is None or isinstance(value, bool | int | float | str) or hasattr(value, "__array__"):
        return value
    if isinstance(value, Mapping):
        return {key: serialize(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [serialize(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    owner = value if hasattr(value, "__qualname__") else type(value)
    described = {"__object__": owner.__name__, "package": ".".join(owner.__module__.split(".")[:2])}
    if owner is not value:
        described["config"] = serialize(value.get_config()) if hasattr(value, "get_config") else None
    return described


def deserialize(value: Any, known: Mapping[tuple[str, str], Any], custom_objects: Mapping[str, Any]) -> Any:
    """Undo `serialize`. Names come from `custom_objects` or `known[package, name]`; nothing is imported."""
    if isinstance(value, list | tuple):
        return type(value)(deserialize(item, known, custom_objects) for item in value)
    if not isinstance(value, Mapping):
        return value
    if "__object__" not in value:
        return {key: deserialize(item, known, custom_objects) for key, item in value.items()}
    name = value["__object__"]
    found = custom_objects.get(name, known.get((value["package"], name)))
    if found is None or (value.get("config", {}) is None and isinstance(found, type)):
        raise ValueError(
            f"The model was compiled with {name!r}, which a file cannot rebuild.{did_you_mean(name, custom_objects)} "
            f"Pass custom_objects={{{name!r}: <the function or object>}}, or compile=False."
        )
    if not isinstance(found, type) or "config" not in value:
        return found
    config = deserialize(value["config"], known, custom_objects)
    return found.from_config(config) if hasattr(found, "from_config") else found(**config)
