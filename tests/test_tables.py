"""Catalogues and tables of members, as people write them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import Table
from astropy.wcs import WCS
from conftest import build_sky_header
from hypothesis import given
from hypothesis import strategies as st

import pymc_lensing as pl
from pymc_lensing.pipeline.catalogue import read_catalogue, sanitise_directory_name

MEMBERS = "x,y,axis_ratio,angle\n0.02,-0.03,0.8,20\n1.9,-0.7,0.9,0\n-0.9,0.4,0.7,100\n"
EXPECTED = [[0.02, -0.03, 0.8, 20], [1.9, -0.7, 0.9, 0], [-0.9, 0.4, 0.7, 100]]


@pytest.fixture
def read_members(tmp_path):
    def read(text, data=None):
        (tmp_path / "members.csv").write_text(text, encoding="utf-8")
        return pl.read_members(tmp_path / "members.csv", data)

    return read


@pytest.fixture
def read_options(tmp_path):
    def read(text, **defaults):
        (tmp_path / "lenses.csv").write_text(text, encoding="utf-8")
        return [
            entry.options() for entry in read_catalogue(tmp_path / "lenses.csv", tmp_path, defaults)
        ]

    return read


@given(
    st.sampled_from([",", ";", "\t", "  ", " | "]), st.sampled_from(["\n", "\r\n", "\n\n", "\r"]),
    st.sampled_from(["", "\ufeff", 'My group, from "Gemini\n', "# "]), st.booleans(), st.booleans(),
)  # fmt: skip
def test_a_table_reads_the_same_however_it_is_saved(
    tmp_path_factory, separator, ending, top, is_upper, has_commas
):
    text = MEMBERS.replace(",", separator).replace("\n", ending)
    text = text.replace(".", ",") if has_commas and separator != "," else text
    file = tmp_path_factory.mktemp("table") / "members.csv"
    file.write_bytes((top + (text.upper() if is_upper else text)).encode())
    assert pl.read_members(file).to_numpy().tolist() == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "X (mas),Y [arcmin],q,theta (rad)\n1500,0.01,0.8,0.5235987756\n",
        'x_arcsec y (") b/a angle_deg\n1.5 0.6 0.8 30  # the primary\n',
        'name,x,y,ellipticity,angle\n#North,9,9,"0,0\nMain,1500 mas,0.6",0.2,30°\n',
        "| x | y | e1 | e2 |\n|---|---|---|---|\n| 1.5 | 0.6 | 0.05555555556 | 0.09622504486 |\n",
        "# x,y,q,angle\ny,x,q,angle\n0.6,1.5,0.8,30\n",
        'x,y,note,axis_ratio,angle\n1.5,0.6,"two\nlines",0.8,30\n',
    ],
)
def test_units_synonyms_and_comments(text, read_members):
    np.testing.assert_allclose(read_members(text), [[1.5, 0.6, 0.8, 30]])


def test_tables_in_memory_and_astropy_files(tmp_path):
    table = Table(
        {"X": [1500.0, 0] * units.mas, "y": [0.6, 0], "q": np.ma.array([1, 1], mask=[0, 1])}
    )
    table.write(tmp_path / "a.ecsv")
    rows = [[1.5, 0.6, 1, 0], [0, 0]]
    for source in (
        table,
        tmp_path / "a.ecsv",
        rows,
        pd.DataFrame([rows[0], [0, 0, np.nan, np.nan]]),
        {"x": [1.5, 0], "y": [0.6, 0], "q": [1, None]},
    ):
        np.testing.assert_allclose(
            pl.read_members(source), [[1.5, 0.6, 1, 0], [0, 0, np.nan, np.nan]]
        )


def test_sky_positions_and_angles_of_members_go_through_the_wcs(read_members):
    wcs = WCS(build_sky_header(0.1, turn=35, mirrored=True))
    data = pl.Imaging(np.zeros((41, 41)), 1.0, [[1.0]], wcs=wcs)
    sky = wcs.pixel_to_world(30, 15)
    angle = sky.position_angle(wcs.pixel_to_world(31, 16)).deg
    ra, dec = sky.to_string("hmsdms", sep=":", precision=6).split()
    members = read_members(f"RA (J2000),Dec,q,PA,mag\n{ra},{dec},0.7,{angle},21\n", data)
    np.testing.assert_allclose(members, [[1, -0.5, 0.7, 45]], atol=1e-3)
    assert "These columns of members.csv were ignored: mag." in members.attrs["notes"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1.9", "#DIV/0!", "line 3: x must be a number"),
        ("1.9", "abc", "line 3: x must be a number"),
        ("0.7,100", "1.7,100", "line 4: axis_ratio"),
        ("0.9,0\n", "0.9,\n", "line 3: it needs both axis_ratio and angle"),
        ("-0.9,0.4", "1.9,-0.7", "line 4: an earlier member"),
        ("1.9", "1,9", "line 3: it has more cells"),
        ("1.9", '"1.9', "line 3: a quote is never closed"),
        (
            "20\n1.9,-0.7,0.9,0",
            '"20\n1.9,-0.7,0.9,0"',
            "line 2: a quote is not closed until line 3",
        ),
        ("axis_ratio", "axisratio", "if it means axis_ratio"),
        ("x,y", "x (pix),y (pix)", "x is in 'pix'"),
        ("x,y", "ra,dec", "line 2: ra and dec can be read only with an image that has a WCS"),
        ("angle", "position_angle", "position_angle can be read only with"),
        ("x,y", "u,v", "no header that names the columns x and y, or ra and dec"),
    ],
)
def test_a_bad_row_is_named(old, new, cause, read_members):
    with pytest.raises(ValueError, match=cause):
        read_members(MEMBERS.replace(old, new))


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("ra,dec,size", "150.07,-1.91,4", {"position": [150.07, -1.91], "size": 4}),
        ("RA,DEC", "10 00 00,-00:30:00", {"position": [pytest.approx(150), -0.5]}),
        ("z_lens,z_source", "0.4,2", {"redshifts": [0.4, 2]}),
        ("zl,zs", "0.4,N/A", {"redshifts": None}),
        ("noise_map,mask_file,exptime (min)", "n.fits,m.fits,2", {"noise": [Path("n.fits")], "mask": [Path("m.fits")], "exposure_time": [120]}),
        ("weight_map", "w.fits", {"noise": [Path("w.fits")], "noise_kind": ["weight"]}),
        ("psf_fwhm (mas),pixel_scale (mas/pixel)", "125,50", {"psf_fwhm": [0.125], "pixel_scale": [0.05]}),
        ("psf,seeing", "p.fits,0.7", {"psf": [Path("p.fits")], "psf_fwhm": None}),
        ("annulus,lens,seed", '"0.6, 1.95","SIE, pl + shear",3.0', {"annulus": [0.6, 1.95], "lens": ["sie", "pl+shear"], "seed": 3}),
        ("annulus", "600 1900 mas", {"annulus": pytest.approx([0.6, 1.9])}),
        ("annulus", "600 mas 1.9", {"annulus": pytest.approx([0.6, 1.9])}),
        ("RAdeg,DEdeg,score", "150,2,7", {"position": [150, 2], "cores": None}),
        ("RA_ICRS,DE_ICRS", "150,2", {"position": [150, 2]}),
        ("R.A.,Decl.", "150,2", {"position": [150, 2]}),
        ("position", "10h00m00s +02d00m00s", {"position": [pytest.approx(150), 2]}),
        ("notes,noise", "two\u2028arcs,~0.02", {"noise": [Path("~0.02")]}),
    ],
)  # fmt: skip
def test_a_catalogue_column_gives_its_option(columns, cells, expected, read_options):
    [options] = read_options(f"name,image,{columns}\nA,a.fits,{cells}\n")
    assert {key: getattr(options, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,picture\na,a.fits\n", "no header that names the columns name and image"),
        ("name,image,pixel_scal\na,a.fits,1\n", "if it means pixel_scale"),
        ("name,image\na/b,a.fits\nA_B,b.fits\n", "line 2 and line 3"),
        ("name,image\n,a.fits\n", "line 2: column name is empty"),
        ("name,image\n", "lists no lens"),
        ('name,image,notes\nA,a.fits,"2 arcs\nB,b.fits,ok\n', "line 2: a quote is never closed"),
        ('name,image,exposure_time\nA,a.fits,"1,200"\n', "could be 1200 or 1.2"),
        ("name;image;exposure_time;size\nA;a.fits;1.200;2,5\n", "could be 1200 or 1.2"),
        ("name;image;exposure_time;size;annulus\nA;a.fits;1.200;2,5;0.6 1.9\n", "could be 1200"),
        ("name image  pixel_scale exposure_time\nA    a.fits             500\n", "a cell is empty"),
        ("name,image,size\nA,a.fits,4\nB,./a.fits,4\n", "a size but no position"),
        ("name,image,ra\nA,a.fits,150\n", "both ra and dec"),
        ("name,image,psf,psf_fwhm\nA,a.fits,p.fits,0.1\n", "contradicts"),
    ],
)
def test_a_bad_catalogue_is_refused(text, cause, read_options):
    with pytest.raises(ValueError, match=cause):
        read_options(text)


def test_defaults_fill_empty_cells_and_ignored_columns_are_named(read_options, tmp_path):
    for name in ("g.fits", "my i.fits"):
        (tmp_path / name).touch()
    text = 'id,image,lens,pixel_scale (mas),psf,grade\na,"g.fits ""my i.fits[SCI]""",SIE,30 60,p.fits,A\nb,g.fits\n'
    defaults = {"annulus": (1, 2), "lens": "nfw", "pixel_scale": 0.1, "psf_fwhm": 250 * units.mas}
    first, second = read_options(text, **defaults)
    assert first.images == [tmp_path / "g.fits", tmp_path / "my i.fits[SCI]"]
    assert (first.lens, first.pixel_scale, first.psf_fwhm) == (["sie"], [0.03, 0.06], None)
    assert (second.lens, second.pixel_scale, second.psf_fwhm) == (["nfw"], [0.1], [0.25])
    assert first.annulus == [1, 2]
    assert "These columns of lenses.csv were ignored: grade." in first.notes


@given(st.text(min_size=1))
def test_any_name_is_one_plain_directory(name):
    plain = sanitise_directory_name(name)
    assert plain and not plain.startswith((".", "-")) and not set(plain) & set("/\\<>\0")


def test_a_repeated_header_does_not_hide_the_rows_above_it(read_members):
    assert read_members("#x,y\n1,2\nx,y\n3,4\n")["x"].tolist() == [1, 3]


def test_members_may_be_a_skycoord_and_state_east_of_north(read_members, tmp_path):
    data = pl.Imaging(np.zeros((41, 41)), 1.0, [[1.0]], wcs=WCS(build_sky_header(0.1)))
    sky = data.wcs.pixel_to_world([30, 20], [15, 20]).galactic
    Table({"coord": sky}).write(tmp_path / "a.ecsv")
    for source in (sky, list(sky), tmp_path / "a.ecsv"):
        positions = pl.read_members(source, data)[["x", "y"]]
        np.testing.assert_allclose(positions, [[1, -0.5], [0, 0]], atol=1e-6)
    for text in ("x,y,q,pa (deg E of N)\n0,0,0.7,30", "x y q pa (deg E of N)\n0 0 0.7 30"):
        np.testing.assert_allclose(read_members(text, data), [[0, 0, 0.7, 120]], atol=1e-3)


def test_defaults_may_be_a_skycoord_or_a_magnitude(read_options):
    defaults = {"position": SkyCoord(150, 2, unit="deg"), "absolute_magnitude": -22 * units.ABmag}
    [options] = read_options("name,image,zl,zs\nA,a.fits,0.3,1\n", **defaults)
    assert (options.position, options.absolute_magnitude) == ([150, 2], -22)
