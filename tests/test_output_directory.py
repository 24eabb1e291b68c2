"""The `fit` and `inspect` commands lose nothing. One real fit stands in for each that they request."""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import xarray as xr
from astropy.io import fits
from conftest import build_sky_header, simulate_ring

import pymc_lensing as pl
from pymc_lensing.cli import main
from pymc_lensing.pipeline import job

OPTIONS = [
    "--noise",
    "8e-5",
    "--psf-fwhm",
    "0.25",
    "--annulus",
    "0.6",
    "1.95",
    "--lens-light",
    "none",
]


@pytest.fixture
def run_fit(tmp_path, monkeypatch, fitted, capsys):
    """Return a function that runs the command, and gives its error message or its number of fits."""
    calls = []

    def sample(model, method, checkpoint, random_seed, **_):
        calls.append(checkpoint)
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / "1.npz").touch()
        if random_seed == 13 and len(calls) == 2:
            raise ValueError("the second fit failed")
        return fitted[1].copy()

    def run(*options, image="ring.fits", command="fit"):
        calls.clear()
        try:
            main([command, image, "--out", "out", "--lens", "sie", *OPTIONS, *options])
        except SystemExit as exit_request:
            [line] = capsys.readouterr().err.splitlines()
            assert exit_request.code == 2
            return line
        return len(calls)

    monkeypatch.setattr(pl, "sample", sample)
    monkeypatch.setattr(job, "render_report", lambda fits, summary, title: title)
    fits.writeto(tmp_path / "ring.fits", simulate_ring().image, build_sky_header(0.12))
    with chdir(tmp_path):
        yield run


def read_outputs():
    paths = (path for path in Path("out").rglob("*") if ".stages" not in path.parts)
    return {path.as_posix(): path.read_bytes() for path in paths if path.is_file()}


def test_a_refused_or_failed_rerun_changes_no_file(run_fit):
    assert run_fit() == 1 and not Path("out/.stages").exists()
    saved = read_outputs()
    assert "other data or settings" in run_fit("--seed", "13")
    assert "second fit failed" in run_fit("--seed", "13", "--lens", "sie", "pl", "--overwrite")
    assert read_outputs() == saved
    assert run_fit() == 0


@pytest.mark.parametrize("name", ["sie/parameters.csv", "report.html", "summary.json", "sie.nc"])
def test_a_file_of_the_user_is_replaced_only_when_asked(name, run_fit):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    Path("out/notes.nc").write_text("mine")
    assert name in run_fit() and path.read_text() == "mine"
    assert run_fit("--overwrite") == 1
    assert Path("out/notes.nc").read_text() == "mine"


def test_an_edited_export_is_the_file_of_the_user(run_fit):
    run_fit()
    Path("out/sie/parameters.tex").write_text("edited")
    assert "parameters.tex is not as pymc-lensing wrote it" in run_fit()
    assert run_fit("--overwrite") == 0


def test_overwrite_leaves_nothing_of_other_data(run_fit):
    Path("out/nie").mkdir(parents=True)  # as a release with no manifest left it
    Path("out/nie/parameters.csv").touch()
    xr.Dataset(attrs={"recipe": "0" * 64}).to_netcdf("out/nie.nc", engine="h5netcdf")
    Path("out/.stages/0123/").mkdir(parents=True)
    run_fit("--lens", "pl", "sie", "--overwrite")
    run_fit(command="inspect")
    Path("out/pl/mine.txt").touch()
    assert run_fit("--seed", "2", "--overwrite") == 1
    visible = sorted(name for name in os.listdir("out") if not name.startswith(".pymc"))
    assert visible == ["pl", "report.html", "sie", "sie.nc", "summary.json"]
    assert os.listdir("out/pl") == ["mine.txt"]
    assert run_fit("--seed", "2") == 0


@pytest.mark.parametrize("damage", ["truncated", "altered", "truncated, with no manifest"])
def test_a_damaged_result_is_named(damage, run_fit):
    run_fit()
    content = Path("out/sie.nc").read_bytes()
    middle = len(content) // 2
    tail = bytes([content[middle] ^ 255]) + content[middle + 1 :] if damage == "altered" else b""
    Path("out/sie.nc").write_bytes(content[:middle] + tail)
    if "manifest" in damage:
        Path("out/.pymc-lensing.json").unlink()
    assert "sie.nc is damaged" in run_fit()
    assert run_fit("--overwrite") == 1


def test_reuse_follows_the_content_and_the_wcs(run_fit):
    run_fit()
    shutil.copy("ring.fits", "copy.fits")
    assert run_fit("--lens", "sie", "nfw", "--nfw-scale-radius", "9", image="copy.fits") == 1
    assert "nfw.nc was made from other" in run_fit("--lens", "nfw", "--nfw-scale-radius", "8")
    fits.writeto(
        "ring.fits", simulate_ring().image, build_sky_header(0.12, turn=90), overwrite=True
    )
    assert run_fit("--overwrite") == 1


def test_a_full_disk_keeps_the_checkpoints(run_fit):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        message = run_fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message and "resume" in message
    assert [path.name for path in Path("out").rglob("*.n*")] == ["1.npz"]


def test_a_bad_path_is_refused_before_the_fit(run_fit):
    assert "cannot write to" in run_fit("--out", "ring.fits/out")
    Path("out").mkdir()
    Path("out/sie").touch()
    assert "cannot write to" in run_fit("--overwrite")
    assert not Path("out/.stages").exists()


def test_a_tilde_and_a_name_that_is_not_utf8(run_fit, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copy("ring.fits", name := os.fsdecode(b"h\xe9lo.fits"))
    assert run_fit("--out=~/results", image=name) == 1
    assert (tmp_path / "home/results/report.html").read_text() == r"h\xe9lo.fits"


def test_a_second_command_is_refused_until_the_first_is_killed(run_fit):
    code = (
        "import pathlib; from pymc_lensing.pipeline.locking import lock_output_directory\n"
        "with lock_output_directory(pathlib.Path('out')): input('locked\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
        holder.stdout.readline()
        assert "in use by another" in run_fit()
        holder.kill()
    assert run_fit() == 1


def test_inspect_shows_what_the_fit_uses_and_compiles_nothing(run_fit):
    code = (
        "import sys; from pymc_lensing.cli import main; main(sys.argv[1:]); "
        "assert not {'pymc', 'pytensor'} & sys.modules.keys()"
    )
    subprocess.run(
        [sys.executable, "-c", code, "inspect", "ring.fits", "--out", "out", *OPTIONS], check=True
    )
    inspection = json.loads(Path("out/inspection.json").read_text())
    assert inspection["bands"]["ring.fits"]["fitted_pixels"] == simulate_ring().mask.sum()
    assert "from the WCS" in Path("out/inspection.html").read_text()
    assert run_fit() == 1
    assert json.loads(Path("out/summary.json").read_text())["notes"] == inspection["notes"]
    saved = Path("out/sie.nc").read_bytes()
    assert run_fit("--annulus", "0.5", "1.5", command="inspect") == 0
    assert Path("out/sie.nc").read_bytes() == saved


def test_kernels_run_with_no_writable_cache(tmp_path):
    (tmp_path / "module.py").write_text(
        "from pymc_lensing.ops._numba.jit import kernel\n@kernel\ndef double(x):\n    return 2 * x\n"
    )
    (tmp_path / "__pycache__").touch()  # a file in a directory's place stops root too
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    environment |= {
        "HOME": str(tmp_path / "__pycache__/home"),
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}",
    }
    command = [sys.executable, "-c", "import module; print(module.double(21))"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment).split() == [b"42"]


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    name, number = capsys.readouterr().out.split()
    assert (
        name == "pymc-lensing"
        and f"## {number}" in (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    )


def test_overwrite_removes_a_damaged_result_only_of_other_data(run_fit):
    run_fit("--lens", "sie", "pl")
    os.truncate("out/pl.nc", 100)
    assert run_fit("--overwrite") == 0 and Path("out/pl.nc").exists()
    assert run_fit("--seed", "2", "--overwrite") == 1 and not Path("out/pl.nc").exists()
