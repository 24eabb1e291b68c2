"""The `nested` group of a result: writing it, and reading it back for another model."""

import json
from dataclasses import fields, replace

import numpy as np
import xarray as xr

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.nested.samples import NestedSamples
from pymc_lensing.sampling.parameter_vector import (
    ParameterVector,
    build_total_logp,
    find_free_ancestors,
)

_DIMS = {
    "thresholds": ("level",), "visits": ("run", "level"), "exceeds": ("run", "level"),
    "round_trips": ("run",), "points": ("sample", "place"),
}  # fmt: skip
_PROBE_COUNT = (
    8  # samples at which each prior is stored, to tell whether another model has the same
)


def _evaluate_log_priors(vector: ParameterVector, points: Floats) -> dict[str, Floats]:
    pairs = zip(vector.values, vector.variables, strict=True)
    terms = {value.name: build_total_logp(vector.model, [rv]) for value, rv in pairs}
    return vector.evaluate_tensors(terms, points[:_PROBE_COUNT])


def describe_nested_samples(samples: NestedSamples, vector: ParameterVector) -> xr.Dataset:
    arrays = {
        f.name: (_DIMS.get(f.name, "sample"), getattr(samples, f.name)) for f in fields(samples)
    }
    weights = samples.compute_weights(samples.log_likelihood)
    layout = {
        value.name: (span.start, span.stop)
        for value, span in zip(vector.inputs, vector.slices, strict=True)
    }
    priors = {
        name: values.tolist()
        for name, values in _evaluate_log_priors(vector, samples.points).items()
    }
    return xr.Dataset(
        arrays, attrs={"layout": json.dumps(layout), "priors": json.dumps(priors)}
    ).assign(
        information=weights @ samples.log_likelihood
        - samples.estimate_log_evidence(samples.log_likelihood)[0],
        effective_sample_size=1 / (weights**2).sum(),
    )


def load_samples(idata: xr.DataTree) -> NestedSamples:
    if "nested" not in idata.children:
        raise ValueError('this needs a result of pl.sample(method="dns")')
    return NestedSamples(
        *(idata.children["nested"].to_dataset()[f.name].values for f in fields(NestedSamples))
    )


def load_samples_for_vector(
    idata: xr.DataTree, vector: ParameterVector, rng: np.random.Generator
) -> NestedSamples:
    """The stored samples in another model's vector. Its new variables come from their prior."""
    samples, attrs = load_samples(idata), idata["nested"].attrs
    layout, priors = json.loads(attrs["layout"]), json.loads(attrs["priors"])
    points = np.zeros((len(samples.points), vector.size))
    if new := [
        rv for rv, v in zip(vector.variables, vector.values, strict=True) if v.name not in layout
    ]:
        if dependent_names := [
            rv.name for rv in new if find_free_ancestors(vector.model, [rv]) != [rv]
        ]:
            raise ValueError(
                f"{dependent_names[0]} is new, so its prior may not depend on other variables"
            )
        draws = ParameterVector(vector.model, new).draw_prior(len(points), int(rng.integers(2**31)))
        points[:, vector.get_variable_indices(new)] = np.resize(
            draws, (len(points), draws.shape[1])
        )
    for value, span in zip(vector.inputs, vector.slices, strict=True):
        if value.name in layout:
            old = samples.points[:, slice(*layout[value.name])]
            if old.shape != points[:, span].shape:
                raise ValueError(f"{value.name} has another shape than in the nested run")
            points[:, span] = old
    for name, values in _evaluate_log_priors(vector, points).items():
        if name in priors and not np.allclose(values, priors[name], rtol=1e-6, atol=1e-6):
            raise ValueError(f"the prior of {name} has changed, but only the likelihood may")
    return replace(samples, points=points)
