"""An observed variable with its own graphs for drawing and for log probability."""

from collections.abc import Sequence
from typing import Any

import pymc as pm
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import collect_default_updates
from pytensor.graph import Constant, ancestors, graph_replace

from pymc_lensing.tensors import Tensor


class MarginalRV(SymbolicRandomVariable):  # type: ignore[misc]
    """Its draws make afresh what its log probability sums out."""

    _print_name = ("LensedImage", "\\operatorname{LensedImage}")
    default_output = 0
    density: tuple[Tensor, Sequence[Tensor]]  # the log probability, and the inputs of its graph
    lens_system: Any


@_logprob.register(MarginalRV)  # type: ignore[untyped-decorator]
def _build_log_probability(
    op: MarginalRV, values: Sequence[Tensor], *inputs: Tensor, **_: Any
) -> Tensor:
    logp, placeholders = op.density
    return graph_replace(
        logp, list(zip(placeholders, [*values, *inputs], strict=False)), strict=False
    )


def register_marginal_variable(
    name: str, draw: Tensor, logp: Tensor, value: Tensor, observed: Tensor
) -> Tensor:
    """Register a variable. Both graphs depend on the model's variables, and `logp` also on `value`."""
    model = pm.modelcontext(None)
    blockers = [*model.root.basic_RVs, *model.root.deterministics]
    updates = collect_default_updates([draw], inputs=blockers)
    inputs = [
        variable
        for variable in _find_graph_inputs([draw, logp], blockers)
        if variable is not value and variable not in updates
    ]
    placeholders = [variable.type() for variable in [*inputs, *updates]]
    logp, *outputs = graph_replace(
        [logp, draw, *updates.values()], list(zip([*inputs, *updates], placeholders, strict=True))
    )
    op = MarginalRV(inputs=placeholders, outputs=outputs, ndim_supp=value.ndim)
    op.density = logp, [value, *placeholders]
    return model.register_rv(op(*inputs, *updates), name, observed=observed)


def _find_graph_inputs(outputs: list[Tensor], blockers: list[Tensor]) -> list[Tensor]:
    return [
        variable
        for variable in ancestors(outputs, blockers)
        if variable in blockers or (variable.owner is None and not isinstance(variable, Constant))
    ]
