"""Reading ln Z from results, and comparing models by it."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from pymc_lensing.data.validation import Floats

DECISIVE_NATS, DECISIVE_ERRORS = 5.0, 3.0
# Further nats that a verdict needs where ln Z has an error that its own does not hold.
_UNCONVERGED_MARGIN_NATS = 20.0
_MESH_MARGIN_NATS = 12.0  # meshes of one size scatter ln Z by about 3
_MAX_UNCONVERGED_FRACTION = 0.25  # of the runs; a stray one shows in the error instead


def _combine_runs(runs: Floats, variances: Any) -> tuple[float, float]:
    """The log of the runs' mean Z. A few runs can agree by luck, so their weights set a floor."""
    scatter = np.var(runs, ddof=1) if len(runs) > 1 else np.nan
    error = np.sqrt(np.maximum(scatter, np.mean(variances)) / len(runs))
    return float(special.logsumexp(runs) - np.log(len(runs))), float(error)


def log_evidence(idata: xr.DataTree, second_prior: bool = False) -> tuple[float, float]:
    """ln Z and its standard error, from `pl.sample` or `pm.sample_smc`.

    Parameters
    ----------
    idata : xarray.DataTree
    second_prior : bool
        Whether to return them under the other prior on a pixelised source.

    Returns
    -------
    log_evidence, error : float
        In nats, with every normalising constant, in the units of the data.
    """
    key = "second_prior_log_marginal_likelihood" if second_prior else "log_marginal_likelihood"
    if "sample_stats" not in idata.children or key not in idata["sample_stats"]:
        raise ValueError(f"this result holds no {key}: make it with pl.sample")
    stats = idata.children["sample_stats"].to_dataset()
    if f"{key}_variance" in stats:
        return _combine_runs(stats[key].values, stats[f"{key}_variance"].values)
    # pm.sample_smc keeps every stage, and for a single chain calls that axis "chain".
    stages = stats[key].values if idata["posterior"].sizes["chain"] > 1 else [stats[key].values]
    return _combine_runs(np.array([np.asarray(chain, float).ravel()[-1] for chain in stages]), 0.0)


def is_unconverged(idata: xr.DataTree, prefix: str = "") -> bool:
    flags = idata["sample_stats"].get(f"{prefix}rough")
    return flags is not None and float(np.asarray(flags).mean()) > _MAX_UNCONVERGED_FRACTION


def _list_lensing_groups(idata: xr.DataTree) -> list[xr.DataTree]:
    return list(idata.children["lensing"].leaves) if "lensing" in idata.children else []


def _find_caveat(fits: Mapping[str, xr.DataTree], best: str, name: str) -> tuple[float, str]:
    """Return the further nats by which `best` must beat `name`, and the reason."""
    if json.loads(fits[best].attrs.get("problems", "[]")):
        return np.inf, f"The fit of {best} lists a problem."
    groups = [_list_lensing_groups(fits[key]) for key in (best, name)]
    floors = [
        {group.attrs.get("noise_has_floor", 1) for group in each} == {1} or not each
        for each in groups
    ]
    if floors[0] != floors[1]:
        return np.inf, f"Only one of {best} and {name} could lower the noise below the sky's."
    for key in (best, name):
        if is_unconverged(fits[key]) or is_unconverged(fits[key], "second_prior_"):
            return _UNCONVERGED_MARGIN_NATS, f"The ln Z of {key} is rough."
    meshes = [
        [np.asarray(group["mesh_points"]).tobytes() for group in each if "mesh_points" in group]
        for each in groups
    ]
    if all(meshes) and meshes[0] != meshes[1]:
        return _MESH_MARGIN_NATS, f"The fits of {best} and {name} have different meshes."
    return 0.0, ""


def _list_observed_values(idata: xr.DataTree) -> Floats:
    """The observed values, whatever their names and however much unfitted sky surrounds them."""
    observed = (
        idata.children["observed_data"].data_vars.values()
        if "observed_data" in idata.children
        else []
    )
    values: Floats = np.concatenate([[], *(np.ravel(array) for array in observed)])
    return np.asarray(np.sort(values[values != 0]))


def _get_temperature(idata: xr.DataTree) -> float:
    return float(json.loads(idata.attrs.get("settings", "{}")).get("temperature", 1))


def _compare_with_best(
    fits: Mapping[str, xr.DataTree], best: str, second: Collection[str]
) -> pd.DataFrame:
    table = pd.DataFrame(
        [log_evidence(idata, name in second) for name, idata in fits.items()],
        index=pd.Index(list(fits), name="model"),
        columns=["log_evidence", "error"],
    )
    table["log_bayes_factor"] = table["log_evidence"] - table["log_evidence"][best]
    margin = np.maximum(
        DECISIVE_ERRORS * np.hypot(table["error"], table["error"][best]), DECISIVE_NATS
    )
    table["excess"] = -table["log_bayes_factor"] - margin
    return table


def compare(fits: Mapping[str, xr.DataTree]) -> pd.DataFrame:
    """Rank models of the same data by evidence, at equal prior odds.

    Parameters
    ----------
    fits : dict
        Each model's result, by its name.

    Returns
    -------
    pandas.DataFrame
        log_bayes_factor is against the best model, and second_prior_log_bayes_factor is the same
        under the other prior on a pixelised source. decisive says that the best model beats this
        one by over 5 nats and 3 errors, under both priors. caveat says why that was not enough.
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ValueError("compare takes a dict from each model's name to its result")
    first, *others = fits
    for name in others:
        ours, theirs = _list_observed_values(fits[first]), _list_observed_values(fits[name])
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-6, atol=0):
            raise ValueError(f"{first} and {name} were fitted to different pixels or data")
        if _get_temperature(fits[first]) != _get_temperature(fits[name]):
            raise ValueError(f"{first} and {name} are at different temperatures")
    best = max(fits, key=lambda name: log_evidence(fits[name])[0])
    table = _compare_with_best(fits, best, ())
    table["bayes_factor"] = np.exp(table["log_bayes_factor"])
    table["probability"] = special.softmax(table["log_evidence"])
    excess = table.pop("excess")
    states = {name: fits[name]["sample_stats"].attrs.get("second_prior", "") for name in fits}
    if any(states.values()):
        # A source with no second prior keeps its ln Z; one whose second was skipped proves nothing.
        second = _compare_with_best(
            fits, best, [n for n in fits if states[n] not in ("", "skipped")]
        )
        skipped = pd.Series(states) == "skipped"
        known = ~(skipped | skipped[best])
        table["second_prior_log_bayes_factor"] = second["log_bayes_factor"].where(known)
        table["second_prior_shift"] = (
            table["second_prior_log_bayes_factor"] - table["log_bayes_factor"]
        )
        excess = np.minimum(excess, second["excess"].where(known, -np.inf))
    caveats = pd.DataFrame(
        [_find_caveat(fits, best, name) for name in fits], table.index, ["margin", "text"]
    )
    table["decisive"] = excess > caveats["margin"]
    table["caveat"] = caveats["text"].where((excess > 0) & ~table["decisive"], "")
    return table.sort_values("log_evidence", ascending=False)
