"""Reads a forward pass's code to learn whether it depends on nothing but its inputs and on state that can be watched.

A trace freezes whatever Python decided while it was made, and a swapped kernel must not meet code that runs twice or
keeps activations. The reading is static, so branches that the first batch did not take count too. Whatever it does
not understand, it refuses.
"""

import argparse
import collections
import dis
import enum
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptFunction

from kerastorch._torch import MODULE_HOOKS, global_module_hooks, tensor_hooks

_MAX_OBJECTS = 100_000
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_IMMUTABLE = (*_SCALARS, enum.Enum, range, slice, np.generic, torch.dtype, torch.device, torch.memory_format)
_PURE_PACKAGES = {"torch", "math", "cmath", "operator", "_operator", "typing", "abc", "itertools", "builtins", "numpy"}
_PURE_PACKAGES |= {"functools", "_functools", "collections"}
_IMPURE_PARTS: tuple[str, ...] = (
    "torch.utils",
    "torch.autograd",
    "torch._dynamo",
    "torch._functorch",
    "torch.jit._script",
)
_IMPURE_PARTS += ("torch.distributed", "torch.nn.parallel", "torch.ao", "torch.random", "numpy.random")
_GRAD_MODES = ("torch.autograd.grad_mode", "torch.utils._contextlib")
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Row", "field").field))  # type: ignore[attr-defined]
_HEAP_TYPE = 1 << 9
_CONSTRUCTORS = ("__init__", "__post_init__")
# fmt: off
_IMPURE_NAMES = {
    "print", "input", "open", "next", "id", "eval", "exec", "globals", "vars", "setattr", "delattr", "__dict__",
    "random", "checkpoint", "checkpoint_sequential", "autograd", "backward", "grad", "func", "vmap", "compile",
    "manual_seed", "set_rng_state", "retain_grad", "requires_grad_", "train", "add_module", "distributed", "ops",
    "as_strided", "data_ptr", "untyped_storage", "is_contiguous", "autocast", "__setattr__", "save", "load", "seed",
}
_MUTATORS = {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "setdefault", "add", "sort",
             "reverse", "discard", "fill"}
# fmt: on
_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "contiguous"}
# What Python or PyTorch may look up on an object without the user's code naming it.
_PROTOCOLS = "call getattr getattribute get getitem missing iter next len bool float int index contains enter exit neg"
_OPERATORS = "add sub mul matmul truediv floordiv mod pow eq lt le gt ge"
_IMPLICIT = {"forward", "call", "regularization_loss", "update_state", "weight", "bias"}
_IMPLICIT |= {f"__{name}__" for name in _PROTOCOLS.split()}
_IMPLICIT |= {f"__{side}{name}__" for side in ("", "r") for name in _OPERATORS.split()}
# Methods that no step calls.
_IDLE = {*dir(nn.Module), "reset_parameters", "_reset_parameters", "get_config", "_generate_next_value_"}


class Impure(Exception):
    """The message says what stands in the way."""


class _Code(NamedTuple):
    names: frozenset[str]
    globals: frozenset[str]
    problem: str | None
    mutates: bool  # may change a container
    augments: bool  # may change an array
    aliases: bool  # may write through a reshaped tensor, or otherwise depend on its layout


@functools.lru_cache(maxsize=4096)
def _read(code: types.CodeType, outer_cells: tuple[str, ...]) -> _Code:
    steps = list(dis.get_instructions(code))
    inner = [_read(const, outer_cells) for const in code.co_consts if isinstance(const, types.CodeType)]
    names = set(code.co_names)
    if code.co_name in _CONSTRUCTORS:  # It may fill in its own object.
        pairs = itertools.pairwise(steps)
        steps = [s for before, s in pairs if s.opname != "STORE_ATTR" or not before.argrepr.endswith("self")]
    writes = [s.argval for s in steps if s.opname in _WRITES or (s.opname == "STORE_DEREF" and s.argval in outer_cells)]
    impure = sorted(name for name in names if name in _IMPURE_NAMES or name.startswith("register_"))
    problem = f"sets {writes[0]!r}" if writes else f"uses {impure[0]!r}" if impure else None
    stores = any(s.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") for s in steps)
    augments = any(s.opname == "BINARY_OP" and s.argrepr.endswith("=") for s in steps)
    in_place = stores or augments or any(name.endswith("_") and not name.endswith("__") for name in names)
    return _Code(
        frozenset(names.union((c for c in code.co_consts if isinstance(c, str)), *(part.names for part in inner))),
        frozenset({s.argval for s in steps if s.opname == "LOAD_GLOBAL"}.union(*(part.globals for part in inner))),
        problem or next((part.problem for part in inner if part.problem), None),
        stores or bool(names & _MUTATORS) or any(part.mutates for part in inner),
        augments or any(part.augments for part in inner),
        (in_place and bool(names & _RESHAPES)) or "view_as_complex" in names or any(part.aliases for part in inner),
    )


def _home(value: Any) -> str:
    return (value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)) or "builtins"


def _is_trusted(value: Any) -> bool:
    """Whether this function, class or Python module is known to be pure. False means: read it."""
    home = _home(value)
    package = home.partition(".")[0]
    if home == "builtins" and not isinstance(value, types.ModuleType):  # So is what `exec` made with no module name.
        return isinstance(value, type) and not value.__flags__ & _HEAP_TYPE
    if package in _PURE_PACKAGES and (not home.startswith(_IMPURE_PARTS) or home in _GRAD_MODES):
        return True
    if isinstance(value, type) and (home == "enum" or any(value in record.__mro__ for record in _RECORDS)):
        return True
    if package in ("torch", "numpy") or package in sys.stdlib_module_names:
        raise Impure(f"it uses {home}")
    if home.startswith(("kerastorch.model", "kerastorch.engine", "kerastorch.optimizers", "kerastorch.callbacks")):
        raise Impure("it reads the state of the run")
    if home in ("kerastorch.porting.module", "kerastorch.layers.recurrent"):  # Their lists live for one call.
        return True
    return home.startswith(("kerastorch.losses", "kerastorch.metrics", "kerastorch.regularizers", "kerastorch.utils"))


class Watch:
    """All the state that calling `roots` can read. Raises `Impure` if calling them may also change some."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.aliases = False
        self._names = set(_IMPLICIT)
        self.tensors: list[Tensor] = []
        self._mutates = self._augments = False
        self._seen: dict[int, Any] = {}
        self._namespaces: list[Mapping[Any, Any]] = []  # whose entries are followed once code names them
        self._mutable: list[Any] = []
        self._classes: set[type] = set()
        self._fields: list[tuple[Any, str]] = []  # slots, and the variables of closures
        self._hooks: list[Any] = global_module_hooks()
        self._entries: dict[tuple[int, Any], tuple[Mapping[Any, Any], Any]] = {}
        self._whole: list[Any] = []
        if torch.is_autocast_enabled("cpu") or torch.is_anomaly_enabled():
            raise Impure("it runs under the caller's autocast or anomaly detection")
        try:
            for root in roots:
                self._visit(root)
            self._follow_names()
        except (AttributeError, ValueError, RecursionError) as error:
            raise Impure(f"its state cannot be read: {error}") from error
        self._arrays = [array for array in self._mutable if isinstance(array, np.ndarray)]
        if exposed := self._mutable if self._mutates else self._arrays if self._augments else None:
            raise Impure(f"it may change a {type(exposed[0]).__name__} that outlives the call")
        # Live views, so that a check is a few calls that run in C.
        whole = {id(container) for container in self._whole}
        self._lookups = [entry for entry in self._entries.values() if id(entry[0]) not in whole]
        containers = [each for each in self._mutable if not isinstance(each, np.ndarray)]
        self._views = [*(each.values() for each in self._whole), *containers]
        self._sized = [*containers, *(each for each in self._namespaces if id(each) not in whole)]
        self._state = self._observe()
        self._tensor_state = self._observe_tensors()

    def unchanged(self) -> bool:
        """Whether a call would still do exactly what it did when the watch began."""
        now = self._observe()
        if len(now) != len(self._state) or self._observe_tensors() != self._tensor_state:
            return False
        return all(map(is_, now, self._state)) or all(map(_same, now, self._state))

    def hooks(self) -> list[Any]:
        """The hooks that a call would run now. They come and go, so they are not part of the watched state."""
        found = [hook for hooks in filter(None, self._hooks) for hook in hooks.values()]
        return found + tensor_hooks(self.tensors)

    def _observe(self) -> list[Any]:
        named = [namespace.get(name) for namespace, name in self._lookups]
        named += [getattr(owner, name, None) for owner, name in self._fields]
        named += torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled(), torch.get_default_dtype()
        items = itertools.chain.from_iterable(self._views)
        return [*items, *named, *map(len, self._sized), *map(np.ndarray.tobytes, self._arrays)]

    def _observe_tensors(self) -> list[Any]:
        return [(t.requires_grad, t.data_ptr(), t.shape, t.stride(), t.dtype) for t in self.tensors]

    def _follow_names(self) -> None:
        followed = None
        while followed != (followed := (len(self._entries), len(self._namespaces), len(self._names))):
            for namespace in self._namespaces:
                # A name that is built at run time could be any attribute or method.
                for name in self._names & namespace.keys() | (_own(namespace) if "getattr" in self._names else set()):
                    self._follow(namespace, name)

    def _follow(self, namespace: Mapping[Any, Any], name: Any) -> None:
        if (id(namespace), name) not in self._entries:
            self._entries[id(namespace), name] = namespace, name
            if name not in MODULE_HOOKS and name not in ("_parameters", "_buffers", "_modules"):
                self._visit(namespace.get(name))

    def _visit(self, value: Any) -> None:
        if isinstance(value, _IMMUTABLE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MAX_OBJECTS:
            raise Impure("it can reach too many objects to watch")
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
                raise Impure(f"it holds a {value.layout} {type(value).__name__}")
            self.tensors.append(value)
        elif isinstance(value, np.ndarray) and value.size <= _MAX_OBJECTS and not value.dtype.hasobject:
            self._mutable.append(value)
        elif isinstance(value, tuple | frozenset | list | set | dict):
            self._visit_container(value)
        elif isinstance(value, types.ModuleType):
            self._namespaces += [] if _is_trusted(value) else [vars(value)]
        elif isinstance(value, type):
            self._visit_class(value)
            if not issubclass(value, nn.Module | enum.Enum):  # The step may make one, and hand out a tensor in it.
                found = [vars(owner).get(name) for owner in value.__mro__ for name in _CONSTRUCTORS]
                written = tuple(each for each in found if isinstance(each, types.FunctionType))
                self.aliases |= value in _RECORDS or not all(map(_is_trusted, written))
                self._visit(() if issubclass(value, _RECORDS) else written)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        else:
            self._visit_object(value)

    def _visit_class(self, kind: type) -> None:
        if kind not in self._classes:
            self._classes.add(kind)
            written = [vars(owner) for owner in kind.__mro__ if not _is_trusted(owner)]
            self._namespaces += written
            # A stock class calls its own helpers, which a subclass may have overridden.
            stock = {name for owner in kind.__mro__ if written and _is_trusted(owner) for name in vars(owner)}
            self._names.update(*(stock & _own(namespace) for namespace in written))

    def _visit_container(self, value: Any) -> None:
        if not isinstance(value, tuple | frozenset):
            self._mutable.append(value)
        if isinstance(value, dict):
            self._whole.append(value)
        self._visit_attributes(value) if hasattr(value, "__dict__") else self._visit_class(type(value))
        for item in value.values() if isinstance(value, dict) else value:
            self._visit(item)

    def _visit_function(self, function: types.FunctionType) -> None:
        # A decorator's wrapper takes the home of what it wraps, so its own code's home must agree.
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home and _home(home).startswith("torch._dynamo"):
            raise Impure("it uses torch.compile")
        if _is_trusted(function) and (home is None or _home(home).startswith("torch") or _is_trusted(home)):
            if _home(function).startswith("kerastorch"):
                self._visit_cells(function)
            return
        code = _read(function.__code__, function.__code__.co_freevars)
        if code.problem:
            raise Impure(f"{function.__qualname__} {code.problem}")
        self._names |= code.names
        self._mutates |= code.mutates
        self._augments |= code.augments
        self.aliases |= code.aliases
        self._namespaces.append(vars(function))
        for name in code.globals:
            self._follow(function.__globals__, name)
        self._visit(function.__defaults__)
        self._visit(tuple((function.__kwdefaults__ or {}).values()))
        self._visit_cells(function)

    def _visit_cells(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._fields.append((cell, "cell_contents"))
            self._visit(cell.cell_contents)

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, types.BuiltinFunctionType | np.ufunc):
            owner = getattr(value, "__self__", None)
            if getattr(value, "__name__", "") in _IMPURE_NAMES:
                raise Impure(f"it uses {value.__name__!r}")
            self._visit(owner if not isinstance(owner, type) else None)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._visit((value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, property):
            self._visit(value.fget)
        elif isinstance(value, functools.partial):
            self._whole.append(value.keywords)
            self._visit((value.func, value.args, *value.keywords.values()))
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType):
            self._visit_class(value.__objclass__)
        elif "__slots__" in vars(type(value)) or (hasattr(value, "__dict__") and type(value) is not ScriptFunction):
            self._visit_attributes(value)
        elif not isinstance(value, _FIELDS):
            raise Impure(f"it uses a {type(value).__name__}, whose state cannot be watched")

    def _visit_attributes(self, value: Any) -> None:
        kind, attributes = type(value), getattr(value, "__dict__", {})
        self._visit_class(kind)
        self._whole.append(attributes)
        for name in (name for owner in kind.__mro__ for name in vars(owner).get("__slots__", ())):
            if not name.startswith("__"):
                self._fields.append((value, name))
                self._visit(getattr(value, name))
        # Stock code calls what it was given, such as a transformer's activation.
        if _is_trusted(kind) or isinstance(value, nn.Module):
            self._visit(tuple(item for item in attributes.values() if callable(item) or isinstance(item, Tensor)))
        if not (_home(kind).startswith("kerastorch") and _is_trusted(kind)):
            self._namespaces.append(attributes)

    def _visit_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        if isinstance(module, nn.TransformerEncoder) and not module.training and attributes.get("use_nested_tensor"):
            raise Impure("PyTorch's own inference path for a transformer, which zeroes padded steps, would be left")
        self._hooks += [attributes[name] for name in MODULE_HOOKS]
        self._visit_attributes(module)
        for name in ("_parameters", "_buffers", "_modules"):
            self._whole.append(attributes[name])
            for item in attributes[name].values():
                self._visit(item)
        self._visit(attributes.get("_called_functions"))  # A ported model lists those of its program.


def _own(namespace: Mapping[Any, Any]) -> set[str]:
    """The names that a user's code may be after, without Python's and `nn.Module`'s own."""
    return {name for name in namespace.keys() - _IDLE if not name.startswith(("__", "_abc_"))}


def _same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, _SCALARS) and now == before)
