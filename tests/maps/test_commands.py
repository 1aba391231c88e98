import json
import tracemalloc
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pushforward as pf
from pushforward.datasets.densities import density

FRAME = pd.DataFrame(density("banana", 1000).samples, columns=["pH", "<i>y"])


@pytest.fixture
def table(command):
    FRAME.to_csv("table.csv", index=False)
    return FRAME


@pytest.fixture(scope="module")
def fitted():
    return pf.fit(FRAME, "polynomial")


@pytest.fixture
def model(table, fitted):
    fitted.save("model.pf")
    return fitted


def test_fit_matches_the_call_and_writes_a_report(command, table):
    done = command("fit", "table.csv", "-o", "out.pf", "--json")
    assert (done.status, json.loads(done.out)["rows"]) == (0, 1000)
    np.testing.assert_allclose(pf.load("out.pf").log_prob(table), pf.fit(table).log_prob(table))
    assert Path("out.html").read_text().count("<img") == 3


def test_fit_takes_columns_weights_and_bounds(command, table):
    table.assign(name="text", w=1.0 * (table.pH > 1)).to_csv("more.csv", index=False)
    assert "'name' is constant. Remove it" in command("fit", "more.csv").err
    options = "--columns", "ph", "--weights", "w", "--bounds", "pH=-9:", "--no-report"
    assert command("fit", "more.csv", "-o", "out/", *options).status == 0
    model = pf.load("out/model.pf")
    assert model.sample(200).pH.quantile(0.1) > 1
    assert model.log_prob([-10]) == -np.inf
    assert not Path("out/report.html").exists()


def test_sample_matches_the_call(command, model):
    done = command("sample", "model.pf", "-n", 5, "--given", "pH=1.5", "--seed", 3)
    expected = model.condition({"pH": 1.5}).sample(5, seed=3)
    pd.testing.assert_frame_equal(pd.read_csv(StringIO(done.out)), expected)


def test_score_matches_the_call(command, model, table):
    scores = pd.read_csv(StringIO(command("score", "model.pf", "table.csv").out))
    np.testing.assert_allclose(scores.log_prob, model.log_prob(table))
    summary = json.loads(command("score", "model.pf", "table.csv", "--json").out)
    assert summary["mean_log_prob"] == pytest.approx(scores.log_prob.mean())


def test_sample_and_score_stream(command):
    (model := pf.fit(density("bimodal", 100).samples, "polynomial", degree=1)).save("model.pf")
    peaks = []
    for rows in (2_200_000, 6_600_000):
        tracemalloc.start()
        assert command("sample", "model.pf", "-n", rows, "-o", "rows.npy").status == 0
        assert command("score", "model.pf", "rows.npy", "-o", "scores.npy").status == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    points, log_density = model.sample_and_log_prob(200_000)
    np.testing.assert_array_equal(np.load("rows.npy", mmap_mode="r")[:200_000], points)
    scores = np.load("scores.npy", mmap_mode="r")
    assert len(scores) == rows
    np.testing.assert_allclose(scores[:200_000].ravel(), log_density)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit table.csv -o table.csv", "would be overwritten"),
        ("fit table.csv -o page.html", "names the model file"),
        ("fit table.csv --method magic", "method must be"),
        ("fit table.csv --bounds pH=0", "LOW:HIGH"),
        ("fit table.csv --bounds pH=0:", "table.csv, row"),
        ("fit table.csv --weights mass", "no column 'mass'"),
        ("fit table.csv --method flow --checkpoint table.csv", "would be overwritten"),
        ("fit broken.csv", "broken.csv, row 3, column '<i>y'"),
        ("sample table.csv", "not a pushforward model"),
        ("sample model.pf --given pH", "has no '='"),
        ("sample model.pf --given pH=sour", "not a number"),
        ("sample model.pf -o model.pf", "would be overwritten"),
        ("score model.pf broken.csv -o scores.csv", "broken.csv, row 3"),
    ],
)
def test_bad_input_changes_no_file(command, model, arguments, message):
    Path("broken.csv").write_text("pH,<i>y\n1,2\n3,oops\n" + "4,5\n" * 20)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = command(*arguments.split(), *["--force"] * arguments.startswith("fit"))
    assert done.status == 2
    assert message in done.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("name", "figure", "most"),
    [("fold-density", "kl_from_truth", 0.012), ("between", "wasserstein_forward", 0.06)],
)
def test_demos_report_their_error(command, name, figure, most):
    assert json.loads(command("demo", name, "--json").out)[figure] < most
    assert Path(f"demo-{name}/report.html").exists()


def test_commands_on_a_mixed_table(command, mixed):
    def printed(*arguments):
        return pd.read_csv(StringIO(command(*arguments).out), dtype={"group": str})

    rows = mixed[1][:600].replace({"group": {"ant": "007", "bee": "7", "cat": "a=b"}})
    rows.assign(y=rows.y.mask(rows.index % 10 == 0)).to_csv("rows.csv", index=False)
    assert command("fit", "rows.csv", "--kind", "spent=ignore", "--no-report").status == 0
    drawn = printed("sample", "model.pf", "--given", "group=a=b", "--given", "y=2:2.5", "-n", 50)
    assert list(drawn) == ["y", "count", "flag"]
    assert drawn.y.between(2, 2.5).all()
    filled = printed("impute", "model.pf", "rows.csv")
    assert filled.notna().all(axis=None)
    assert filled.group.tolist() == rows.group.tolist()

    assert (
        command("fit", "rows.csv", "--columns", "y,group,flag", "--given", "group,flag").status == 0
    )
    assert "A conditional" in Path("model.html").read_text()
    rows[:2].to_csv("two.csv", index=False)
    expected = pf.load("model.pf").quantile([0.1, 0.9], given=rows[:2]).y
    np.testing.assert_allclose(
        printed("quantile", "model.pf", "two.csv", "-q", 0.1, "-q", 0.9).y, expected
    )
    assert printed("sample", "model.pf", "--rows", "two.csv", "-n", 2).row.tolist() == [2, 2, 3, 3]
    done = command("calibrate", "model.pf", "rows.csv", "-o", "check.html", "--json")
    assert json.loads(done.out)["coverage_90"]["y"] == pytest.approx(0.9, abs=0.05)
