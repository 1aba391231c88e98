import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import trimesh

import pushforward as pf

SAVED = Path(__file__).parent / "format1"


def test_the_command_writes_a_cell_in_real_units(command, film, recovered):
    Path("<b>spots.csv").write_text(film.tracks.to_csv(index=False))
    done = command(
        "shape", "<b>spots.csv", "-o", "out", "--pixel-size", 2, "--frame-interval", 0.1, "--json"
    )
    summary = json.loads(done.out)
    assert (done.status, summary["length_unit"], summary["time_unit"]) == (0, "µm", "s")
    assert summary["diffusion"] == pytest.approx(40 * recovered.diffusion, rel=1e-3)
    for name in ("surface.obj", "surface.ply"):
        mesh = trimesh.load(f"out/{name}", force="mesh")
        assert mesh.is_volume
        assert mesh.volume == pytest.approx(8 * recovered.volume, rel=1e-3)
    lifted = pd.read_csv("out/tracks.csv")
    np.testing.assert_allclose(pf.load("out/model.pf").lift(lifted)["z"], lifted["z"])
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "<canvas" in page
    assert "<b>" not in page
    assert "://" not in page


def test_the_command_refuses_without_writing(command, film):
    Path("tracks.csv").write_text(film.tracks[:50].to_csv(index=False))
    assert command("shape", "tracks.csv", "-o", ".").status == 2
    assert command("shape", "tracks.csv", "-o", "out", "--pixel-size", 0).status == 2
    assert command("shape", "tracks.csv", "-o", "out").status == 3
    assert not Path("out").exists()


def test_the_sphere_demo_reports_its_error(command):
    assert json.loads(command("demo", "sphere", "--json").out)["signed_z_error"] < 0.15


@pytest.mark.parametrize("name", ["diffusion", "spin", "sphere"])
def test_format_1_opens(name):
    """Each file is a fit to a unit sphere."""
    shape = pf.load(SAVED / f"{name}.pf")
    assert shape.mesh().volume == pytest.approx(shape.volume)
    np.testing.assert_allclose(np.linalg.norm(shape.vertices, axis=1), 1, atol=0.04)
    spot = pd.DataFrame({"particle": [0], "frame": 0, "x": 0.6, "y": 0.0})
    assert abs(shape.lift(spot)["z"][0]) == pytest.approx(0.8, abs=0.04)
    assert len(shape.plot().subfigs) >= 4
