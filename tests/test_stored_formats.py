"""Results of earlier releases open with the same numbers. fixtures/write_format_1.py made them."""

import io
import json
import lzma
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pymc_lensing as pl

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize("source", ["pixels", "sersic", "blobs"])
def test_a_result_of_format_1_opens_plots_and_exports(source, tmp_path):
    expected = json.loads((FIXTURES / "format_1.json").read_text())[source]
    (tmp_path / "a.nc").write_bytes(lzma.decompress((FIXTURES / f"{source}.nc.xz").read_bytes()))
    idata = az.from_netcdf(tmp_path / "a.nc")
    assert pl.log_evidence(idata) == pytest.approx(expected["log_evidence"])
    assert pl.problems(idata) == expected["problems"]
    pl.export(idata, tmp_path, redshifts=(0.5, 2))
    tables = map(pd.read_csv, (tmp_path / "parameters.csv", io.StringIO(expected["parameters"])))
    pd.testing.assert_frame_equal(*tables)
    sums = {hdu.name: np.nansum(hdu.data) for hdu in pl.to_fits(idata)[1:]}
    assert sums == pytest.approx(expected["map_sums"])
    part = pl.lensed_part(idata, lambda x, y: y > 0.05)
    assert np.nansum(part) == pytest.approx(expected["lensed_part_sum"])
    extra_plots = {"pixels": [pl.plot_regularisation], "blobs": [pl.plot_blobs]}.get(source, [])
    for plot in (pl.plot_fit, pl.plot_source, pl.plot_mask, pl.plot_source_draws, *extra_plots):
        assert plot(idata).axes
    plt.close("all")
