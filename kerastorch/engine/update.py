"""The one update: backward, reduction across processes, unscaling, and the optimizers' step."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch import optimizers
from kerastorch._torch import is_tracing
from kerastorch.devices.precision import Precision
from kerastorch.devices.strategy import Strategy
from kerastorch.optimizers import Optimizer
from kerastorch.utils.errors import unknown
from kerastorch.utils.wrapping import plain_name

LONE = ""  # the key of an optimizer that was given alone


class Updater:
    """A model's optimizers, each with its parameters and its loss scaler."""

    def __init__(self, given: Any, precision: Precision, strategy: Strategy) -> None:
        by_key = {} if given is None else given if isinstance(given, Mapping) else {LONE: given}
        self.optimizers: dict[str, Optimizer] = {key: optimizers.get(value) for key, value in by_key.items()}
        if len({id(optimizer) for optimizer in self.optimizers.values()}) < len(by_key):
            raise ValueError("One optimizer object was given for several submodules. Make one for each.")
        # A step on all optimizers at once has one backward pass, and so one more scaler.
        scalers = {key: precision.new_scaler() for key in (*self.optimizers, LONE)}
        self.scalers = {key: scaler for key, scaler in scalers.items() if scaler}
        self.needs_closure = any(optimizer.needs_closure for optimizer in self.optimizers.values())
        if self.needs_closure and (LONE not in self.optimizers or self.scalers or strategy.size > 1):
            raise ValueError(
                "An optimizer that evaluates the loss several times in a step, such as LBFGS, must be the only one, "
                "in one process, and not under mixed_float16."
            )
        self.begun = False
        self._strategy = strategy
        self._covers_module = False
        self._strays: set[str] = set()
        self._constraints: list[Callable[[], None]] = []
        self._parameters: dict[str, list[Any]] = {}

    def bind(self, module: nn.Module) -> None:
        """Give each optimizer the parameters of the submodule that its key names."""
        submodules = dict(module.named_modules(remove_duplicate=False))
        for key, optimizer in self.optimizers.items():
            if key not in submodules:
                raise unknown("submodule", key, [name for name in submodules if name and "." not in name])
            own = {id(parameter) for parameter in submodules[key].parameters()}
            named = {plain_name(module, name): p for name, p in module.named_parameters() if id(p) in own}
            optimizer.build(named, module)
        self._parameters = {key: optimizer.parameters for key, optimizer in self.optimizers.items()}
        self._parameters[LONE] = list(dict.fromkeys(p for own in self._parameters.values() for p in own))
        self._covers_module = set(module.parameters()) <= set(self._parameters[LONE])
        self._constraints = [m.apply_constraints for m in module.modules() if hasattr(m, "apply_constraints")]  # type: ignore[misc]

    def parameters(self, key: str | None) -> list[Any]:
        """The parameters of one optimizer, or of all."""
        return self._parameters[key or LONE]

    @property
    def runs_user_code(self) -> bool:
        """Whether an update runs a constraint, or an optimizer that is neither ours nor PyTorch's."""
        homes = [type(each.torch_optimizer or each).__module__ for each in self.optimizers.values()]
        return bool(self._constraints) or not all(home.startswith(("kerastorch.", "torch.")) for home in homes)

    def traceable(self) -> Optimizer | None:
        """The optimizer, if its whole update can be part of a trace."""
        optimizer = self.optimizers.get(LONE)
        fits = optimizer and optimizer.traceable and not optimizer.gradient_accumulation_steps
        return optimizer if fits and not self._constraints else None

    def begin(self) -> Hashable:
        """Do the next update's host-side work ahead of it, as a trace needs. Equal keys mean equal tensor work."""
        self.begun = True
        return self.optimizers[LONE].begin_step()

    def follow_groups(self, module: nn.Module) -> None:
        """Bind again if a callback has called a torch optimizer's `add_param_group`."""
        for optimizer in self.optimizers.values():
            groups = optimizer.param_groups if optimizer.torch_optimizer else None
            if groups and sum(len(group["params"]) for group in groups) != len(optimizer.parameters):
                self.bind(module)

    def warn_about_strays(self, module: nn.Module, others: Mapping[str, Tensor]) -> None:
        """Warn if a trainable parameter, of the module or among `others`, has come to belong to no optimizer."""
        owned = set(self._parameters[LONE])
        candidates = {**({} if self._covers_module else dict(module.named_parameters())), **others}
        strays = [name for name, p in candidates.items() if p.requires_grad and p not in owned]
        known, self._strays = self._strays, set(strays)
        if self._strays - known and self.optimizers:
            warnings.warn(
                f"{len(strays)} trainable parameters belong to no optimizer and will not be trained: "
                f"{', '.join(strays[:5])}. Compile with an optimizer that has them, or set requires_grad = False.",
                stacklevel=5,
            )

    def minimize(self, loss: Tensor, key: str | None, inputs: Sequence[Tensor], built_in: bool) -> list[Tensor | None]:
        """Step one optimizer, or all, and return the gradients of `inputs` from the same backward pass."""
        if key is not None and key not in self.optimizers:
            raise unknown("optimizer key", key, self.optimizers)
        if not self.optimizers:
            raise ValueError("The model was compiled with optimizer=None, so it cannot train.")
        if not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on any trainable parameter. Unfreeze a layer, or look for a detach(), "
                "argmax or torch.no_grad() between the parameters and the loss."
            )
        parameters = self.parameters(key)
        for tensor in (*parameters, *inputs):
            tensor.grad = None
        # Reentrant checkpointing refuses a backward pass that names its inputs, so name them only when it matters.
        wanted = None if built_in and self._covers_module else [t for t in (*parameters, *inputs) if t.requires_grad]
        if wanted == []:
            return []
        scaler = self.scalers.get(key or LONE)
        loss = loss if loss.ndim == 0 else loss.mean()
        several = key is not None and len(self.optimizers) > 1
        try:
            self._strategy.backward(loss * scaler.scale if scaler else loss, parameters, wanted, retain_graph=several)
        except RuntimeError as error:
            if several and "modified by an inplace operation" in str(error):
                error.add_note(
                    "An earlier minimize() in this step may have changed weights that this loss went through. "
                    "Minimize this loss first, or run those layers again after the update."
                )
            raise
        found = self.finish(key, inputs)
        self._strategy.after_update()
        return found

    def finish(self, key: str | None, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """All that follows the backward pass."""
        scaler = self.scalers.get(key or LONE)
        gradients = self._strategy.gradients(self.parameters(key))
        extra = [tensor.grad for tensor in inputs]
        if scaler:
            finite = not self._strategy.any(not scaler.unscale([*gradients, *extra]))
            scaler.update(finite)
            if not finite:
                return [None if gradient is None else torch.zeros_like(gradient) for gradient in extra]
        self.apply(key, gradients)
        return extra

    def search(self, loss: Tensor, evaluate_again: Callable[[], Tensor]) -> None:
        """`minimize`, for an optimizer such as L-BFGS that tries several points in one step."""
        parameters, unused = self._parameters[LONE], [loss]

        def closure() -> tuple[Tensor, list[Tensor | None]]:
            value = (unused.pop() if unused else evaluate_again()).mean()
            self.release_gradients()
            value.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])
            return value, [parameter.grad for parameter in parameters]

        self.optimizers[LONE].apply_closure(closure)
        self._constrain()

    def apply(self, key: str | None, gradients: list[Tensor | None]) -> None:
        """Hand finished gradients to one optimizer, or share them out among all."""
        if self.begun:
            self.optimizers[LONE].update(gradients)
            self.begun, updated = is_tracing(), True
        elif key is not None or LONE in self.optimizers:
            updated = self.optimizers[key or LONE].apply(gradients)
        else:
            by_parameter = dict(zip(self._parameters[LONE], gradients, strict=True))
            stepped = [opt.apply([by_parameter[p] for p in opt.parameters]) for opt in self.optimizers.values()]
            updated = any(stepped)
        if updated and self._constraints:
            self._constrain()

    def gradients(self, loss: Tensor, tensors: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
        """The gradients of `loss`, scaled on the way down as an update's would be. The graph is kept."""
        # A gradient that is differentiated again is part of the loss, and must not overflow.
        scale = self.scalers[LONE].scale if self.scalers and not create_graph else 1.0
        found = torch.autograd.grad(
            loss.sum() * scale, tensors, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        if scale == 1.0:
            return list(found)
        if all(gradient.isfinite().all() for gradient in found):
            return [gradient / scale for gradient in found]
        return list(torch.autograd.grad(loss.sum(), tensors, retain_graph=True, materialize_grads=True))

    def end_epoch(self) -> None:
        """Apply the accumulation windows that the epoch cut short."""
        if [optimizer for optimizer in self.optimizers.values() if optimizer.flush()]:
            self._constrain()

    def release_gradients(self) -> None:
        """Free the last step's gradients."""
        for parameter in self._parameters.get(LONE, ()):
            parameter.grad = None

    def _constrain(self) -> None:
        with torch.no_grad():
            for constrain in self._constraints:
                constrain()
