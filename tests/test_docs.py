"""Each page's snippets run in order, in a folder that holds the files they name."""

import re
import runpy
import shlex
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from conftest import simulate_ring
from distributed import LocalCluster

import pymc_lensing as pl
from pymc_lensing.cli import main
from pymc_lensing.pipeline.options import parse_options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = [shlex.split(line.removeprefix("./run "), comments=True) for line in lines]
    return [line[1:] for line in words if line[:1] == ["pymc-lensing"]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    wcs, image = WCS(naxis=2), simulate_ring().image
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], [177.1381, 19.5009]
    wcs.wcs.crpix, wcs.wcs.cdelt = [19.5, 17.5], [-0.12 / 3600, 0.12 / 3600]
    for name in ("mosaic_drz", "ring", "g", "i"):
        fits.writeto(tmp_path / f"{name}.fits", image, wcs.to_header())
    (tmp_path / "lenses.csv").write_text(blocks(ROOT / "docs/surveys.md", "csv")[0])

    class Cluster(LocalCluster):
        def __init__(self, **_):
            super().__init__(
                n_workers=1,
                processes=False,
                protocol="tcp://",
                host="127.0.0.1",
                dashboard_address=None,
            )

        def scale(self, n=None, jobs=None):
            return super().scale(1 if jobs else n)

    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=Cluster))
    monkeypatch.setattr(
        pl, "sample", partial(pl.sample, draws=100, second_prior=False, budget_scale=0.1)
    )
    monkeypatch.setattr("distributed.LocalCluster", Cluster)
    with chdir(tmp_path):
        yield tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_snippets(page, folder):
    names = {"np": np, "pm": pm, "pl": pl, "__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(code, names)  # noqa: S102
    plt.close("all")
    if page.name == "README.md":
        slope = names["idata"]["posterior"]["slope"]
        assert slope.mean() == pytest.approx(1.96, abs=3 * float(slope.std()))
    if page.name == "real-data.md":
        assert pl.quantities(names["idata"])["mean"]["einstein_radius"] == pytest.approx(
            1.3, abs=0.02
        )
    if page.name == "surveys.md":
        assert list(names["table"]["einstein_radius"]) == [pytest.approx(1.3, abs=0.03)]


def test_commands(folder):
    """All must parse. The archive's runs here, for one family; others need real data, or run in CI."""
    assert all(parse_options(words) for page in PAGES for words in commands(page))
    assert (
        main(
            [
                *commands(ROOT / "docs/real-data.md")[0],
                "--lens",
                "sie+shear",
                "--node-count",
                "100",
                "--budget-scale",
                "0.1",
            ]
        )
        == 0
    )
    assert main(commands(ROOT / "docs/real-data.md")[1]) == 0
    assert (folder / "horseshoe/inspection.html").exists()
    assert (folder / "horseshoe/sie+shear/maps.fits").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_api_reference_is_current():
    assert runpy.run_path(ROOT / "docs/make_api.py")["page"]() == (ROOT / "docs/api.md").read_text()
