"""Reasons not to trust a fit."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform
from scipy import special

from pymc_lensing.data.noise import smooth_significance
from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.inference.evidence import is_unconverged, log_evidence
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.distributions import LogIntervalTransform
from pymc_lensing.results import stored
from pymc_lensing.sampling.parameter_vector import ParameterVector, find_free_ancestors
from pymc_lensing.tensors import Tensor

_MAX_LOG_EVIDENCE_ERROR = 0.5
_MAX_BETWEEN_CHAIN_VARIANCE = 0.3  # of the total
_MIN_PRIOR_TAIL, _MIN_BOUNDED_PRIOR_TAIL = 0.001, 0.05  # prior mass beyond the posterior
_MIN_BOUND_CLEARANCE = 1.3  # standard deviations
_MIN_CHI2, _MAX_CHI2, _MAX_ARC_CHI2 = 0.1, 1.3, 2.0  # reduced
_ARC_LEVEL = 0.2  # of the model's peak
_MAX_RESIDUAL_SIGMAS, _MAX_RESIDUAL_FRACTION = 7.0, 0.5  # the latter of the arcs' significance
_MIN_SOURCE_SIGMAS = 8.0
_MAX_FULL_COUNT_PROBABILITY = 0.3
_MAX_SOURCE_RADIUS, _MIN_MAGNIFICATION = 0.7, 2.0  # the former in Einstein radii
_MAX_UNMATCHED_FLUX_FRACTION = 0.3
_MAX_RIM_BRIGHTNESS = 0.1  # of the source's peak


def _check_sampling(idata: xr.DataTree, points: Floats) -> Iterator[str]:
    if "sample_stats" not in idata.children or "rough" not in idata["sample_stats"]:
        return
    error = log_evidence(idata)[1]
    if is_unconverged(idata):
        yield f"The posterior is too rough to sample well, so ln Z is rough (at least ±{error:.1f})."
    elif error > _MAX_LOG_EVIDENCE_ERROR:
        yield f"Independent runs disagree on ln Z, which is uncertain by {error:.1f}."
    chains = np.array(np.split(points, idata["posterior"].sizes["chain"]))
    limits = _MAX_BETWEEN_CHAIN_VARIANCE * points.var(axis=0)
    if chains.shape[1] >= 50 and (chains.mean(axis=1).var(axis=0) > limits).any():
        yield "Independent runs disagree on the parameters."


def _is_at_prior_edge(prior_draws: Floats, draws: Floats, is_bounded: bool) -> bool:
    quantile = np.searchsorted(np.sort(prior_draws), draws).mean() / len(prior_draws)
    tail, clearance = (
        min(quantile, 1 - quantile),
        special.expit(draws if quantile < 0.5 else -draws),
    )
    touches_bound = is_bounded and clearance.mean() < _MIN_BOUND_CLEARANCE * clearance.std()
    return bool(tail < (_MIN_BOUNDED_PRIOR_TAIL if touches_bound else _MIN_PRIOR_TAIL))


def _check_priors(
    vector: ParameterVector, checked: dict[Tensor, Ints], points: Floats
) -> Iterator[str]:
    for variable, indices in checked.items():
        transform = vector.model.rvs_to_transforms[variable]
        is_bounded = isinstance(
            transform, IntervalTransform | LogIntervalTransform | LogOddsTransform
        )
        if any(
            _is_at_prior_edge(vector.prior_draws[:, index], points[:, index], is_bounded)
            for index in indices
        ):
            yield f"{variable.name} lies against the edge of its prior, which may be deciding the result."


def compute_reduced_chi2(bands: list[xr.Dataset]) -> float:
    return float(
        sum(band["chi2"].sum() for band in bands) / sum(band["mask"].sum() for band in bands)
    )


def _compute_arc_significance(band: xr.Dataset) -> Floats:
    return np.asarray(((band["model"] - band["lens_light"]) / band["fitted_noise"]).fillna(0))


def _check_residuals(band: xr.Dataset) -> Iterator[str]:
    mask, chi2 = band["mask"].values, band["chi2"].values
    arcs = (band["model"] - band["lens_light"]).values
    is_arc = mask & (arcs > _ARC_LEVEL * np.nanmax(arcs))
    for region, pixels, limit in (
        ("fitted pixels", mask, _MAX_CHI2),
        ("arcs", is_arc, _MAX_ARC_CHI2),
    ):
        if pixels.any() and (value := chi2[pixels].mean()) > limit + 4 * np.sqrt(2 / pixels.sum()):
            yield (
                f"The residuals are poor: reduced chi-squared is {value:.2f} over the {region}. "
                "Check the noise, the PSF, the mask and the lens family."
            )
            return
    if (value := chi2[mask].mean()) < _MIN_CHI2:
        yield f"Reduced chi-squared is only {value:.2g}: the noise is overstated, or is not a sigma."
    residuals = np.nan_to_num((band["image"] - band["model"]) / band["fitted_noise"])
    missed, explained = (
        smooth_significance(plane, 1.5).max()
        for plane in (residuals, _compute_arc_significance(band))
    )
    if missed > max(_MAX_RESIDUAL_SIGMAS, _MAX_RESIDUAL_FRACTION * explained):
        yield "Light as bright as the arcs is left unexplained: an image was missed, or needs masking."


def _check_source(system: xr.Dataset, band: xr.Dataset) -> Iterator[str]:
    if np.linalg.norm(_compute_arc_significance(band)) < _MIN_SOURCE_SIGMAS:
        yield "No lensed source is detected."
        return
    for key, text in (
        ("count", "source needs all {} blobs"),
        ("clump_count", "lens needs all {} clumps"),
    ):
        probabilities = np.asarray(system.get(f"{key}_probability", []))
        if len(probabilities) > 1 and probabilities[-1] > max(
            _MAX_FULL_COUNT_PROBABILITY, 1.5 / len(probabilities)
        ):
            yield f"The {text.format(len(probabilities) - 1)}, and may be too complex: raise max_blobs."
    radius = float(system["einstein_radius"].mean()) if "einstein_radius" in system else np.inf
    if "critical_radius" in system:
        radius = np.fmax(radius, float(system["critical_radius"].median()))
    if (
        band["source_radius"] > _MAX_SOURCE_RADIUS * radius
        or not band["magnification"].median() > _MIN_MAGNIFICATION
    ):
        yield "The source copies the arcs instead of focusing them: this may be no lens, or a wrong mode."
    if system["unseen_share"] > _MAX_UNMATCHED_FLUX_FRACTION:
        yield "The model puts bright images outside the mask that the data lack: this is a wrong mode."
    if band["rim_brightness"] > _MAX_RIM_BRIGHTNESS * band["source"].max():
        yield "The source touches the edge of its mesh."


def _select_checked_parameters(vector: ParameterVector) -> dict[Tensor, Ints]:
    """Return the main lens's variables and indices. The noise, or a faint member's mass, may be ill-defined."""
    lenses = [system.lens for system in get_lens_systems(vector.model)]
    parts = [part for lens in lenses for part in lens.parts if not part.max_blob_counts]
    member_count, checked = max((len(part.galaxies) for part in parts), default=0), {}
    for variable in find_free_ancestors(
        vector.model, [value for part in parts for value in part.parameters.values()]
    ):
        indices = vector.get_variable_indices([variable])
        if variable.ndim and member_count:  # the primary's entry, if there is one
            indices = indices[:1] if len(indices) == member_count else indices[:0]
        checked[variable] = indices
    return checked


def find_problems(idata: xr.DataTree, vector: ParameterVector, points: Floats) -> list[str]:
    checked, images = _select_checked_parameters(vector), stored.list_image_names(idata)
    checked_indices = [index for indices in checked.values() for index in indices]
    problems = [
        *_check_sampling(idata, points[:, checked_indices] if images else points),
        *_check_priors(vector, checked, points),
    ]
    for image in images:
        system, bands = stored.get_system(idata, image), stored.get_bands(idata, image)
        clearest = max(bands, key=lambda band: np.linalg.norm(_compute_arc_significance(band)))
        for band in bands:
            prefix = f"{image}: " if len(images) > 1 else ""
            prefix += f"{band.attrs['name']}: " if len(bands) > 1 else ""
            texts = [
                *_check_residuals(band),
                *(_check_source(system, band) if band is clearest else []),
            ]
            problems += [prefix + text for text in texts]
    return problems
