"""Finds which of a table's columns hold the time, the trajectory and the readings."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pushforward.dynamics.clock import Layout
from pushforward.dynamics.times import holds_text, looks_like_dates
from pushforward.errors import InputError
from pushforward.manifold.delays import OBJECT_NAMES, columns_called, find_column

_UNIT = r"([ _]*[(\[].*[)\]]|[ _/](s|ms|us|ns|sec|seconds|min|minutes|h|hours|d|days|utc))?"
_SURELY_TIME = re.compile(rf"(?i:(time|date|date[ _]?time|time[ _]?stamp){_UNIT})|t{_UNIT}")
_MAYBE_TIME = re.compile(
    rf"(?i)(t|year|month|week|day|hour|minute|second|frame|step|sample|index|tick)s?{_UNIT}"
)
_GROUP_NAMES = [
    name + ending
    for name in (*OBJECT_NAMES, "series", "run", "trial", "group", "subject")
    for ending in ("", "id", "no")
]


def roles(
    data: Any, source: str, layout: Layout, notes: list[str]
) -> tuple[pd.DataFrame, Any, Any, pd.DataFrame]:
    """The table, the labels of its time and group columns or None, and its readings."""
    frame = data.to_frame() if data.ndim == 1 else data
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{source} has two columns named {repeated!r}. Rename or remove one.")
    if frame.empty:
        raise InputError(f"{source} has no readings.")
    frame = _with_time_as_column(frame).copy(deep=False)
    frame.attrs["source"] = source
    readings = [frame.columns[find_column(frame, column)] for column in layout.columns or ()]
    keys: list[Any] = []
    for given, find in ((layout.group, _find_group), (layout.time, _find_time)):
        free = frame.drop(columns=[label for label in keys if label is not None])
        label = find(free) if given is None else frame.columns[find_column(frame, given)]
        keys.append(None if label in readings else label)
    group, time = keys
    if not readings:
        others = [label for label in frame.columns if label not in keys]
        readings = [label for label in others if not _is_remark(frame[label], time is not None)]
        if not readings:
            raise InputError(f"{source} has no column of numbers to forecast.")
        if ignored := [repr(label) for label in others if label not in readings]:
            notes.append(f"Columns without numbers were left out: {', '.join(ignored)}.")
    return frame, time, group, frame[readings]


def _is_remark(column: pd.Series, timed: bool) -> bool:
    """Without times, text that varies may name trajectories, so it cannot be passed over."""
    return pd.to_numeric(column, errors="coerce").isna().all() and (timed or column.nunique() < 2)


def _with_time_as_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Move times out of the index, and join times that are spread over several columns."""
    index = frame.index
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if (
        index.dtype.kind in "Mmf"
        or _MAYBE_TIME.fullmatch(name := str(index.name))
        or (_SURELY_TIME.fullmatch(name))
    ):
        label = index.name or "time"
        return frame if label in frame else frame.reset_index(drop=True).assign(**{label: index})
    labels = {str(label).casefold(): label for label in frame.columns}
    if {"date", "time"} <= set(labels) and holds_text(frame[labels["time"]]):
        parts = [labels["date"], labels["time"]]
        joined = frame[parts[0]].astype(str) + " " + frame[parts[1]].astype(str)
    elif {"year", "month"} <= set(labels) and "date" not in labels:
        parts = [labels[part] for part in ("year", "month", "day", "hour") if part in labels]
        fields = {"day": 1} | {str(part).casefold(): frame[part] for part in parts}
        joined = pd.to_datetime(pd.DataFrame(fields), errors="coerce")
    else:
        return frame
    return frame.drop(columns=parts).assign(date=joined)


def _find_time(frame: pd.DataFrame) -> Any:
    """The label of the time column, or None."""
    if frame.shape[1] < 2:
        return None
    tests = (
        lambda label: frame[label].dtype.kind in "Mm",
        lambda label: _SURELY_TIME.fullmatch(str(label)),
        lambda label: looks_like_dates(frame[label]),
        lambda label: _MAYBE_TIME.fullmatch(str(label)) and _counts_up(frame[label], True),
        lambda label: label == frame.columns[0] and _counts_up(frame[label], False),
    )
    return next((label for test in tests for label in frame.columns if test(label)), None)


def _find_group(frame: pd.DataFrame) -> Any:
    """The label of the column that names each row's trajectory, or None."""
    for label in frame.columns[sorted(columns_called(frame, _GROUP_NAMES))]:
        column = frame[label]
        if column.dtype.kind != "f" and frame.shape[1] > 1 and column.nunique() <= len(frame) / 4:
            return label
    return None


def _counts_up(column: pd.Series, named: bool) -> bool:
    """Whether the values lie on an even grid. A name that suggests time lowers the bar."""
    if column.dtype.kind not in "iuf" or len(column) < 3:
        return False
    steps = np.diff(values := column.to_numpy(float))
    if named and np.mean(steps > 0) > 0.9:
        return True
    if named:
        steps = np.diff(np.sort(values))
    step = np.median(steps)
    return bool(step > 0 and np.mean(np.abs(steps - step) <= 1e-3 * step) > 0.9)
