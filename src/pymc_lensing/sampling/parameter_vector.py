"""A PyMC model's free variables as one unconstrained vector."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile import Mode
from pytensor.graph import ancestors, graph_replace, vectorize_graph

from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.tensors import INTERPRETED, SIMPLIFIED, Tensor

_MIN_VALID_DRAW_COUNT = 10
_SUPPORT_HIT_COUNT, _MAX_SUPPORT_DRAW_COUNT = 2500, 200_000
_BATCH_SIZE = 50  # rows evaluated at once, as each may stand for many images


def build_total_logp(model: pm.Model, variables: Sequence[Tensor]) -> Tensor:
    terms = model.logp(list(variables), sum=False) if variables else []
    return pt.add(pt.zeros((), "float64"), *map(pt.sum, terms))


def find_free_ancestors(model: pm.Model, tensors: Sequence[Tensor]) -> list[Tensor]:
    found = set(ancestors(tensors))
    return [variable for variable in model.free_RVs if variable in found]


class ParameterVector:
    """The value variables of `variables`, then `extra` inputs, which prior draws leave at zero.

    `variables` are by default all the free ones. `draw_count` draws describe their prior.
    """

    def __init__(
        self,
        model: pm.Model,
        variables: Sequence[Tensor] | None = None,
        extra: Sequence[Tensor] = (),
        draw_count: int = 1000,
    ) -> None:
        self.model, self._draw_count = model, draw_count
        self.variables = list(model.free_RVs if variables is None else variables)
        if discrete := [rv.name for rv in self.variables if not rv.dtype.startswith("float")]:
            raise ValueError(f"{discrete[0]} is discrete: sum it out, or use pm.sample_smc")
        for variable in self.variables:
            if type(variable.owner.op) in (pm.Flat.rv_type, pm.HalfFlat.rv_type):
                raise ValueError(
                    f"{variable.name} has the improper prior {variable.owner.op.name}: "
                    "the evidence requires a proper prior"
                )
        self.values = [model.rvs_to_values[variable] for variable in self.variables]
        expressions = make_initial_point_expression(
            free_rvs=self.variables,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies={},
            default_strategy="prior",
            return_transformed=True,
        )
        try:
            self._draw = pm.compile([], expressions, mode=SIMPLIFIED)
            with np.errstate(all="ignore"):
                shapes = [np.shape(value) for value in self._draw()]
        except NotImplementedError as error:
            raise ValueError(
                f"the evidence requires priors that can be drawn from: {error}"
            ) from None
        self.inputs = [*self.values, *extra]
        self.shapes = shapes + [variable.type.shape for variable in extra]
        stops = np.cumsum([0, *(int(np.prod(shape)) for shape in self.shapes)]).tolist()
        self.slices = [slice(*pair) for pair in pairwise(stops)]
        self.size: int = stops[-1]

    def get_input_indices(self, inputs: Sequence[Tensor]) -> Ints:
        spans = [self.slices[self.inputs.index(value)] for value in inputs]
        return np.array([index for span in spans for index in range(span.start, span.stop)], int)

    def get_variable_indices(self, variables: Sequence[Tensor]) -> Ints:
        return self.get_input_indices(
            [self.model.rvs_to_values[variable] for variable in variables]
        )

    def find_ancestor_indices(self, tensors: Sequence[Tensor]) -> Ints:
        """Return those of the variables that these tensors are made from, hyperparameters left out."""
        found = set(ancestors(tensors, blockers=self.variables))
        return self.get_variable_indices(
            [variable for variable in self.variables if variable in found]
        )

    def split(self, point: Floats) -> list[Floats]:
        return [
            point[span].reshape(shape) for span, shape in zip(self.slices, self.shapes, strict=True)
        ]

    def _draw_rows(self, count: int, seed: int) -> Floats:
        reseed_rngs(find_rng_nodes([item.variable for item in self._draw.maker.inputs]), seed)
        rows = np.zeros((count, self.size))
        with np.errstate(all="ignore"):
            for row in rows:
                values = np.concatenate([[], *map(np.ravel, self._draw())])
                row[: len(values)] = values
        return rows

    def draw_prior(self, count: int, seed: int) -> Floats:
        """Return draws of the vector, less any that a transform rejects."""
        rows = self._draw_rows(count, seed)
        return rows[np.isfinite(rows).all(axis=1)]

    @cached_property
    def prior_draws(self) -> Floats:
        draws = self.draw_prior(self._draw_count, seed=0)
        if len(draws) < _MIN_VALID_DRAW_COUNT:
            raise ValueError(
                f"only {len(draws)} of {self._draw_count} prior draws of "
                f"{', '.join(variable.name for variable in self.variables)} are finite after "
                f"transformation; at least {_MIN_VALID_DRAW_COUNT} are required"
            )
        return draws

    @cached_property
    def prior_median(self) -> Floats:
        return np.asarray(np.percentile(self.prior_draws, 50, axis=0))

    @cached_property
    def prior_width(self) -> Floats:
        """Half of the central 68% interval, which heavy tails do not spoil."""
        low, high = np.percentile(self.prior_draws, [16, 84], axis=0)
        return np.where(high > low, (high - low) / 2, 1.0)

    @property
    def has_full_support(self) -> bool:
        """Whether the transforms accept every draw from the prior."""
        return len(self.prior_draws) == self._draw_count

    def estimate_log_support(self) -> tuple[float, float]:
        """Return ln of the prior mass that the transforms can reach, and that estimate's variance.

        An ordering keeps only part of a prior, and PyMC's log density does not normalise the rest.
        """
        if self.has_full_support:
            return 0.0, 0.0
        hit_count = len(self.prior_draws)
        count = min(_SUPPORT_HIT_COUNT * self._draw_count // hit_count, _MAX_SUPPORT_DRAW_COUNT)
        fraction = 1 - np.isnan(self._draw_rows(count, seed=1)).any(axis=1).mean()
        return float(np.log(fraction)), float((1 - fraction) / (fraction * count))

    def flatten_graphs(self, graphs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the vector, and graphs of the value variables as graphs of it."""
        vector, replacements = pt.dvector("point"), []
        for variable, span, shape in zip(self.inputs, self.slices, self.shapes, strict=True):
            piece = vector[span].reshape(shape) if shape else vector[span.start]
            replacements.append(
                (variable, variable.type.filter_variable(piece.astype(variable.dtype)))
            )
        return vector, graph_replace(list(graphs), replacements, strict=False)

    def evaluate_tensors(self, tensors: Mapping[str, Tensor], points: Floats) -> dict[str, Floats]:
        """Return each tensor at each of `points`, whose last axis is the vector."""
        vector, graphs = self.flatten_graphs(
            self.model.replace_rvs_by_values(list(tensors.values()))
        )
        rows = pt.dmatrix()
        batched = vectorize_graph(graphs, {vector: rows}) if graphs else []
        function = pytensor.function([rows], batched, mode=INTERPRETED, on_unused_input="ignore")
        distinct, inverse = np.unique(points.reshape(-1, self.size), axis=0, return_inverse=True)
        batches = np.array_split(distinct, -(-len(distinct) // _BATCH_SIZE))
        with np.errstate(all="ignore"):
            outputs = [function(batch) for batch in batches]
        results = {}
        for index, (name, graph) in enumerate(zip(tensors, graphs, strict=True)):
            shape = np.shape(outputs[0][index])[batched[index].ndim - graph.ndim :]
            pairs = zip(batches, outputs, strict=True)
            column = np.concatenate(
                [np.broadcast_to(out[index], (len(batch), *shape)) for batch, out in pairs]
            )
            results[name] = column[inverse].reshape(*points.shape[:-1], *shape)
        return results

    def build_evaluator(
        self, tensors: Sequence[Tensor], mode: Mode = INTERPRETED, arguments: Sequence[Tensor] = ()
    ) -> Callable[..., list[Floats]]:
        """Return a function from a point, and then the `arguments`, to the values of `tensors`."""
        graphs, lock = self.model.replace_rvs_by_values(list(tensors)), threading.Lock()
        function = pytensor.function(
            [*self.inputs, *arguments], graphs, mode=mode, on_unused_input="ignore"
        )

        def evaluate(point: Floats, *values: Floats) -> list[Floats]:
            with lock, np.errstate(all="ignore"):
                return [np.asarray(value) for value in function(*self.split(point), *values)]

        return evaluate
