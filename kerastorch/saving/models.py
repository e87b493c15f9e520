"""A whole model to and from a file: weights, architecture, compile settings, and the state of training."""

from collections.abc import Mapping
from typing import Any

from kerastorch.protocols import PathLike, State
from kerastorch.saving.architecture import describe
from kerastorch.saving.errors import blaming
from kerastorch.saving.file_format import read_state, write_state
from kerastorch.saving.weights import match_weights, model_state, on_main_process, plain_weights, undone_on_error
from kerastorch.utils.wrapping import plain_name


def save_model(model: Any, path: PathLike, overwrite: bool = True) -> None:
    """Write all that `restore_model` and `load_model` need. Every process calls this, and the main one writes."""
    state = plain_state(model)
    parameters = model.module.named_parameters(remove_duplicate=False)
    contents = {
        "model": state,
        "architecture": describe(model.module, state["module"]),
        "trainable": {plain_name(model.module, name): parameter.requires_grad for name, parameter in parameters},
        "precision": model.precision,
        "compile": model.get_compile_config() if model.compiled else None,
        "subclass": _describe_subclass(model),
    }
    on_main_process(model, lambda: write_state(path, contents, overwrite))


def restore_model(model: Any, path: PathLike) -> None:
    """Load a file into a model, wholly or not at all. A model that is not compiled takes the file's settings."""
    contents = read_state(path)
    with blaming(path):
        restore_contents(model, contents, {})


def plain_state(model: Any) -> State:
    """`model.state_dict()` as a file holds it."""
    state = model.state_dict()
    return state | {"module": plain_weights(model.module, state["module"])}


def restore_contents(model: Any, contents: Mapping[str, Any], custom_objects: Mapping[str, Any]) -> None:
    """`restore_model`, from a file that has been read."""
    saved, own, was_compiled = model_state(contents), model.state_dict(), model.compiled
    weights, _ = match_weights(model.module, own["module"], saved["module"])
    if was_compiled and (theirs := saved.get("optimizers")) and theirs.keys() != model.optimizers.keys():
        raise ValueError(
            f"it has optimizers for {sorted(theirs)}, but the model has them for {sorted(model.optimizers)}. "
            "Compile the model as it was saved, or use load_weights."
        )
    parameters = {plain_name(model.module, name): parameter for name, parameter in model.module.named_parameters()}
    trainable = {name: parameter.requires_grad for name, parameter in parameters.items()}

    def freeze(flags: Mapping[str, bool]) -> None:
        for name, parameter in parameters.items():
            parameter.requires_grad = flags.get(name, trainable[name])

    def undo(snapshot: State) -> None:
        model.compiled = was_compiled
        freeze(trainable)
        model.load_state_dict(snapshot)

    with undone_on_error(own, undo):
        freeze(contents.get("trainable", {}))
        if not was_compiled and contents.get("compile"):
            model.compile_from_config(contents["compile"], custom_objects)
        model.load_state_dict(own | saved | {"module": weights})


def _describe_subclass(model: Any) -> State | None:
    """What a subclass of Model adds: the methods that it overrides, and its simple settings."""
    mro = type(model).__mro__
    base = next(kind for kind in mro if kind.__module__ == "kerastorch.model")
    if base is type(model):
        return None
    public = (name for name in dir(base) if not name.startswith("_") or name == "__call__")
    return {
        "class": type(model).__name__,
        "overrides": [name for name in public if getattr(type(model), name) is not getattr(base, name)],
        "attributes": {
            name: value
            for name, value in vars(model).items()
            if type(value) in (bool, int, float, str) and name != "compiled" and not name.startswith("stop_")
        },
    }
