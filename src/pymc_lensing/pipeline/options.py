"""The options of the commands, which a catalogue's columns share."""

import argparse
import math
import os
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from pymc_lensing.family_names import FAMILY_CLASS_NAMES

LENS_MODELS = [family + shear for family in FAMILY_CLASS_NAMES for shear in ("", "+shear")]
BAND_OPTIONS = (
    "noise", "noise_kind", "exposure_time", "psf", "psf_fwhm", "psf_oversample", "psf_kind",
    "pixel_scale", "mask", "mask_means",
)  # fmt: skip
DEFAULT_WORKER_TIMEOUT = 30.0  # seconds


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parse_number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")


def _parse_number_or_path(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return _parse_path(text)


def _add_fit_options(command: argparse.ArgumentParser) -> None:
    # A catalogue sets these two: its own notes, and whether ra and dec may go unused.
    command.set_defaults(notes=(), position_is_optional=False)
    command.add_argument("images", nargs="+", type=_parse_path, metavar="IMAGE",
        help="one for each band, blue to red; file.fits[NAME] picks an extension or a band")  # fmt: skip
    command.add_argument("--out", type=_parse_path, required=True, metavar="DIR")
    number = _parse_number

    add = command.add_argument_group(
        "data", "Give one value for all bands, or one for each."
    ).add_argument
    add("--noise", nargs="+", type=_parse_number_or_path, metavar="FILE|NUMBER",
        help="default: the image's error or weight extension, or the sky's scatter")  # fmt: skip
    add("--noise-kind", nargs="+", choices=["sigma", "variance", "weight"],
        help="default: by the extension's name, or else sigma")  # fmt: skip
    add("--exposure-time", nargs="+", type=number, metavar="S", help="to add photon noise")
    add("--psf", nargs="+", type=_parse_path, metavar="FILE",
        help="an image or a PSFEx model; default: the image's PSF extension")  # fmt: skip
    add("--psf-fwhm", nargs="+", type=number, metavar="ARCSEC", help="for a Gaussian PSF")
    add("--psf-oversample", nargs="+", type=number, metavar="N",
        help="PSF pixels across an image's; default: from the PSF's header")  # fmt: skip
    add("--psf-kind", nargs="+", choices=["effective", "optical"],
        help="whether an oversampled PSF holds the response of the image's pixel or not")  # fmt: skip
    add("--pixel-scale", nargs="+", type=number, metavar="ARCSEC", help="default: from the WCS")
    add("--mask", nargs="+", type=_parse_path, metavar="FILE", help="an image or DS9 regions")
    add("--mask-means", nargs="+", choices=["use", "exclude"], help="of 1 in it; default: use")

    add = command.add_argument_group(
        "region", "By default it is chosen around the arcs."
    ).add_argument
    add("--position", nargs=2, type=number, metavar=("RA", "DEC"), help="of the lens, in degrees")
    add("--size", type=number, metavar="ARCSEC", help="of a cutout")
    add("--centre", nargs=2, type=number, metavar=("X", "Y"), help="of the lens, in arcseconds")
    add("--images-at", nargs="+", type=number, metavar="X Y", help="images of one spot, as a guide")
    add("--annulus", nargs=2, type=number, metavar=("INNER", "OUTER"), help="in arcseconds")

    add = command.add_argument_group("model").add_argument
    add(
        "--lens", nargs="+", type=str.lower, choices=LENS_MODELS, metavar="MODEL",
        default=["sie+shear", "pl+shear", "nfw+shear"],
        help="sie, nie, pl or nfw, each also with +shear; default: sie+shear pl+shear nfw+shear",
    )  # fmt: skip
    add("--source", choices=["pixels", "blobs", "sersic"], default="pixels")
    add("--max-blobs", type=int, metavar="N", help="default: 10")
    add("--node-count", type=int, metavar="N", help="of a pixelised source; default: by evidence")
    add("--lens-light", choices=["gaussians", "sersic", "none"], default="gaussians")
    add("--nfw-scale-radius", type=number, metavar="ARCSEC", help="default: inferred")
    add("--redshifts", nargs=2, type=number, metavar=("LENS", "SOURCE"), help="to report masses")
    add("--absolute-magnitude", type=number, metavar="M_R", help="to report mass to light")
    add(
        "--members", type=_parse_path, metavar="FILE.csv", help="a group: x, y[, axis_ratio, angle]"
    )
    add("--method", choices=["smc", "dns"], default="smc", help="dns is slow nested sampling")


@cache
def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pymc-lensing", description="Model a strong gravitational lens.")
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version('pymc-lensing')}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="compare three lens families on a simulated ring")
    demo.add_argument("--out", type=_parse_path, default=Path("demo-results"), metavar="DIR")
    inspect = commands.add_parser("inspect", help="draw the image, noise, PSF and mask of a fit")
    fit = commands.add_parser("fit", help="fit an image, and compare lens families by evidence")
    _add_fit_options(inspect)
    _add_fit_options(fit)

    batch = commands.add_parser("batch", help="fit a catalogue of lenses on Dask")
    batch.add_argument("catalogue", type=_parse_path, metavar="CATALOGUE.csv",
        help="columns: name, image, and any option of fit with underscores")  # fmt: skip
    batch.add_argument("--out", type=_parse_path, required=True, metavar="DIR")
    batch.add_argument("--scheduler", metavar="ADDRESS", help="default: a local cluster")
    batch.add_argument("--worker-timeout", type=_parse_number, default=DEFAULT_WORKER_TIMEOUT,
        metavar="S", help="seconds with no worker that end the batch; default: %(default)g")  # fmt: skip
    for command in (demo, inspect, fit, batch):
        add = command.add_argument
        add("--seed", type=int, metavar="N")
        add(
            "--budget-scale",
            type=_parse_number,
            default=1.0,
            metavar="X",
            help="multiplies the sampler's limit on work",
        )
        add("--cores", type=int, metavar="N", help="default: all")
        add("--overwrite", action="store_true", help="replace results of other data or settings")
    return parser


def format_flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def find_contradictions(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yield each option of `fit` that the others leave without meaning, and the reason."""
    has_nfw = any(name.startswith("nfw") for name in options.lens)
    rules = [
        ("psf_fwhm", options.psf, "contradicts --psf: give one"),
        ("psf", options.psf_fwhm, "contradicts --psf-fwhm: give one"),
        (
            "psf_oversample",
            options.psf_fwhm and options.psf_oversample != [1],
            "needs --psf, not --psf-fwhm",
        ),
        ("psf_kind", options.psf_fwhm, "needs --psf, not --psf-fwhm"),
        ("mask_means", not options.mask, "needs --mask"),
        ("max_blobs", options.source != "blobs", "needs --source blobs"),
        ("node_count", options.source != "pixels", "needs --source pixels"),
        ("nfw_scale_radius", not has_nfw, "needs an nfw model in --lens"),
        ("absolute_magnitude", not options.redshifts, "needs --redshifts"),
    ]
    for key, is_contradicted, reason in rules:
        if is_contradicted and getattr(options, key) is not None:
            yield key, f"{format_flag(key)} {reason}"


def check_options(options: argparse.Namespace) -> None:
    for key, minimum in (("seed", 0), ("cores", 1)):
        if (value := getattr(options, key)) is not None and value < minimum:
            raise ValueError(f"--{key} must be at least {minimum}, not {value}")
    if not options.budget_scale > 0:
        raise ValueError(f"--budget-scale must be positive, not {options.budget_scale}")
    if options.command not in ("fit", "inspect"):
        return
    for _, message in find_contradictions(options):
        raise ValueError(message)
    for key in BAND_OPTIONS:
        if (values := getattr(options, key)) and len(values) not in (1, len(options.images)):
            raise ValueError(
                f"{format_flag(key)} has {len(values)} values for {len(options.images)} images"
            )
    if len(options.images_at or ()) % 2:
        raise ValueError("--images-at takes pairs of x and y")


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    options = build_parser().parse_args(arguments)
    check_options(options)
    return options
