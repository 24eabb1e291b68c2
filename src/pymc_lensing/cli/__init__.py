"""The `pymc-lensing` command. Parsing imports nothing heavy, so that --help is instant."""

import io
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from pymc_lensing.pipeline.locking import lock_output_directory
from pymc_lensing.pipeline.options import parse_options


def _print_summary(summary: dict[str, Any]) -> None:
    from pymc_lensing.results.physical import format_with_error

    print(f"\n{'model':<11}{'ln Z':<22}{'probability':<13}{'chi2/n':<8}Einstein radius")
    for name, fit in summary["models"].items():
        evidence = format_with_error(fit["log_evidence"], fit["log_evidence_error"])
        radius = fit["parameters"]["einstein_radius"]
        print(
            f"{name:<11}{evidence:<22}{fit['probability']:<13.3f}{fit['reduced_chi2']:<8.2f}"
            f'{format_with_error(radius["mean"], radius["sd"])}"'
        )
    print(f"\n{summary['verdict']}")
    for name, fit in summary["models"].items():
        for problem in fit["problems"]:
            print(f"Problem with {name}: {problem}")


def _run_fit(options: Namespace) -> int:
    with lock_output_directory(options.out):
        from pymc_lensing.pipeline import job

        prepared = job.demo(options) if options.command == "demo" else job.fit(options)
        _print_summary(job.run(prepared, partial(print, flush=True)))
    print(f"Report: {options.out / 'report.html'}")
    return 0


def _run_inspect(options: Namespace) -> int:
    with lock_output_directory(options.out):
        from pymc_lensing.pipeline.inspection import inspect_inputs

        summary = inspect_inputs(options)
    print(*summary["notes"], sep="\n")
    for name, band in summary["bands"].items():
        print(f"{name}: {band['fitted_pixels']} pixels would be fitted.")
    print(f"Report: {options.out / 'inspection.html'}")
    return 0


def _run_batch(options: Namespace) -> int:
    from pymc_lensing.pipeline.batch import batch

    keys = "scheduler", "cores", "worker_timeout", "seed", "budget_scale", "overwrite"
    table = batch(options.catalogue, options.out, **{key: getattr(options, key) for key in keys})
    for row in table[table["status"] == "failed"].head(20).itertuples():
        print(f"Failed: {row.name}: {row.problems}")
    counts = table["status"].value_counts()
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    print(f"Table: {options.out / 'results.csv'}")
    return int("failed" in counts)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not be valid text
    try:
        options = parse_options(argv)
        if sys.stderr.isatty():
            print("Starting...", end="\r", file=sys.stderr)
        commands = {"batch": _run_batch, "inspect": _run_inspect}
        return commands.get(options.command, _run_fit)(options)
    except (ValueError, OSError) as error:
        print("pymc-lensing: error:", *str(error).split(), file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("Stopped. Repeat the command to resume.", file=sys.stderr)
        return 130
