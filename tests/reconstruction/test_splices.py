"""Longer and shorter forms of a curve, against the function that it is part of."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pushforward.numerics.bsplines import Axis, Spline
from pushforward.reconstruction.base import UNIFORM, Base
from pushforward.reconstruction.model import plain_model
from pushforward.reconstruction.splices import other_ends

TIMES, EVEN = np.linspace(0, 1, 5), np.linspace(0, 1, 400)


def model_of(curve):
    spline, box = Spline.through(curve, [Axis(0.0, 1.3, 40)]), np.array([[0.0, 1.0]])
    return plain_model(spline, box, Base((UNIFORM,)), 0.3 * TIMES, np.full(1, 0.1), TIMES)


def length(model):
    return 0.3 / model.shifts(TIMES)[-1]


@settings(max_examples=10)
@given(st.floats(12, 20), st.floats(0, 6), st.floats(-1, 1))
def test_laps_on_a_trend_are_continued_at_both_ends(frequency, phase, trend):
    def laps(x):
        return np.sin(frequency * x + phase) + trend * x

    before, _, after, _ = other_ends(model_of(laps), EVEN)
    x = np.linspace(0, 1.2, 50)[:, None]
    assert before.spline(x) == pytest.approx(laps(1 + length(before) * (x - 1)), abs=0.25)
    assert after.spline(x) == pytest.approx(laps(length(after) * x), abs=0.25)


def test_a_curve_is_cut_where_objects_are_lacking():
    model = model_of(lambda x: x**2)
    whole = len(list(other_ends(model, EVEN)))
    forms = list(other_ends(model, EVEN[np.abs(EVEN - 0.6) > 0.05]))
    assert len(forms) > whole
    assert [length(one) for one in forms[:2]] == pytest.approx([0.6, 0.4], abs=0.02)
