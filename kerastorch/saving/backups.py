"""A fit in progress as a file's contents, and the checks that a backup belongs to the fit that finds it."""

import warnings
from collections.abc import Mapping
from typing import Any

from kerastorch._torch import own_attributes
from kerastorch.data.batch import fingerprint
from kerastorch.protocols import State
from kerastorch.saving.architecture import STOCK_LAYERS, own_class
from kerastorch.saving.models import plain_state, restored, simple_attributes, trainable_flags
from kerastorch.saving.weights import match_weights, model_state
from kerastorch.utils.wrapping import join, plain_modules

_SHARED = ("module", "optimizers", "scalers", "losses")  # The rest of a model's state may differ between processes.


def outline(model: Any) -> State:
    """What the script has set, as opposed to what training has learned."""
    layers = dict(plain_modules(model.module))
    simple = (bool, int, float, str)
    return {
        "classes": {path: own_class(layer).__name__ for path, layer in layers.items()},
        "settings": {
            path: {
                name: value
                for name, value in own_attributes(layer).items()
                if type(value) in simple or (type(value) is tuple and all(type(item) in simple for item in value))
            }
            for path, layer in layers.items()
        },
        "attributes": simple_attributes(model),
        "trainable": trainable_flags(model.module),
        "rates": {key: repr(optimizer.learning_rate) for key, optimizer in model.optimizers.items()},
        "fit": {"precision": model.precision, "steps_per_epoch": model.run.steps_per_epoch},
        "epoch": model.run.epoch,
    }


def opening(model: Any) -> State:
    """The `outline` of a run that has not begun, and a checksum of its targets if they are in memory."""
    return outline(model) | {"targets": fingerprint(model.run.stream.targets)}


def capture(model: Any, start: Mapping[str, Any]) -> State:
    """The run as it stands. `start` is its `opening`. Every process calls this."""
    state, run = plain_state(model), model.run.state_dict()
    callbacks = run.pop("callbacks")
    own = {key: value for key, value in state.items() if key not in _SHARED}
    processes = model.strategy.gather({"run": run, "model": own})
    return {
        "model": state,
        "run": processes[0]["run"] | {"callbacks": callbacks},
        "other_processes": processes[1:],
        "start": start,
        "now": outline(model),
        "last_epoch": model.run.last_epoch,
    }


def check(model: Any, backup: Mapping[str, Any]) -> None:
    """Raise a ValueError if the backup is from another model, other data or another call of `fit`."""
    start, now, own = backup["start"], backup["now"], outline(model)
    if own["classes"] != now["classes"] and own["classes"] != start["classes"]:
        path = next(p for p in own["classes"] | now["classes"] if own["classes"].get(p) != now["classes"].get(p))
        theirs, ours = (side["classes"].get(path, "nothing") for side in (now, own))
        raise ValueError(f"it is from a different model, which had {theirs} at {path!r} where this has {ours}.")
    match_weights(model.module, model.strategy.module_state(model.module), model_state(backup)["module"], advice="")
    first, latest = _fixed_settings(start), _fixed_settings(now)
    for name, value in _fixed_settings(own).items():
        # A second fit in one process finds things as the first one left them, so either value will do.
        if value not in (first.get(name, value), latest.get(name)):
            raise ValueError(f"it is from a different model or fit: {name} was {first[name]}, and is now {value}.")
    if not start["epoch"] <= own["epoch"] <= backup["run"]["epoch"]:
        raise ValueError(
            f"it is from a fit that ran from epoch {start['epoch']} to {backup['run']['epoch']}, but this one has "
            f"initial_epoch={own['epoch']}."
        )
    processes = 1 + len(backup["other_processes"])
    if processes != model.strategy.size and backup["run"]["step"]:
        raise ValueError(f"it stops inside an epoch that {processes} processes shared. Resume it with as many.")
    model.run.stream.check_state_dict(_own_part(model, backup)["run"]["stream"])
    for key, optimizer in model.optimizers.items():
        optimizer.check_state_dict(backup["model"]["optimizers"].get(key, {}))


def warn_of_differences(model: Any, start: Mapping[str, Any], backup: Mapping[str, Any]) -> None:
    """Say where resuming will not give what the script seems to ask for."""
    run, notes = backup["run"], []
    if start["targets"] != backup["start"]["targets"]:
        notes.append(
            "The backed-up run had other targets. Seed any random split, and give each fit its own backup_dir."
        )
    if start["rates"] not in (backup["start"]["rates"], backup["now"]["rates"]):
        notes.append("The backed-up run began with another learning rate, and goes on with its own.")
    if 1 + len(backup["other_processes"]) != model.strategy.size:
        notes.append("Resuming this run cannot be exact: the number of processes has changed.")
    if model.run.last_epoch is not None and (run["epoch"], run["step"]) > (model.run.last_epoch, 0):
        notes.append(f"The backed-up run is already past epochs={model.run.last_epoch}. The model gets its weights.")
    for note in notes if model.is_main_process else ():
        warnings.warn(note, stacklevel=2)


def resume(model: Any, backup: Mapping[str, Any]) -> None:
    """Put the model and its run where the backup was. If that fails, the model stays as it is."""
    own, start, now = _own_part(model, backup), backup["start"], backup["now"]
    before, asked = backup["last_epoch"], model.run.last_epoch
    extended = before is not None and (asked is None or asked > before)
    run = own["run"] | {"callbacks": backup["run"]["callbacks"], "stopped": own["run"]["stopped"] and not extended}
    with restored(model, {"model": backup["model"] | own["model"], "trainable": now["trainable"]}):
        model.run.load_state_dict(run)
    _repeat_changes(model, start["attributes"], now["attributes"])
    for path, layer in plain_modules(model.module):
        _repeat_changes(layer, start["settings"].get(path, {}), now["settings"].get(path, {}))


def _fixed_settings(outlined: Mapping[str, Any]) -> dict[str, str]:
    """The settings that make a model another model. Those of a user's class may as well be a date or a path."""
    settings = outlined["fit"] | {f"{name}.requires_grad": flag for name, flag in outlined["trainable"].items()}
    for path, kind in outlined["classes"].items():
        if kind in STOCK_LAYERS:
            settings |= {join(path, name): value for name, value in outlined["settings"][path].items()}
    return {name: repr(value) for name, value in settings.items()}


def _own_part(model: Any, backup: Mapping[str, Any]) -> Mapping[str, Any]:
    parts = [{"run": backup["run"], "model": {}}, *backup["other_processes"]]
    return parts[model.strategy.rank % len(parts)]


def _repeat_changes(owner: Any, start: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Set the attributes that callbacks or `forward` changed during the run: a dropout rate, a step counter."""
    for name, value in now.items():
        if (name not in start or start[name] != value) and not callable(getattr(owner, name, None)):
            vars(owner)[name] = value
