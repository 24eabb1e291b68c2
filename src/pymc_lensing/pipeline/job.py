"""One lens's fits: check everything and build the models, then fit and write."""

import json
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib
import pymc as pm
import xarray as xr

import pymc_lensing as pl
from pymc_lensing.examples.horseshoe import HORSESHOE_REDSHIFTS
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.mass.families import declare_named_lens
from pymc_lensing.pipeline.inputs import Inputs, compute_input_digest, read_inputs
from pymc_lensing.pipeline.manifest import Origin
from pymc_lensing.pipeline.output_directory import REPORT_NAMES, OutputDirectory, list_model_files
from pymc_lensing.plots.report import render_report, summarise_fits
from pymc_lensing.results.physical import Distances

_DEFAULT_MAX_BLOBS = 10


@dataclass(frozen=True)
class Job:
    title: str
    notes: list[str]
    models: dict[str, pm.Model]
    output_directory: OutputDirectory
    options: Namespace


def _declare_source(options: Namespace) -> Any:
    if options.source == "blobs":
        max_blobs = _DEFAULT_MAX_BLOBS if options.max_blobs is None else options.max_blobs
        return pl.BlobSource("source", max_blobs)
    if options.source == "sersic":
        return pl.Sersic("source")
    return pl.PixelSource("source", nodes=options.node_count)


def _declare_lens_light(options: Namespace) -> Any:
    kinds = {"gaussians": pl.MultiGaussian, "sersic": pl.Sersic}
    return kinds[options.lens_light]("light") if options.lens_light in kinds else None


def _plan_files(inputs: Inputs, options: Namespace) -> dict[str, Origin]:
    planned = dict.fromkeys(REPORT_NAMES, Origin(inputs.digest))
    for name in options.lens:
        settings = f"scale_radius={options.nfw_scale_radius}" if name.startswith("nfw") else ""
        file_names = list_model_files(name, inputs.members is not None)
        planned |= dict.fromkeys(file_names, Origin(inputs.digest, settings))
    return planned


def _build_job(inputs: Inputs, options: Namespace) -> Job:
    if options.redshifts:
        Distances.between(options.redshifts)
    directory = OutputDirectory(options.out, _plan_files(inputs, options), options.overwrite)
    bands, models = inputs.bands, {}
    observed: Any = bands if len(bands) > 1 else next(iter(bands.values()))
    for name in dict.fromkeys(options.lens):
        with pm.Model() as models[name]:
            lens = declare_named_lens(name, options.nfw_scale_radius, inputs.members)
            source, lens_light = _declare_source(options), _declare_lens_light(options)
            pl.LensedImage("image", lens, source, observed, lens_light)
    [system] = get_lens_systems(models[name])
    return Job(inputs.title, inputs.list_notes(system.data), models, directory, options)


def fit(options: Namespace) -> Job:
    """Prepare the `fit` command. The caller holds the lock on `options.out` until `run` ends."""
    return _build_job(read_inputs(options), options)


def demo(options: Namespace) -> Job:
    vars(options).update(
        lens=["sie", "pl", "nfw"], source="pixels", node_count=None, lens_light="none", method="smc",
        nfw_scale_radius=20.51, redshifts=HORSESHOE_REDSHIFTS, absolute_magnitude=-23.45,
    )  # fmt: skip
    note = (
        "These data are simulated, from the power law in Table 2 of Dye et al. (2008): "
        'Einstein radius 5.00", axis ratio 0.78, slope 1.96.'
    )
    bands = {"": pl.simulate_horseshoe(random_seed=0)}
    digest = compute_input_digest(bands, None, options)
    return _build_job(Inputs("A simulated Cosmic Horseshoe", bands, None, [note], digest), options)


def _write_outputs(job: Job, fits: dict[str, xr.DataTree]) -> dict[str, Any]:
    physical = {key: getattr(job.options, key) for key in ("redshifts", "absolute_magnitude")}
    summary = summarise_fits(fits, **physical) | {"notes": job.notes}
    page = render_report(fits, summary, job.title)
    with job.output_directory.stage_files() as directory:
        (directory / "summary.json").write_text(json.dumps(summary, indent=1), encoding="utf-8")
        (directory / "report.html").write_text(page, encoding="utf-8")
        for name, idata in fits.items():
            job.output_directory.write_result(name, idata, directory)
            pl.export(idata, directory / name, **physical)
    return summary


def run(job: Job, log_message: Callable[[str], None] | None = None) -> dict[str, Any]:
    """Fit what is not yet finished, write all outputs, and return the summary."""
    matplotlib.use("agg")
    options, directory, fits = job.options, job.output_directory, {}
    shows_progress, log_message = log_message is not None, log_message or (lambda _: None)
    log_message("\n".join([job.title, *job.notes]))
    for name, model in job.models.items():
        idata = directory.load_result(name)
        log_message(f"Fitting {name}" if idata is None else f"Reusing the finished fit of {name}")
        if idata is None:
            idata = pl.sample(
                model, options.method, cores=options.cores, random_seed=options.seed, budget_scale=options.budget_scale,
                progressbar=shows_progress, checkpoint=directory.get_checkpoint_directory(name),
            )  # fmt: skip
            idata.attrs["options"] = json.dumps(vars(options), default=str)
            directory.save_result(name, idata)
        fits[name] = idata
    log_message("Writing the report")
    return _write_outputs(job, fits)
