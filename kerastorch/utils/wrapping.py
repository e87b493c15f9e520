"""Names that stay the same whether or not a module, or a part of it, is wrapped by torch.compile or DataParallel."""

from collections.abc import Iterator

from torch import nn

from kerastorch._torch import module_slots, uncompiled

WRAPPER_SEGMENTS = ("module", "_orig_mod")


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any wrappers."""
    inner = module.module if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) else None
    inner = uncompiled(module) if inner is None else inner
    return module if inner is module else unwrap(inner)


def plain_name(module: nn.Module, name: str) -> str:
    """The name of one of the module's tensors, without wrappers' segments. A real child named "module" stays."""
    if not any(segment in name for segment in WRAPPER_SEGMENTS):
        return name
    kept = []
    owner: nn.Module | None = module
    for segment in name.split("."):
        if owner is None or segment not in WRAPPER_SEGMENTS or unwrap(owner) is owner:
            kept.append(segment)
        children = {} if owner is None else module_slots(owner).children
        owner = children[segment] if segment in children else None  # noqa: SIM401 (TorchScript's have no `get`)
    return ".".join(kept)


def plain_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each submodule under each of its plain names, parents first."""
    module = unwrap(module)
    yield path, module
    for name, child in module_slots(module).children.items():
        if child is not None:
            yield from plain_modules(child, join(path, name))


def join(path: str, name: str) -> str:
    """The name of a member of the submodule at `path`."""
    return f"{path}.{name}" if path else name
