import json
import logging
import os
import platform
import signal
import subprocess
import sys
import threading
import time

import dask
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from conftest import simulate_ring
from distributed import Client, LocalCluster

import pymc_lensing as pl
from pymc_lensing.cli import main
from pymc_lensing.pipeline.results_table import ResultsTable
from pymc_lensing.pipeline.worker import _record_attempt

CATALOGUE = """Lenses for the survey

Name;Image;Noise;PSF FWHM;pixel_scale;annulus;lens;lens_light;comment
=1+1;my ring.fits;8e-5;0,25;0,12;0,6 1,95;SIE;none;first
missing;absent.fits;8e-5;0,25;0,12;0,6 1,95;sie;none

../up;my ring.fits;8e-5;0,25;0,12;0,6 1,95;sie;none
typo;my ring.fits;8e-5;wide;0,12;0,6 1,95;sie;none
"""


def kill_the_first_busy_worker(client, out):
    while not list(out.glob("*/.stages/**/*optimising-modes-1.npz")):
        time.sleep(0.05)
    busy = next(address for address, keys in client.processing().items() if keys)
    os.kill(client.run(os.getpid, workers=[busy])[busy], signal.SIGKILL)


@pytest.mark.slow
def test_a_batch_survives_bad_rows_and_a_killed_worker(tmp_path, capsys):
    fits.writeto(tmp_path / "my ring.fits", simulate_ring().image)
    (tmp_path / "lenses.csv").write_text(CATALOGUE)
    out = tmp_path / "out"
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=1, **local) as cluster, Client(cluster) as client:
        [before] = client.run(os.getpid).values()
        threading.Thread(target=kill_the_first_busy_worker, args=(client, out), daemon=True).start()
        command = ["batch", str(tmp_path / "lenses.csv"), "--out", str(out), "--seed", "1"]
        assert main([*command, "--scheduler", cluster.scheduler_address]) == 1
        assert before not in client.run(os.getpid).values()
        saved = {file: file.read_bytes() for file in [*out.glob("*/*.nc"), out / "results.csv"]}
        again = pl.batch(tmp_path / "lenses.csv", out, client, seed=1, progressbar=False)
    assert all(file.read_bytes() == content for file, content in saved.items())
    table = pd.read_csv(out / "results.csv", keep_default_na=False)
    assert list(table["name"]) == ["'=1+1", "missing", "../up", "typo"]
    assert list(table["model"]) == list(again["model"]) == ["sie", "", "sie", ""]
    assert (
        "absent.fits" in table["problems"][1]
        and "Line 8: psf_fwhm must be a number" in table["problems"][3]
    )
    np.testing.assert_allclose(again["einstein_radius"].dropna(), 1.3, atol=0.03)
    # The fit that was killed carried on to the same numbers as its twin.
    assert again["log_evidence"][0] == pytest.approx(again["log_evidence"][2], abs=1e-3)
    assert json.loads((out / "_._up/summary.json").read_text())["format"] == 2
    assert "Failed: missing" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lenses.csv", "my ring.fits", "out"]


def test_a_table_that_is_not_ours_is_kept(tmp_path):
    (tmp_path / "results.csv").write_text("name,image\na,a.fits\n")
    with pytest.raises(FileExistsError, match="--overwrite"):
        pl.batch(tmp_path / "results.csv", tmp_path)


# Replaces the fit in a worker. The lens's name chooses what happens, and its seed is its ln Z.
STUB_JOB = """
import os, signal, sys, time, types

def run_job(options):
    name = options.out.name
    if name.startswith("fatal") or (name == "once" and not (options.out / "killed").exists()):
        (options.out / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if options.seed == 2:
        raise FileExistsError("other settings")
    if options.seed == 3:
        (options.out / "started").touch()
        time.sleep(4)
    scores = dict.fromkeys(["log_evidence_error", "probability", "decisive", "reduced_chi2"], 0)
    return {"models": {"sie": {"problems": [], "parameters": {}, "log_evidence": options.seed, **scores}}}

job = sys.modules["pymc_lensing.pipeline.job"] = types.ModuleType("job")
job.fit, job.run = lambda options: options, run_job
"""


@pytest.fixture
def run_batch(tmp_path):
    def run(names, scheduler=None, **options):
        rows = [name if "," in name else f"{name},image.fits" for name in names]
        (tmp_path / "lenses.csv").write_text("\n".join(["name,image,noise,lens", *rows]))
        options = {"progressbar": False, "seed": 1} | options
        table = pl.batch(tmp_path / "lenses.csv", tmp_path / "out", scheduler, **options)
        return dict(zip(table["name"], table["status"], strict=True))

    with dask.config.set({"distributed.worker.preload": [STUB_JOB]}):
        yield run


def start_cluster(thread_count=1):
    return LocalCluster(
        n_workers=1, threads_per_worker=thread_count, host="127.0.0.1", dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, silence_logs=logging.CRITICAL,
    )  # fmt: skip


def test_a_bad_cell_or_a_refused_rerun_changes_no_other_row(run_batch, tmp_path):
    bad_rows = ["flag,a.fits,1,--help", "surplus,a.fits,1,sie,7", "empty,", "quote,a'.fits,1,x"]
    with start_cluster() as cluster:
        statuses = run_batch(["first", "tilde,a.fits,~0.02", *bad_rows, "last"], cluster)
        assert list(statuses.values()) == ["trusted"] * 2 + ["failed"] * 4 + ["trusted"]
        saved = (tmp_path / "out/results.csv").read_bytes()
        assert run_batch(["first", "last"], cluster, seed=2) == {
            "first": "failed",
            "last": "failed",
        }
    assert (tmp_path / "out/results.csv").read_bytes() == saved


@pytest.mark.slow
def test_a_lens_that_kills_its_worker_costs_no_other(run_batch):
    names = [f"fatal{index}" if index % 4 == 0 else f"valid{index}" for index in range(12)]
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        start_cluster(4) as cluster,
    ):
        statuses = run_batch(names, cluster)
    assert [name for name in names if statuses[name] == "failed"] == names[::4]


@pytest.mark.slow
def test_the_local_cluster_replaces_its_last_worker(run_batch):
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "50ms"}):
        assert run_batch(["once"], cores=1) == {"once": "trusted"}


@pytest.mark.parametrize("cause", ["scheduler was lost", "no worker for 1 s"])
def test_a_cluster_failure_ends_the_batch_and_changes_no_row(cause, run_batch, tmp_path):
    def break_cluster():
        while not list(tmp_path.glob("out/*/started")):
            time.sleep(0.05)
        if "scheduler" in cause:
            cluster.sync(cluster.scheduler.close)
        else:
            cluster.scale(0)

    with start_cluster() as cluster:
        run_batch("abc", cluster.scheduler_address)
        saved = (tmp_path / "out/results.csv").read_bytes()
        threading.Thread(target=break_cluster, daemon=True).start()
        with pytest.raises(ConnectionError, match=cause):
            run_batch("abc", cluster.scheduler_address, seed=3, worker_timeout=1)
    assert (tmp_path / "out/results.csv").read_bytes() == saved


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_the_allocator_setting_of_a_dask_nanny_is_overridden():
    code = """
import resource, numpy as np
from pymc_lensing.sampling.thread_pool import create_thread_pool
def count_page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(200):
        np.ones(100_000)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
with create_thread_pool(1):
    print(count_page_faults())
"""
    environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert int(output) < 2000  # each array has 196 pages


def test_a_rerun_keeps_rows_of_existing_results_and_columns_of_the_user(tmp_path):
    (path := tmp_path / "results.csv").write_text(
        "name,model,status,problems,slope,slope_sd,grade\n"
        "a b,sie,trusted,,2,0,A\na b,pl,trusted,,2.1,0.1,B\na b,nie,trusted,,2,0,C\n"
        "c,,failed,no file,,,D\n"
    )
    (tmp_path / "a_b").mkdir()
    (tmp_path / "a_b/pl.nc").touch()
    table = ResultsTable(path, ["a b", "c"], overwrite=False)
    for name in ("a b", "c"):
        table.update_lens(name, [{"model": "sie", "status": "has problems", "problems": "p"}])
    table.save()
    assert path.read_text().splitlines()[1:] == [
        "a b,pl,trusted,,2.1,0.1,B",
        "a b,sie,has problems,p,,,A",
        "c,sie,has problems,p,,,D",
    ]


def test_worker_deaths_on_different_models_are_counted_apart(tmp_path):
    for model in ("sie", "pl", "nfw"):
        (tmp_path / f"{model}.nc").touch()
        outcomes = [_record_attempt(tmp_path / "attempts", tmp_path) for _ in range(3)]
        assert outcomes == [True, True, False]
