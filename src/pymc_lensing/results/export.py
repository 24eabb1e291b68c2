"""A result's maps as FITS and its parameters as tables, for readers without this package."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

from pymc_lensing.data.writing import write_file_atomically
from pymc_lensing.results import stored
from pymc_lensing.results.coolest import write_coolest
from pymc_lensing.results.physical import format_with_error, members, quantities


def _build_band_wcs(band: xr.Dataset) -> WCS:
    """The image's own; or, if it had none, x and y in arcseconds."""
    if "wcs" in band.attrs:
        return WCS(fits.Header.fromstring(band.attrs["wcs"]))
    wcs, placement = WCS(naxis=2), band["placement"].values
    wcs.wcs.ctype, wcs.wcs.cunit = ["X", "Y"], ["arcsec"] * 2
    wcs.wcs.crpix, wcs.wcs.crval, wcs.wcs.pc = [1, 1], placement[:, 2], placement[:, :2]
    return wcs


def _build_source_wcs(band: xr.Dataset, first: xr.Dataset) -> WCS:
    """The source's grid lies along the axes of the first band."""
    wcs, placement = _build_band_wcs(first), first["placement"].values
    x, y = band["source_x"].values, band["source_y"].values
    zoom = (x[1] - x[0]) * np.linalg.inv(placement[:, :2])  # image pixels for each source pixel
    corner = np.linalg.solve(placement[:, :2], [x[0], y[0]] - placement[:, 2])
    wcs.sip, wcs.wcs.crpix = None, np.linalg.solve(zoom, wcs.wcs.crpix - 1 - corner) + 1
    wcs.wcs.pc = wcs.wcs.get_pc() @ zoom
    return wcs


def to_fits(idata: xr.DataTree, image: str | None = None) -> fits.HDUList:
    """Return each band's maps as FITS extensions with a WCS.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    astropy.io.fits.HDUList
        DATA, MODEL, LENS_LIGHT, RESIDUAL, NOISE, SOURCE and SOURCE_ERROR, in the image's units.
        EXTVER numbers the bands from 1. MODEL includes LENS_LIGHT, and RESIDUAL = DATA - MODEL.
        Except in DATA, image-plane pixels outside the mask are NaN.
    """
    bands, hdus = stored.get_bands(idata, image), fits.HDUList([fits.PrimaryHDU()])
    for key in ("versions", "settings"):
        hdus[0].header.add_history(f"{key}: {idata.attrs.get(key, 'not recorded')}")
    for version, band in enumerate(bands, 1):
        band = band.assign(data=band["image"], residual=band["image"] - band["model"])
        for key in ("data", "model", "lens_light", "residual", "noise", "source", "source_error"):
            wcs = (
                _build_source_wcs(band, bands[0])
                if key.startswith("source")
                else _build_band_wcs(band)
            )
            hdu = fits.ImageHDU(band[key].values, wcs.to_header(relax=True), key, ver=version)
            hdu.header["BAND"] = json.dumps(band.attrs["name"])[1:-1]  # FITS holds only ASCII
            hdus.append(hdu)
    return hdus


def _write_table(table: Table, path: Path, kind: str) -> None:
    with write_file_atomically(path) as file:
        table.write(file, format=kind, overwrite=True)


def _format_latex(text: str) -> str:
    value, _, power = text.replace("±", r"\pm").partition("e")
    return f"${value} \\times 10^{{{int(power)}}}$" if power else f"${value}$"


def export(
    idata: xr.DataTree, folder: str | os.PathLike[str], image: str | None = None, **physical: Any
) -> None:
    """Write a result's maps and tables in formats that do not require this package.

    The files are maps.fits (see `to_fits`), parameters.csv, parameters.tex, coolest.json with its
    FITS files, and a Group's members.csv. Existing files of those names are replaced.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    folder : path
        The output directory, which is created if necessary.
    image : str, optional
        The name of a LensedImage; by default the first.
    **physical
        Keywords of `quantities`, such as `redshifts`.
    """
    table, path = quantities(idata, image=image, **physical), Path(folder).expanduser().absolute()
    path.mkdir(parents=True, exist_ok=True)
    with write_file_atomically(path / "maps.fits") as file:
        to_fits(idata, image).writeto(file, overwrite=True)
    _write_table(
        Table.from_pandas(table.rename_axis("quantity"), index=True), path / "parameters.csv", "csv"
    )
    rows = [
        (str(key).replace("_", " "), _format_latex(format_with_error(mean, sd)), unit)
        for key, (mean, sd, unit) in table.iterrows()
    ]
    _write_table(
        Table(rows=rows, names=("Quantity", "Value", "Unit")), path / "parameters.tex", "latex"
    )
    distances = {key: physical.get(key) for key in ("redshifts", "cosmology")}
    if "member" in stored.get_system(idata, image).dims:
        group = members(idata, image=image, **distances)
        _write_table(Table.from_pandas(group, index=True), path / "members.csv", "csv")
    write_coolest(idata, path, image, **distances)  # last, as it refuses a user's own profile
