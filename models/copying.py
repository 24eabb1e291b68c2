"""The lens systems of a model, which are rebuilt on a copy such as `pm.do` makes."""

import copy
from collections.abc import Callable
from typing import Any

import pymc as pm
from pytensor.graph import Variable, ancestors, graph_replace

from pymc_lensing.models.component import Component
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.marginal import MarginalRV
from pymc_lensing.tensors import Tensor


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor], copies: dict[int, Any]) -> Any:
    """Return a copy of components and containers, with `function` applied to every tensor in them."""

    def recurse(item: Any) -> Any:
        return _map_tensors(item, function, copies)

    match value:
        case Variable():
            return function(value)
        case Component():
            if id(value) not in copies:
                copies[id(value)] = copy.copy(value)
                vars(copies[id(value)]).update(recurse(vars(value)))
            return copies[id(value)]
        case dict():
            return {recurse(key): recurse(item) for key, item in value.items()}
        case tuple() if hasattr(value, "_fields"):
            return type(value)(*map(recurse, value))
        case list() | tuple():
            return type(value)(map(recurse, value))
        case slice():
            return slice(*recurse((value.start, value.stop, value.step)))
    return value


def _rebuild_system(system: LensSystem, model: pm.Model) -> LensSystem:
    """Return `system` in terms of the variables of `model`, which have the same names."""
    tensors: list[Tensor] = []
    _map_tensors(system, lambda tensor: tensors.append(tensor) or tensor, {})  # type: ignore[func-returns-value]
    tensors = list(dict.fromkeys(tensors))
    named = [variable for variable in ancestors(tensors) if variable.name in model.named_vars]
    replacements = {old: old.type.filter_variable(model.named_vars[old.name]) for old in named}
    derived = [tensor for tensor in tensors if tensor not in replacements]
    frontier = {old: replacements[old] for old in ancestors(derived, named) if old in replacements}
    replacements |= dict(zip(derived, graph_replace(derived, frontier, strict=False), strict=True))
    rebuilt: LensSystem = _map_tensors(system, replacements.__getitem__, {})
    rebuilt.search_result = None  # its free variables may differ
    return rebuilt


def get_lens_systems(model: pm.Model) -> list[LensSystem]:
    """Return the system behind each of a model's LensedImages, in the order of declaration."""
    systems = []
    for variable in model.observed_RVs:
        if isinstance(variable.owner.op, MarginalRV):
            system = getattr(variable.tag, "lens_system", variable.owner.op.lens_system)
            names = {ancestor.name for ancestor in ancestors([model.rvs_to_values[variable]])}
            if system.observed.name not in names:  # a copy has cloned the variable
                raise ValueError(
                    f"{variable.name} is observed with other data: build a new model for them"
                )
            if system.variable is not variable:
                system = variable.tag.lens_system = _rebuild_system(system, model.root)
            systems.append(system)
    return sorted(systems, key=lambda system: system.declaration_index)  # a copy may reorder them
