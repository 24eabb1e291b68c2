import json

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from conftest import simulate_ring
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.Util import coolest_interface, param_util

import pymc_lensing as pl
from pymc_lensing.results import stored
from pymc_lensing.tensors import evaluate_fixed

X, Y = np.random.default_rng(0).normal(size=(2, 40))
SHAPE = {"einstein_radius": 1.2, "e1": -0.13, "e2": 0.09, "x": 0.11, "y": -0.07}


def with_lens(idata, *parts):
    idata = idata.copy()
    idata["lensing/image0/lens"].attrs["parts"] = json.dumps(parts)
    return idata, np.array([evaluate_fixed(a) for a in pl.fitted_lens(idata).deflection(X, Y)])


def test_lenstronomy_reproduces_the_deflections_from_coolest(fitted, tmp_path, monkeypatch):
    idata, ours = with_lens(
        fitted[1],
        ("PowerLaw", "lens", SHAPE | {"slope": 2.2}),
        ("SIE", "satellite", SHAPE | {"einstein_radius": 0.2, "e2": -0.2, "x": 1.5}),
        ("Shear", "shear", {"gamma1": 0.03, "gamma2": -0.05}),
    )
    pl.export(idata, tmp_path)
    monkeypatch.chdir(tmp_path)
    read = coolest_interface.create_lenstronomy_from_coolest(str(tmp_path / "coolest"))
    model = LensModel(read["kwargs_model"]["lens_model_list"])
    east, north = model.alpha(-X, Y, read["kwargs_result"]["kwargs_lens"])  # its x points east
    np.testing.assert_allclose([-east, north], ours, atol=1e-6)
    np.testing.assert_array_equal(read["kwargs_data"]["image_data"][2:-2], simulate_ring().image)


def test_the_nfw_and_nie_in_coolest_are_ours(fitted, tmp_path):
    """lenstronomy's reader takes neither, so their numbers are passed to it here."""
    parts = ("NFW", "halo", SHAPE | {"scale_radius": 6.0}), ("NIE", "cored", SHAPE | {"core": 0.2})
    idata, ours = with_lens(fitted[1], *parts)
    pl.export(idata, tmp_path)
    nfw, nie = (
        {k: v["point_estimate"]["value"] for k, v in entity["mass_model"][0]["parameters"].items()}
        for entity in json.loads((tmp_path / "coolest.json").read_text())["lensing_entities"][:2]
    )
    e1, e2 = param_util.phi_q2_ellipticity(np.radians(nfw["phi"] + 90), nfw["q"])
    shape = {"e1": e1, "e2": e2, "center_x": nfw["center_x"], "center_y": nfw["center_y"]}
    pull = 4 * nfw["rho_c"] * nfw["r_s"] ** 2 * (1 - np.log(2))
    arguments = [
        {"Rs": nfw["r_s"], "alpha_Rs": pull, **shape},
        {"theta_E": nie["theta_E"], "s_scale": nie["r_core"], **shape},
    ]
    np.testing.assert_allclose(
        LensModel(["NFW_ELLIPSE_CSE", "NIE"]).alpha(X, Y, arguments), ours, atol=1e-3
    )


def test_tables_hold_the_quantities(fitted, tmp_path):
    pl.export(fitted[1], tmp_path, redshifts=(0.44, 2.379))
    expected, table = (
        pl.quantities(fitted[1], (0.44, 2.379)),
        Table.read(tmp_path / "parameters.csv"),
    )
    assert list(table["quantity"]) == list(expected.index)
    np.testing.assert_array_equal(table["mean"], expected["mean"])
    latex = Table.read(tmp_path / "parameters.tex")
    assert latex["Value"][0].startswith("$1.") and r"\times 10^{11}" in "".join(latex["Value"])
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("on_sky", [False, True])
def test_maps_put_the_source_where_it_is_on_the_sky(fitted, on_sky, tmp_path):
    idata, wcs = fitted[1].copy(), WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], [150, 60], [-40, 7]
    wcs.wcs.cd = 0.12 / 3600 * np.array([[-0.8, 0.6], [0.6, 0.8]])
    if on_sky:
        idata["lensing/image0/band0"].attrs["wcs"] = wcs.to_header_string()
    pl.to_fits(idata).writeto(tmp_path / "maps.fits")
    with fits.open(tmp_path / "maps.fits") as hdus:
        mask, source = simulate_ring().mask, hdus["SOURCE"].data
        np.testing.assert_allclose(
            (hdus["MODEL"].data + hdus["RESIDUAL"].data)[mask], simulate_ring().image[mask]
        )
        row, column = np.unravel_index(source.argmax(), source.shape)
        sky = WCS(hdus["SOURCE"].header).pixel_to_world_values(column, row)
        pixel = WCS(hdus["MODEL"].header).world_to_pixel_values(*sky)
    band = stored.get_band(idata)
    np.testing.assert_allclose(
        simulate_ring().to_arcsec(*pixel),
        [band["source_x"][column], band["source_y"][row]],
        atol=1e-5,
    )


def test_a_result_records_how_to_repeat_it():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean"), observed=[0.3])
    first = pl.sample(model, draws=100, progressbar=False)
    again = pl.sample(model, **json.loads(first.attrs["settings"]), progressbar=False)
    xr.testing.assert_equal(first["posterior"], again["posterior"])
    assert json.loads(first.attrs["versions"])["pymc"] == pm.__version__
