"""A model's log prior and log-likelihood, with each summed-out count given by the vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import ancestors, graph_replace

from pymc_lensing.data.validation import Ints
from pymc_lensing.models.blob_prior import BlobPrior
from pymc_lensing.models.component import PRIOR_SCALE_INFIX
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.light.blobs import BlobSource
from pymc_lensing.sampling.parameter_vector import (
    ParameterVector,
    build_total_logp,
    find_free_ancestors,
)
from pymc_lensing.tensors import Tensor, create_input

BETA_NAME = "joint::beta"


@dataclass(frozen=True)
class BlobLayout:
    """Where one BlobPrior lies in the vector."""

    part: BlobPrior
    variables: list[Tensor]  # those with an entry for each blob, its strength first if that is free
    indices: Ints  # a row for each slot
    count_index: int

    @classmethod
    def build(cls, vector: ParameterVector, part: BlobPrior) -> BlobLayout:
        table_variables, hyperparameters = (
            find_free_ancestors(vector.model, tensors)
            for tensors in (part.tables, part.hyperparameters)
        )
        variables = [
            rv
            for rv, shape in zip(vector.variables, vector.shapes, strict=False)
            if shape[:1] == (part.max_blobs,)
            and rv in table_variables
            and rv not in hyperparameters
        ]
        if not variables:
            raise ValueError(f"{part.name} has no free parameter for each blob")
        variables.sort(key=lambda rv: rv is not part.parameters[part.blob_keys[0]])
        indices = [
            vector.get_variable_indices([rv]).reshape(part.max_blobs, -1) for rv in variables
        ]
        return cls(
            part, variables, np.hstack(indices), int(vector.get_input_indices([part.count])[0])
        )

    @property
    def is_light(self) -> bool:
        return isinstance(self.part, BlobSource)

    def build_log_priors(self, model: pm.Model) -> Tensor:
        terms = model.logp(self.variables, sum=False)
        return pt.add(*(term.reshape((len(self.indices), -1)).sum(axis=1) for term in terms))

    def build_prior_quantiles(self, vector: ParameterVector, uniforms: Tensor) -> Tensor:
        """One slot's coordinates at these quantiles of its prior, given the hyperparameters."""
        model, start = vector.model, 0
        replacements: dict[Tensor, Tensor] = {}
        for rv in sorted(self.variables, key=model.free_RVs.index):
            shape = vector.shapes[vector.variables.index(rv)]
            width = int(np.prod(shape[1:]))
            quantile = pt.broadcast_to(uniforms[start : start + width].reshape(shape[1:]), shape)
            try:
                value = pm.icdf(rv, quantile, warn_rvs=False)
            except NotImplementedError:
                raise ValueError(
                    f"pl.sample needs a prior with an inverse CDF for {rv.name}"
                ) from None
            if transform := model.rvs_to_transforms[rv]:
                value = transform.forward(value, *rv.owner.inputs)
            [value] = model.replace_rvs_by_values([value])
            replacements[model.rvs_to_values[rv]] = (
                graph_replace(value, replacements, strict=False) if replacements else value
            )
            start += width
        return pt.concatenate(
            [replacements[model.rvs_to_values[rv]][0].ravel() for rv in self.variables]
        )


def _list_blob_priors(model: pm.Model) -> list[BlobPrior]:
    return list(
        dict.fromkeys(part for system in get_lens_systems(model) for part in system.blob_priors)
    )


def create_parameter_vector(model: pm.Model) -> ParameterVector:
    """Return all of a model's variables, and then the counts that it sums out."""
    for variable in model.data_vars:
        if PRIOR_SCALE_INFIX in variable.name and np.isnan(variable.get_value()).any():
            raise ValueError(
                f"{variable.name.partition(PRIOR_SCALE_INFIX)[0]} is in no LensedImage, so its default "
                "priors have no scale: give it priors for its size and position"
            )
    return ParameterVector(model, extra=[part.count for part in _list_blob_priors(model)])


class JointDensity:
    """Slots past a count are left out, as they follow their prior. A Potential is likelihood."""

    def __init__(self, model: pm.Model) -> None:
        self.systems = [system for system in get_lens_systems(model) if system.blob_priors]
        self.vector = create_parameter_vector(model)
        self.blob_layouts = [
            BlobLayout.build(self.vector, part) for part in _list_blob_priors(model)
        ]
        with_blob_source = [
            system for system in self.systems if isinstance(system.blob_priors[-1], BlobSource)
        ]
        if len(with_blob_source) > 1:
            raise ValueError("pl.sample takes one BlobSource in a model")
        self.blob_source_system = with_blob_source[0] if with_blob_source else None
        self.blob_log_priors = [layout.build_log_priors(model) for layout in self.blob_layouts]

        blob_variables = [variable for layout in self.blob_layouts for variable in layout.variables]
        other_priors = [variable for variable in model.free_RVs if variable not in blob_variables]
        counted = [system.variable for system in self.systems]
        other_terms = [
            term for term in model.observed_RVs + model.potentials if term not in counted
        ]
        for term in other_priors + other_terms if blob_variables else ():
            if used := set(find_free_ancestors(model, [term])) & set(blob_variables):
                raise ValueError(
                    f"{term.name} depends on the per-blob variable {used.pop().name}, which pl.sample does not support"
                )
        self._other_log_likelihood = build_total_logp(model, other_terms)
        self.log_prior = build_total_logp(model, other_priors)
        for layout, log_priors in zip(self.blob_layouts, self.blob_log_priors, strict=True):
            self._check_exchangeable(layout, log_priors)
            count = layout.part.count.astype("int64")
            [log_count_prior] = model.replace_rvs_by_values([layout.part.log_count_prior])
            self.log_prior += log_count_prior[count] + log_priors[:count].sum()

    def build_log_likelihood(self, source_images: Sequence[Tensor] = ()) -> Tensor:
        """`source_images` stand in for the pixels of the blobby source."""
        terms = [
            system.build_log_likelihood(
                source_images=source_images if system is self.blob_source_system else ()
            )
            for system in self.systems
        ]
        return pt.add(
            self._other_log_likelihood,
            *(self.vector.model.replace_rvs_by_values(terms) if terms else []),
        )

    def build_logp(self) -> Tensor:
        """With blobs, the likelihood is tempered by an input named BETA_NAME, which is 1 unless bound."""
        beta = create_input(BETA_NAME, 1.0) if self.blob_layouts else 1
        return self.log_prior + beta * self.build_log_likelihood()

    def find_used_indices(self, graphs: list[Tensor]) -> Ints:
        found = set(ancestors(graphs))
        return self.vector.get_input_indices(
            [value for value in self.vector.inputs if value in found]
        )

    @cached_property
    def non_blob_indices(self) -> tuple[Ints, Ints]:
        """Those that the likelihood ignores, and the rest."""
        taken = [
            index
            for layout in self.blob_layouts
            for index in [*layout.indices.ravel(), layout.count_index]
        ]
        free = np.setdiff1d(np.arange(self.vector.size), taken)
        used = self.find_used_indices([self.build_log_likelihood()]) if self.blob_layouts else free
        return np.setdiff1d(free, used), np.intersect1d(free, used)

    def _check_exchangeable(self, layout: BlobLayout, log_priors: Tensor) -> None:
        evaluate = self.vector.build_evaluator([log_priors, layout.part.tables[0]])
        point = self.vector.prior_draws[0]
        rolled = point.copy()
        rolled[layout.indices] = point[np.roll(layout.indices, 1, axis=0)]
        for before, after in zip(evaluate(point), evaluate(rolled), strict=True):
            if not np.allclose(np.roll(before, 1, axis=0), after, equal_nan=True):
                raise ValueError(
                    f"{layout.part.name} must have the same independent prior for all {layout.part.max_blobs} blobs"
                )
