"""TrackMate's XML: a saved project, its short export, or that for the ISBI challenge."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import pandas as pd

from pushforward.errors import InputError

MAX_BYTES = 2**30
_SPOT_FIELDS = ("FRAME", "POSITION_T", "POSITION_X", "POSITION_Y")


def read_xml(path: Path) -> pd.DataFrame:
    """A table of the spots, for `as_tracks`. Cells are still text, so that it can name bad ones."""
    root = _parse(path)
    if (model := root.find("Model")) is not None:
        table = _project(model, path.name)
    elif root.tag == "Tracks" or root.find("TrackContestISBI2012") is not None:
        table = _export(root)
    else:
        raise InputError(f"{path.name} is XML but holds no TrackMate tracks.")
    table.attrs["source"] = path.name
    return table


def hidden_note(tracks: int) -> list[str]:
    return [f"Tracks that TrackMate's filters removed: {tracks:,}."] if tracks else []


def _parse(path: Path) -> Element:
    from defusedxml import DefusedXmlException
    from defusedxml.ElementTree import iterparse

    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path.name} is over the limit of 1 GiB. Export the spots as CSV.")
        with path.open("rb") as file:
            for _, element in (parser := iterparse(file, forbid_dtd=True)):
                # Outlines and intensities take most of a project's memory.
                if element.tag == "Spot":
                    kept = {key: element.get(key, "") for key in ("ID", *_SPOT_FIELDS)}
                    element.attrib, element.text = kept, None
        return parser.root
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except DefusedXmlException as error:
        raise InputError(
            f"{path.name} declares a document type or entities, which TrackMate never writes and "
            "which are not expanded. Save the file again from TrackMate."
        ) from error
    except (ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path.name} is damaged or is not XML ({error}).") from error


def _export(root: Element) -> pd.DataFrame:
    rows = [
        (number, spot.get("t"), spot.get("x"), spot.get("y"))
        for number, particle in enumerate(root.iter("particle"))
        for spot in particle.iter("detection")
    ]
    table = pd.DataFrame(rows, columns=["particle", "frame", "x", "y"])
    interval = float(pd.to_numeric(root.get("frameInterval", ""), errors="coerce"))
    table.attrs = {"length_unit": root.get("spaceUnits")}
    if 0 < interval < float("inf"):
        table.attrs |= {"frame_interval": interval, "time_unit": root.get("timeUnits")}
    return table


def _project(model: Element, source: str) -> pd.DataFrame:
    spots = {spot.attrib["ID"]: spot.attrib for spot in model.iter("Spot")}
    table = pd.DataFrame.from_dict(spots, orient="index", columns=list(_SPOT_FIELDS))
    frames = pd.to_numeric(table["FRAME"], errors="coerce").to_dict()
    tracks, notes = list(model.iter("Track")), []
    if (chosen := model.find("FilteredTracks")) is not None:
        shown = {entry.get("TRACK_ID") for entry in chosen}
        notes += hidden_note(sum(track.get("TRACK_ID") not in shown for track in tracks))
        tracks = [track for track in tracks if track.get("TRACK_ID") in shown]
    branches = [_branches(track, frames, source) for track in tracks]
    labels = [track.get("TRACK_ID", "") for track in tracks]
    spare = max(
        (int(label) for label in labels if label.isdecimal() and len(label) < 16), default=0
    )
    label_of: dict[str, str] = {}
    for label, parts in zip(labels, branches, strict=True):
        for number, part in enumerate(parts):
            spare += number > 0
            label_of |= dict.fromkeys(part, str(spare) if number else label)
    if forked := sum(len(parts) > 1 for parts in branches):
        notes.append(f"Tracks that divide or merge: {forked:,}. Each branch counts as a particle.")
    table["TRACK_ID"] = [label_of.get(spot, "") for spot in spots]
    table = table.rename(columns={"POSITION_T": f"POSITION_T ({model.get('timeunits', '')})"})
    table.attrs = {"length_unit": model.get("spatialunits"), "notes": notes}
    return table


def _branches(track: Element, frames: dict[str, float], source: str) -> list[list[str]]:
    """The track's spots in unbranched chains, the earliest chain first."""
    links = []
    for edge in track.iter("Edge"):
        ends = [edge.get("SPOT_SOURCE_ID", ""), edge.get("SPOT_TARGET_ID", "")]
        if unknown := [end for end in ends if end not in frames]:
            raise InputError(f"{source} is damaged: it links to a missing spot, {unknown[0]!r}.")
        links.append(sorted(ends, key=frames.__getitem__))
    leaving, arriving = Counter(a for a, _ in links), Counter(b for _, b in links)
    before = {b: a for a, b in links if leaving[a] == arriving[b] == 1}
    chains: list[list[str]] = []
    chain_of: dict[str | None, list[str]] = {}
    for spot in sorted(leaving | arriving, key=frames.__getitem__):
        if before.get(spot) not in chain_of:
            chains.append([])
        chain_of[spot] = chain_of.get(before.get(spot), chains[-1])
        chain_of[spot].append(spot)
    return chains
