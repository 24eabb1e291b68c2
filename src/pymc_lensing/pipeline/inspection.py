"""The `inspect` command: the image, noise, PSF and mask that a fit would use."""

import base64
import io
import json
from argparse import Namespace
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.transforms import Affine2D

from pymc_lensing.data.foreground import ForegroundFit
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.limits import check_size
from pymc_lensing.data.psf import fwhm_in_pixels
from pymc_lensing.data.validation import Floats
from pymc_lensing.pipeline.inputs import read_inputs
from pymc_lensing.pipeline.manifest import Origin
from pymc_lensing.pipeline.output_directory import INSPECTION_NAMES, OutputDirectory

_EXCLUDED_COLOUR = "gold"
_SIGMA_TICKS = (-3, 0, 3, 10, 30, 100, 300, 1000, 10_000, 100_000)


def _show_map(
    axes: Axes, data: Imaging, values: Floats, title: str, colour_map: str, norm: Normalize
) -> None:
    transform = Affine2D(np.vstack([data.placement, [0, 0, 1]])) + axes.transData
    picture = axes.imshow(values, colour_map, norm, origin="lower", transform=transform)
    bar = axes.figure.colorbar(picture, cax=axes.inset_axes((1.03, 0, 0.05, 1)))
    if isinstance(norm, AsinhNorm):
        ticks = [tick for tick in _SIGMA_TICKS if tick <= (norm.vmax or 0)]
        bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
        bar.minorticks_off()
    x, y = data.coordinates
    if not data.region.all():
        axes.contour(x, y, data.region, [0.5], colors="C3", linewidths=0.8)
    is_excluded = data.region & ~data.usable
    axes.plot(x[is_excluded], y[is_excluded], "s", color=_EXCLUDED_COLOUR, ms=1.5, mew=0)
    axes.plot(*data.galaxies[:, :2].T, "+", color="lime")
    axes.plot(*data.positions.T, "x", color="cyan")
    xlim, ylim = (
        (
            max(values.min(), centre - 1.6 * data.radius),
            min(values.max(), centre + 1.6 * data.radius),
        )
        for values, centre in zip((x, y), data.centre, strict=True)
    )
    axes.set(title=title, xlim=xlim, ylim=ylim, xlabel='x (")', ylabel='y (")', facecolor="0.85")


def _show_psf(axes: Axes, data: Imaging) -> None:
    half_height, half_width = np.array(data.psf.shape) * data.pixel_scale / 2
    picture = axes.imshow(
        data.psf, origin="lower", extent=(-half_width, half_width, -half_height, half_height),
        cmap="magma", norm=LogNorm(1e-5 * data.psf.max(), clip=True),
    )  # fmt: skip
    axes.figure.colorbar(picture, cax=axes.inset_axes((1.03, 0, 0.05, 1)))
    fwhm = fwhm_in_pixels(data.psf) * data.pixel_scale
    axes.set(title=f'PSF, FWHM {fwhm:.3g}"', xlabel='x (")', ylabel='y (")', facecolor="black")


def plot_bands(bands: Mapping[str, Imaging]) -> Figure:
    """Draw a row for each band: the image, its fitted part, the noise and the PSF."""
    figure = Figure(figsize=(16, 3.4 * len(bands)), layout="constrained")
    rows = figure.subplots(len(bands), 4, squeeze=False)
    for (image_axes, fitted_axes, noise_axes, psf_axes), (name, data) in zip(
        rows, bands.items(), strict=True
    ):
        sky, sigma = np.median(data.image[data.usable]), data.noise_unit
        ratio = (data.image - sky) / sigma
        norm = AsinhNorm(3, vmin=-3, vmax=max(ratio[data.mask].max(), 5))
        _show_map(image_axes, data, ratio, r"Image / median $\sigma$", "gray_r", norm)
        image_axes.set_ylabel(f'{name}\ny (")', parse_math=False)

        ratio = np.full(data.image.shape, np.nan)
        np.divide(data.image - data.foreground, data.noise, out=ratio, where=data.mask)
        title = "Fitted pixels" + (" less lens light" if data.foreground.any() else "")
        norm = AsinhNorm(5, vmin=-3, vmax=max(np.nanmax(ratio), 5))
        _show_map(fitted_axes, data, ratio, rf"{title} / $\sigma$", "magma", norm)

        noise = np.where(data.usable, data.noise, np.nan)
        noise_norm = Normalize(0, max(data.noise[data.mask].max(), 1.5 * sigma))
        _show_map(noise_axes, data, noise, r"Noise $\sigma$", "viridis", noise_norm)
        _show_psf(psf_axes, data)
    return figure


def _describe_band(data: Imaging) -> dict[str, Any]:
    return {
        "shape": data.uncropped_shape,
        "pixel_scale": data.pixel_scale,
        "centre": data.centre,
        "fitted_pixels": int(data.mask.sum()),
        "excluded_pixels": data.excluded,
        "median_noise": data.noise_unit,
        "psf_shape": data.psf.shape,
        "psf_fwhm": fwhm_in_pixels(data.psf) * data.pixel_scale,
    }


def inspect_inputs(options: Namespace) -> dict[str, Any]:
    """Write the inspection's files, and return the content of inspection.json."""
    inputs = read_inputs(options)
    planned = dict.fromkeys(INSPECTION_NAMES, Origin(inputs.digest))
    output_directory = OutputDirectory(options.out, planned, options.overwrite)
    bands = dict(inputs.bands)
    for name, data in bands.items():
        check_size(data, oversample=2)
        bands[name] = (
            data
            if options.lens_light == "none"
            else ForegroundFit(data.standardise(), includes_primary=False).apply_to(
                data, data.noise_unit
            )[0]
        )
    summary = {
        "bands": {name: _describe_band(data) for name, data in bands.items()},
        "notes": inputs.list_notes(bands),
    }
    plot_bands(bands).savefig(picture := io.BytesIO(), format="png", dpi=100)
    source = files("pymc_lensing.pipeline").joinpath("inspection.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        title=inputs.title, picture=base64.b64encode(picture.getvalue()).decode(), **summary
    )
    with output_directory.stage_files() as directory:
        (directory / "inspection.png").write_bytes(picture.getvalue())
        (directory / "inspection.html").write_text(page, encoding="utf-8")
        (directory / "inspection.json").write_text(json.dumps(summary, indent=1), encoding="utf-8")
    return summary
