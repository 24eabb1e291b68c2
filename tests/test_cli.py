import json

import numpy as np
import pytest
from astropy.io import fits
from conftest import simulate_ring

from pymc_lensing.cli import main


@pytest.fixture
def command(tmp_path):
    fits.writeto(tmp_path / "<b>ring.fits", simulate_ring().image)
    options = (
        "--noise 8e-5 --psf-fwhm 0.25 --pixel-scale 0.12 --annulus 0.6 1.95 --lens sie --seed 1"
        " --node-count 100 --budget-scale 0.1"
    )
    return ["fit", str(tmp_path / "<b>ring.fits"), "--out", str(tmp_path / "out"), *options.split()]


def test_fit_writes_resumes_and_protects_its_results(command, tmp_path, capsys):
    assert main([*command, "--redshifts", "0.44", "2.379"]) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    fit = summary["models"]["sie"]
    assert (summary["format"], fit["problems"], fit["probability"]) == (2, [], 1)
    assert fit["reduced_chi2"] == pytest.approx(1, abs=0.15)
    assert fit["parameters"]["einstein_radius"]["mean"] == pytest.approx(1.3, abs=0.01)
    assert fit["parameters"]["velocity_dispersion"]["mean"] == pytest.approx(253.3, abs=1)
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;ring" in page and "<b>" not in page and "http" not in page.split("base64")[0]

    saved = (tmp_path / "out/sie.nc").read_bytes()
    assert main(command) == 0
    assert "Reusing" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--noise", "9e-5"])
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "out/sie.nc").read_bytes() == saved


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--annulus 2 1", "annulus"),
        ("--pixel-scale 0", "pixel_scale"),
        ("--noise absent.fits", "absent.fits"),
        ("--noise 1 2", "--noise has 2 values"),
        ("--lens sersic", "--lens"),
        ("--redshifts 2 0.5", "redshifts"),
        ("--lens nfw --nfw-scale-radius -3", "scale_radius"),
        ("--cores 0", "--cores"),
        ("--budget-scale 0", "--budget-scale"),
        ("--max-blobs 3", "--max-blobs needs --source blobs"),
        ("--nfw-scale-radius 20", "needs an nfw model"),
        ("--psf-oversample 4", "--psf-oversample needs --psf"),
        ("--mask-means exclude", "--mask-means needs --mask"),
        ("--centre nan 0", "not a finite number"),
    ],
)
def test_bad_input_exits_with_one_line(command, options, cause, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*command, *options.split()])
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_real_horseshoe(real_data, tmp_path):
    options = (
        "--noise 12.3 --psf-fwhm 1.37 --annulus 3 6.9 --redshifts 0.44 2.379 --lens sie --seed 1"
    )
    main(
        [
            "fit",
            str(real_data / "horseshoe-int/image.fits"),
            "--out",
            str(tmp_path),
            *options.split(),
        ]
    )
    fit = json.loads((tmp_path / "summary.json").read_text())["models"]["sie"]
    means = [
        fit["parameters"][key]["mean"] for key in ("einstein_radius", "axis_ratio", "einstein_mass")
    ]
    np.testing.assert_array_less(
        np.abs(np.subtract(means, [5.0, 0.76, 5.02e12])), [0.1, 0.07, 0.25e12]
    )
    assert fit["log_evidence_error"] <= 0.2
    assert fit["problems"] == []
