import numpy as np
import pandas as pd
import pytest
import trimesh

import pushforward as pf
from pushforward.datasets import cells


def test_the_generator_diffuses_as_on_a_sphere():
    ball = cells.cell_surface("ellipsoid", (1, 1, 1))
    film = cells.diffusion(ball, particles=3000, steps=4, step=0.1, noise=0)
    table = film.tracks.assign(z=film.z).sort_values(["frame", "particle"])
    points = table[["x", "y", "z"]].to_numpy().reshape(5, -1, 3)
    decay = np.vecdot(points[0], points[4]).mean()
    assert decay == pytest.approx(np.exp(-2 * film.diffusion * 4), abs=0.003)


def test_the_capsule_matches_its_formulas():
    film = cells.diffusion(cells.cell_surface("capsule", (2, 0.8, 0.8)))
    shape = pf.recover_shape(film.tracks)
    low, high = shape.volume_interval
    assert low < np.pi * 0.8**2 * (2.4 + 4 / 3 * 0.8) < high < 1.1 * low
    assert shape.area == pytest.approx(2 * np.pi * 0.8 * 4, rel=0.02)
    assert shape.diffusion == pytest.approx(film.diffusion, rel=0.03)
    assert shape.flat_diffusion < 0.8 * film.diffusion
    assert shape.diagnostics["localisation_noise"] == pytest.approx(
        np.sqrt(2 * film.diffusion) / 8, rel=0.2
    )
    assert film.errors(shape)["surface"] < 0.01


@pytest.mark.slow
def test_the_real_embryo(real_data):
    embryo = trimesh.load(next((real_data / "embryo_mesh").glob("*.obj")), force="mesh")
    embryo = trimesh.Trimesh(embryo.vertices - embryo.center_mass, embryo.faces[:, ::-1])
    film = cells.diffusion(embryo)
    errors = film.errors(pf.recover_shape(film.tracks))
    assert errors["surface"] < 0.04
    assert abs(errors["volume"]) < 0.08
    assert abs(errors["diffusion"]) < 0.03


def test_the_mesh_is_closed_and_is_what_was_measured(recovered):
    mesh = trimesh.Trimesh(recovered.vertices, recovered.faces)
    assert mesh.is_volume
    assert mesh.euler_number == 2
    assert (mesh.area, mesh.volume) == pytest.approx((recovered.area, recovered.volume))


def test_lift_keeps_rows_and_does_not_pretend_to_know_the_side(film, recovered):
    far = pd.DataFrame({"particle": [None], "frame": 0, "x": 9.0, "y": 0.0})
    lifted = recovered.lift(pd.concat([film.tracks, far.astype({"particle": float})]))
    np.testing.assert_array_equal(lifted["x"][:-1], film.tracks["x"])
    assert np.std(lifted["z"][:-1] - np.abs(film.z)) < 0.04
    assert (lifted["p_upper"] == 0.5).all()
    assert lifted["on_cell"].tolist() == [True] * len(film.z) + [False]


def test_framing_and_labels_change_nothing_and_metres_keep_their_digits(film, recovered, tmp_path):
    places = (film.tracks["x"] + 1j * film.tracks["y"]).to_numpy() * 3e-6 * np.exp(2j) + 1e-3
    moved = film.tracks.assign(x=places.real, y=places.imag, frame=film.tracks["frame"] + 7.0)
    moved = moved.assign(particle="p" + (moved["particle"] * 37 % 701).astype(str))[::-1]
    again = pf.recover_shape(moved.set_index("frame", drop=False))
    assert np.divide(again.volume_interval, 3e-6**3) == pytest.approx(
        recovered.volume_interval, rel=1e-3
    )
    assert again.diffusion / 3e-6**2 == pytest.approx(recovered.diffusion, rel=1e-3)
    again.export(tmp_path / "cell.obj")
    mesh = trimesh.load(tmp_path / "cell.obj", force="mesh", process=False)
    np.testing.assert_allclose(mesh.vertices * 1e6, again.vertices * 1e6, atol=1e-6)


def test_gaps_stuck_particles_and_wrong_links_do_not_bias(film):
    tracks, rng = film.tracks.copy(), np.random.default_rng(0)
    stuck = tracks["particle"] < 100
    tracks.loc[stuck, ["x", "y"]] = tracks.groupby("particle")[["x", "y"]].transform("first")[stuck]
    tracks.loc[(tracks["frame"] > 10) & (tracks["particle"] > 600), "particle"] += 1
    shape = pf.recover_shape(tracks[rng.random(len(tracks)) > 0.25])
    assert shape.diffusion == pytest.approx(film.diffusion, rel=0.05)
    assert shape.volume == pytest.approx(film.surface.volume, rel=0.06)
    assert "barely move" in " ".join(shape.diagnostics["notes"])


def test_motion_during_the_exposure_is_allowed_for(egg):
    film = cells.diffusion(egg, particles=600, steps=83, step=0.02, noise=0)
    exposed = (
        film.tracks.assign(frame=film.tracks["frame"] // 4).groupby(["particle", "frame"]).mean()
    )
    assert pf.recover_shape(exposed).diffusion == pytest.approx(4 * film.diffusion, rel=0.06)


def test_uneven_coverage_is_noticed(film):
    chance = np.exp(film.tracks.groupby("particle")["x"].transform("mean") - 1)
    keep = np.random.default_rng(0).random(700)[film.tracks["particle"]] < chance
    shape = pf.recover_shape(film.tracks[keep])
    assert any(text.startswith("Not assumed: even coverage") for text in shape.assumptions)
    assert shape.volume == pytest.approx(film.surface.volume, rel=0.1)


def test_a_tilted_cell_gets_two_sides():
    tilt = trimesh.transformations.rotation_matrix(0.6, [0, 1, 0])
    surface = cells.cell_surface("ellipsoid", (1, 0.8, 0.4)).apply_transform(tilt)
    film = cells.diffusion(surface, particles=800)
    shape = pf.recover_shape(film.tracks)
    assert film.errors(shape)["surface"] < 0.03
    lifted = shape.lift(film.tracks)
    sure = (lifted["p_upper"] - 0.5).abs() > 0.4
    z = lifted["z"][sure]
    assert sure.mean() > 0.1
    assert max(np.mean(np.abs(sign * z - film.z[sure]) < 0.1) for sign in (1, -1)) > 0.8


def test_steps_a_quarter_of_the_radius_long():
    film = cells.diffusion(particles=1500, steps=8, step=0.14, noise=0.02)
    errors = film.errors(pf.recover_shape(film.tracks))
    assert abs(errors["volume"]) < 0.06
    assert abs(errors["diffusion"]) < 0.05
