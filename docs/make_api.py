"""Write api.md from the public names' signatures and docstrings."""

import inspect
from pathlib import Path

import pymc_lensing as pl

TOP = "# API reference\n\n`docs/make_api.py` generates this page. Every name is `pymc_lensing.<name>`.\n"
METHODS = {
    "Imaging": ["annulus", "masked", "with_positions", "with_image"],
    "Mass": ["deflection", "declare_scalar"],
}


def entry(name, thing, depth):
    signature = inspect.signature(thing)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    call = str(inspect.Signature(bare)).replace(
        "<class 'pymc_lensing.models.mass.ellipsoids.SIE'>", "SIE"
    )
    summary, _, rest = inspect.getdoc(thing).partition("\n\n")
    details = f"\n```text\n{rest}\n```\n" if rest else ""
    return f"\n{'#' * depth} {name}\n\n`{name}{call}`\n\n{summary}\n{details}"


def page():
    parts = [TOP]
    for name in sorted(set(pl.__all__) - {"ops"}, key=lambda name: (name.islower(), name)):
        parts.append(entry(name, thing := getattr(pl, name), 2))
        parts += [entry(f"{name}.{m}", getattr(thing, m), 3) for m in METHODS.get(name, [])]
    return "".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
