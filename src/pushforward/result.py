"""What every fit returns."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pushforward.io.files import PathLike
from pushforward.io.models import write_model
from pushforward.stored import Stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Stored):
    """A fitted model that can explain, draw and save itself.

    Attributes:
        diagnostics: What was chosen and how well it fits, as plain numbers, text and lists.
            Under "notes" are sentences on assumptions and on what the data leaves open.
    """

    diagnostics: dict[str, Any] = field(default_factory=dict)

    def save(self, path: PathLike) -> None:
        """Write a model file for `pf.load`. An earlier file stays whole if the write fails.

        Args:
            path: The file, by custom with the suffix .pf. Missing folders are made.

        Raises:
            InputError: The file cannot be written.
        """
        write_model(self, path)

    def plot(self) -> "Figure":
        """The panels of this result's report, as one Matplotlib figure."""
        # Looked up at the call, because plots sit above results and Matplotlib is slow to load.
        return import_module("pushforward.plots").plot(self)

    def __repr__(self) -> str:
        rows = [f"  {label}: {text}" for label, text in summary_rows(self.diagnostics)]
        notes = [f"  Note: {note}" for note in self.diagnostics.get("notes", ())]
        return "\n".join([type(self).__name__, *rows, *notes])


def summary_rows(diagnostics: dict[str, Any]) -> list[tuple[str, str]]:
    """Labels and texts of the diagnostics that are short enough to read at a glance."""
    rows = (
        (key.replace("_", " "), _readable(value, " to " if "%_interval" in key else ", "))
        for key, value in diagnostics.items()
        if key != "notes"
    )
    return [row for row in rows if len(row[1]) <= 160]


def _readable(value: Any, joint: str = ", ") -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.4g}"
        case [list() | tuple(), *_]:
            return "; ".join(_readable(item, joint) for item in value)
        case list() | tuple():
            texts = (str(item) if type(item) is int else _readable(item) for item in value)
            return joint.join(texts) or "none"
        case dict():
            return "; ".join(f"{key}: {_readable(item)}" for key, item in value.items()) or "none"
    return "none" if value is None else str(value)
