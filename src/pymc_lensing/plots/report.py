"""summary.json and report.html for a set of fits to the same data."""

import base64
import io
import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import arviz as az
import jinja2
import matplotlib.pyplot as plt
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pymc_lensing.inference.evidence import compare
from pymc_lensing.plots import galleries, maps
from pymc_lensing.plots.nested import plot_nested
from pymc_lensing.results import stored
from pymc_lensing.results.checks import compute_reduced_chi2
from pymc_lensing.results.physical import UNITS, format_with_error, members, quantities

_SHOWN = ("einstein_radius", "axis_ratio", "slope", "scale_radius", "core", "shear")


def format_verdict(table: pd.DataFrame) -> str:
    best, rest = table.index[0], table.iloc[1:]
    if rest.empty:
        return f"Only {best} was fitted."
    text = f"{best} has the highest evidence."
    if rest["decisive"].any():
        text += f" It beats {', '.join(rest.index[rest['decisive']])} decisively."
    if not rest["decisive"].all():
        text += f" Its lead over {', '.join(rest.index[~rest['decisive']])} is not decisive."
    for caveat in dict.fromkeys(filter(None, rest["caveat"])):
        text += f" {caveat}"
    return text


def summarise_fits(fits: Mapping[str, xr.DataTree], **physical: Any) -> dict[str, Any]:
    """The content of summary.json. Keywords go to `quantities`."""
    table, models = compare(fits), {}
    for name, idata in fits.items():
        row, bands = (
            json.loads(table.loc[name].to_json(double_precision=15)),
            stored.get_bands(idata),
        )
        models[name] = {
            "log_evidence_error": row.pop("error"),
            **row,
            "reduced_chi2": compute_reduced_chi2(bands),
            "fitted_pixels": sum(int(band["mask"].sum()) for band in bands),
            "excluded_pixels": sum(int(band.attrs["excluded_pixels"]) for band in bands),
            "problems": stored.problems(idata),
            "parameters": quantities(idata, **physical).to_dict("index"),
        }
        system = stored.get_system(idata)
        for key in {"count_probability", "clump_count_probability"} & set(system):
            models[name][key] = system[key].values.tolist()
        if "member" in system.dims:
            distances = {key: physical.get(key) for key in ("redshifts", "cosmology")}
            models[name]["members"] = members(idata, **distances).to_dict("records")
        if "information" in idata["sample_stats"]:
            models[name]["information"] = float(idata["sample_stats"]["information"])
        models[name] |= {
            k: json.loads(v) for k, v in idata.attrs.items() if k in ("versions", "settings")
        }
    return {"format": stored.FORMAT, "verdict": format_verdict(table), "models": models}


def _embed_figure(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _plot_corner(idata: xr.DataTree) -> Figure:
    lens = stored.get_system(idata)
    varied = lens[[key for key in _SHOWN if key in lens and lens[key].std() > 0]]
    size = 1.0 + 1.7 * len(varied)
    matrix = az.plot_pair(
        xr.DataTree.from_dict({"posterior": varied}),
        visuals={"scatter": {"alpha": 0.25, "size": 4}},
        figure_kwargs={"figsize": (size, size), "layout": "constrained"},
    )
    figure: Figure = matrix.viz["figure"].item()
    return figure


def _render_figures(idata: xr.DataTree) -> dict[str, str]:
    figures = {
        "The fit": maps.plot_fit,
        "The source": maps.plot_source,
        "The posterior": _plot_corner,
    }
    if "scan_log_evidence" in stored.get_band(idata):
        figures["The choice of mesh"] = maps.plot_regularisation
    if "count_probability" in stored.get_system(idata):
        figures["The blobs"] = galleries.plot_blobs
    if "nested" in idata.children:
        figures["The nested run"] = plot_nested
    if len(stored.get_bands(idata)) > 1:
        figures["The source in colour"] = galleries.plot_colour
    return {caption: _embed_figure(plot(idata)) for caption, plot in figures.items()}


def render_report(fits: Mapping[str, xr.DataTree], summary: dict[str, Any], title: str) -> str:
    """One page that needs no other file."""
    table = compare(fits)
    source = files("pymc_lensing.plots").joinpath("report.html").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    return template.render(
        title=title,
        summary=summary,
        ranked=list(table.index),
        comparison=_embed_figure(maps.plot_comparison(table)) if len(fits) > 1 else None,
        mask=_embed_figure(maps.plot_mask(next(iter(fits.values())))),
        figures={name: _render_figures(idata) for name, idata in fits.items()},
        format_with_error=format_with_error,
        units=UNITS,
    )
