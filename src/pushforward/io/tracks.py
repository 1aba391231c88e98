"""Particle tracks, as tracking programs export them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pushforward.arrays import Array
from pushforward.checks import as_table
from pushforward.errors import InputError
from pushforward.io.columns import (
    ELAPSED_NAMES,
    FRAME_NAMES,
    OBJECT_NAMES,
    TRACK_NAMES,
    columns_called,
    split_unit,
    with_index_as_columns,
)
from pushforward.io.files import PathLike
from pushforward.io.tables import read_table
from pushforward.io.times import frame_numbers
from pushforward.io.trackmate import hidden_note, read_xml

MAX_FRAMES, MAX_POSITION = 10**11, 1e30
_NO_TRACK = ("", "none", "nan", "na", "-1", "ø")
# Imaris calls a spot's track its parent.
_NAMES = {
    "particle": (*TRACK_NAMES, "tid", "trackingid", "parent", *OBJECT_NAMES),
    "frame": FRAME_NAMES,
    "time": (*ELAPSED_NAMES, "birth"),
    "x": ("x", "positionx", "xposition", "posx", "xpos", "centroidx", "xcoordinate"),
    "y": ("y", "positiony", "yposition", "posy", "ypos", "centroidy", "ycoordinate"),
    "cell": ("cell", "cellid", "celllabel", "cellnumber", "mask", "maskid", "roi", "roiid"),
    "error": (
        "error",
        "uncertainty",
        "uncertaintyxy",
        "precision",
        "localisationerror",
        "localizationerror",
    ),
    "visible": ("trackvisible",),
}
# TrackMate follows its header with two rows of other names and one of units.
_EXTRA_HEADERS = 3

# The columns "particle", "x", "y", and one or both of "frame" and "time"; and their units.
Columns = dict[str, pd.Series]
Units = dict[str, str | None]


def read_tracks(path: PathLike, encoding: str | None = None) -> pd.DataFrame:
    """Read tracks from TrackMate (CSV or XML), Imaris, trackpy, MOSAIC or a plain table.

    A plain table needs columns for the track, the frame or time, x and y, under any of their usual
    names. A column `cell` or `mask` says which cell a spot is on, and `error`, `uncertainty` or
    `precision` how well it was localised. Other columns, z among them, are ignored.

    Args:
        path: An XML file from TrackMate, or any table that `read_table` reads.
        encoding: That of a text file which is not in UTF-8, such as "cp1252".

    Returns:
        One row per spot with the columns particle, frame, x and y, sorted by the first two, and
        cell and error if the file has them. A spot in no track, or in a hidden one, has a missing
        particle, and each branch of a dividing track is a particle of its own. `attrs` holds
        "length_unit", "time_unit" and "frame_interval" (None where the file does not say) and
        "notes", which reports such spots and tracks.

    Raises:
        InputError: The file is unreadable, lacks a column, or holds a value that is no number.

    Examples:
        >>> path = getfixture("tmp_path") / "spots.csv"
        >>> _ = path.write_text("Track ID;t (s);X (µm);Y (µm)\\n7;0,5;1,5;2\\n7;0;1;2\\n", "utf-8")
        >>> tracks = read_tracks(path)
        >>> tracks
           particle  frame    x    y
        0         7      0  1.0  2.0
        1         7      1  1.5  2.0
        >>> tracks.attrs["length_unit"], tracks.attrs["frame_interval"]
        ('µm', 0.5)
    """
    path = Path(path)
    tracks = as_tracks(
        read_xml(path) if path.suffix.lower() == ".xml" else read_table(path, encoding=encoding)
    )
    return tracks.sort_values(["particle", "frame", "x", "y"], ignore_index=True)


def as_tracks(data: Any) -> pd.DataFrame:
    """Check a table of spots and give it the form of `read_tracks`, with the rows left in order."""
    if not isinstance(data, pd.DataFrame):
        data = pd.DataFrame(data if isinstance(data, dict) else as_table(data, "tracks").values)
    known = {"source": "tracks", **data.attrs}
    source, notes = known["source"], list(known.get("notes", ()))
    columns, units = _below_extra_headers(_find_columns(data, source, notes))
    if not len(columns["x"]):
        raise InputError(f"{source} has no spots.")
    x, y = (_numbers(columns[axis], source) for axis in "xy")
    if not max(np.abs(x).max(), np.abs(y).max()) < MAX_POSITION:
        raise InputError(f"{source} has a position past the limit of {MAX_POSITION}. Remove it.")
    frames, interval = _frames(columns, units, source)
    labels = _labels(columns["particle"])
    if "visible" in columns:
        hidden = (_numbers(columns["visible"], source) == 0) & labels.notna().to_numpy()
        notes += hidden_note(labels[hidden].nunique())
        labels = _labels(labels.mask(hidden))
    cells = _cells(columns["cell"]) if "cell" in columns else None
    if cells is not None and cells.groupby(labels).transform("nunique").gt(1).mean() > 0.5:
        labels = cells.astype("string") + "/" + labels.astype("string")
        notes.append("Tracks are numbered afresh in each cell, and so are named cell/track.")
    tracks = pd.DataFrame({"particle": labels, "frame": frames, "x": x, "y": y})
    if tracks.duplicated(["particle", "frame"]).any():
        tracks = _without_forks(tracks, notes)
    loose = f"Spots that belong to no track, and are not used: {tracks['particle'].isna().sum():,}."
    if tracks["particle"].hasnans and loose not in notes:
        notes.append(loose)
    if cells is not None:
        tracks["cell"] = cells
    if "error" in columns:
        errors = pd.to_numeric(columns["error"], errors="coerce").to_numpy(float, na_value=np.nan)
        given = np.isfinite(errors) & (errors > 0)
        # Fitters give zero or nothing where they fail, so those spots count as the worst.
        if given.mean() > 0.5:
            tracks["error"] = np.where(given, errors, errors[given].max())
    tracks.index = columns["x"].index
    tracks.attrs = {
        "source": source,
        "length_unit": _length_unit(data, units, source)
        or (known.get("length_unit") or "").strip()
        or None,
        "time_unit": units.get("time", units.get("frame")) if interval else known.get("time_unit"),
        "frame_interval": interval or known.get("frame_interval"),
        "notes": notes,
    }
    return tracks


def _find_columns(table: pd.DataFrame, source: str, notes: list[str]) -> Columns:
    if table.shape[1] == 4 and not any(isinstance(name, str) for name in table.columns):
        table = table.set_axis(["particle", "frame", "x", "y"], axis=1)
        notes.append("The columns have no names, and were read as particle, frame, x, y.")
    table, found = with_index_as_columns(table, ("x", "y")).set_axis(table.index), {}
    for role, names in _NAMES.items():
        for position in columns_called(table, names)[:1]:
            found[role] = column = table.iloc[:, position]
            for twin in columns_called(table, [split_unit(column.name)[0]])[1:]:
                if not table.iloc[:, twin].astype(str).equals(column.astype(str)):
                    raise InputError(
                        f"{source}: the columns {column.name!r} and {table.columns[twin]!r} "
                        f"differ, and either could be the {role}. Remove or rename one of them."
                    )
    missing = [role for role in ("particle", "x", "y") if role not in found]
    missing += [] if found.keys() & {"frame", "time"} else ["frame"]
    if missing:
        raise InputError(
            f"{source} has no column for {', '.join(missing)}; its columns are "
            f"{', '.join(repr(str(name)[:40]) for name in table.columns[:30])}. Export the linked "
            "spots, or name the columns particle, frame, x and y."
        )
    return found


def _below_extra_headers(columns: Columns) -> tuple[Columns, Units]:
    """The columns from their first spot on, and the units that any row of the header gives."""
    skipped, units = 0, {role: split_unit(column.name)[1] for role, column in columns.items()}
    for row in range(min(_EXTRA_HEADERS, len(columns["x"]))):
        cells = {role: split_unit(column.iloc[row]) for role, column in columns.items()}
        bracketed = all(str(columns[axis].iloc[row]).startswith(("(", "[")) for axis in "xy")
        if not bracketed and not all(cells[axis][0] in _NAMES[axis] for axis in "xy"):
            break
        skipped, units = row + 1, {role: cells[role][1] or units[role] for role in columns}
    units = {
        role: None if str(unit).casefold() in ("frame", "frames") else unit
        for role, unit in units.items()
    }
    return {role: column.iloc[skipped:] for role, column in columns.items()}, units


def _length_unit(table: pd.DataFrame, units: Units, source: str) -> str | None:
    """Imaris gives the unit in a column of its own."""
    found = {units["x"], units["y"]} - {None}
    for position in columns_called(table, ["unit"]):
        if (column := table.iloc[:, position]).dtype.kind not in "iuf":
            found |= set(map(str, column.dropna().unique())) - {""}
    if len(found) > 1:
        raise InputError(
            f"{source} gives positions in several units: "
            f"{', '.join(sorted(map(repr, found))[:5])}. Convert them to one."
        )
    return next(iter(found), None)


def _numbers(column: pd.Series, source: str) -> Array:
    return as_table(column, source).values[:, 0]


def _labels(column: pd.Series) -> Any:
    """Whole numbers where all labels are, and text otherwise."""
    labels = column.reset_index(drop=True)
    if labels.dtype.kind not in "iuf":
        labels = labels.astype("string").str.strip()
        labels = labels.mask(labels.str.casefold().isin(_NO_TRACK))
    numbers = pd.to_numeric(labels, errors="coerce")
    if ((numbers.abs() < 2**62) & (numbers.round() == numbers)).sum() < labels.notna().sum():
        return labels.astype("string")
    whole = numbers.astype("Int64").replace(-1, pd.NA)
    return whole if whole.hasnans else whole.astype(np.int64)


def _cells(column: pd.Series) -> Any:
    """None if no spot has a label. In a mask, 0 is the background."""
    labels = _labels(column)
    if str(column.name).casefold().startswith("mask"):
        labels = _labels(labels.mask(labels.isin([0])))
    return labels if labels.notna().any() else None


def _frames(columns: Columns, units: Units, source: str) -> tuple[Array, float | None]:
    """Whole frame numbers, and the time between frames if a column gives it."""
    clock = columns["frame" if "frame" in columns else "time"]
    ticks, interval = _numbers(clock, source), None
    whole = (
        np.abs(ticks - ticks.round()).max() < 1e-3 and np.ptp(ticks.round()) >= np.ptp(ticks) / 2
    )
    # Whole times that all lie several apart, such as milliseconds, are no frame numbers.
    timed = "frame" not in columns and (
        units["time"] or np.diff(np.unique(ticks)).min(initial=np.inf) > 1.5
    )
    if not whole or timed:
        ticks, interval = frame_numbers(ticks, clock.index, source, str(clock.name))
    if not np.abs(ticks).max() < MAX_FRAMES:
        raise InputError(f"{source}: column {clock.name!r} passes the limit of {MAX_FRAMES:,}.")
    frames = ticks.round().astype(np.int64)
    if columns.get("time", clock) is not clock and np.ptp(frames):
        times = _numbers(columns["time"], source)
        interval = float(np.ptp(times) / np.ptp(frames))
        # Programs that were told no interval repeat the frame number as the time.
        if not units["time"] and interval == 1:
            interval = None
    return frames, interval


def _without_forks(tracks: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Leave each particle one spot in a frame: set repeats aside and part the branches."""
    labels = tracks["particle"]
    labels = labels.astype("Int64") if labels.dtype.kind == "i" else labels.copy()
    if (repeats := tracks.duplicated() & labels.notna()).any():
        labels[repeats] = pd.NA
        notes.append(f"Rows that repeat another, and so join no track: {repeats.sum():,}.")
    tracks = tracks.assign(particle=labels)
    forked = labels[tracks.duplicated(["particle", "frame"])].dropna().unique()
    if len(forked):
        rows = tracks[labels.isin(forked)].sort_values(["particle", "frame", "x", "y"])
        branches = rows.groupby("particle")[["frame", "x", "y"]].apply(_branches)
        branch = np.concatenate(branches.to_numpy())
        later = rows.assign(branch=branch)[branch > 0]
        if labels.dtype.kind == "i":
            labels[later.index] = labels.max() + 1 + later.groupby(["particle", "branch"]).ngroup()
        else:
            labels[later.index] = later["particle"] + " branch " + later["branch"].astype(str)
        notes.append(
            f"Tracks that divide or merge: {len(forked):,}. Each branch counts as a particle; a "
            "table does not list the links, so spots were joined to their nearest predecessors."
        )
    plain = labels.dtype.kind == "i" and not labels.hasnans
    return tracks.assign(particle=labels.astype(np.int64) if plain else labels)


def _branches(track: pd.DataFrame) -> Array:
    """Branch numbers of one track's spots. A branch ends where two spots follow the same one."""
    from scipy.spatial import KDTree

    points, branch = track[["x", "y"]].to_numpy(), np.zeros(len(track), int)
    first, *later = np.split(np.arange(len(track)), np.flatnonzero(np.diff(track["frame"])) + 1)
    branch[first], count = first, len(first)
    for before, now in zip([first, *later], later, strict=False):
        parent = KDTree(points[before]).query(points[now])[1]
        fresh = np.bincount(parent)[parent] > 1
        branch[now] = np.where(fresh, count + fresh.cumsum() - 1, branch[before][parent])
        count += fresh.sum()
    return branch
