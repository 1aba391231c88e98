"""The calendar in which dates are evenly spaced: seconds, days, or slots in the week or month."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from pushforward.arrays import Array
from pushforward.errors import InputError
from pushforward.io.dates import Stamps
from pushforward.io.times import JITTER, Clock, intervals_within

_DAY, _HOUR, _SECOND = (np.timedelta64(count, "s") for count in (86_400, 3600, 1))
_MONTH, _WHOLE_DAY = np.timedelta64(1, "M"), np.timedelta64(1, "D")
_MONDAY, _LAST_DATE = np.datetime64("1970-01-05", "us"), np.datetime64("9999-01-01", "us")
_WEEKDAYS = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])
_PARTS_OF_MONTHS = {1: "months", 2: "half months", 3: "thirds of months"}
_SCHEDULE, _CYCLE, _YEARLY = "scheduled readings", "intervals of a cycle", "parts of years"
# Intervals may repeat after up to so many, as the 4, 4 and 5 weeks of a fiscal quarter do.
_LONGEST_CYCLE = 13
# A holiday moves a reading by up to this share of a step.
_MOVED = 0.35
# A slot of the week is filled at least this often, relative to the fullest.
_LEAST_FILLED = 0.25
_HOURS_BETWEEN_CHANGES = 4000
_HOLIDAYS = "Holidays cannot be known, so the forecast's dates continue the usual calendar."


class _Calendar(NamedTuple):
    """`dates` gives the local time of slots, of which a reading's is near `guess`.

    `cost` counts the irregular steps that it must explain to be preferred to a plain step.
    """

    unit: str
    dates: Callable[[Array], Array]
    guess: Array
    reach: int
    cost: float


def calendar_ticks(
    stamps: Stamps, owners: Array, name: str, unit: str | None
) -> tuple[Array, Clock]:
    """Dates as ticks of the calendar with the most even steps, or of the one that `unit` names."""
    if stamps.zone is None:
        stamps = _across_clock_changes(stamps, owners)
    local, last = stamps.local.to_numpy().astype("datetime64[us]"), stamps.local.argmax()
    seconds = (stamps.local - stamps.local[last]).total_seconds().to_numpy()
    seconds = seconds - (stamps.offsets - stamps.offsets[last])
    clock = Clock(name, "seconds", partial(_after, stamps, seconds.argmax()), stamps.notes)
    best, ticks = (np.inf if unit else _irregularity(seconds, owners)), seconds - seconds.max()
    steps = intervals_within(seconds, owners)
    step = np.median(steps[steps > 0]) / 86_400 if np.any(steps > 0) else 0
    for calendar in (*_calendars(local, step, unit), *_other_calendars(local, step, unit)):
        slots = np.arange(
            calendar.guess.min() - calendar.reach, calendar.guess.max() + calendar.reach
        )
        grid = (calendar.dates(slots) - local[last]) / _SECOND
        found = np.interp((local - local[last]) / _SECOND, grid, slots)
        cost = _irregularity(found, owners) + calendar.cost
        if cost < best and np.all(np.diff(grid) > 0):
            holidays = calendar.unit != "days" and cost > calendar.cost + 1e-6
            times = partial(_in_slots, calendar.dates, stamps.zone)
            clock = Clock(name, calendar.unit, times, stamps.notes + (_HOLIDAYS,) * bool(holidays))
            snapped = np.where(abs(found - found.round()) < _MOVED, found.round(), found)
            best, ticks = cost, snapped if intervals_within(snapped, owners).all() else found
    return ticks, clock


def _irregularity(ticks: Array, owners: Array) -> float:
    """How many steps differ from the usual one, where a slight difference counts in part."""
    steps = intervals_within(ticks, owners)
    usual = np.quantile(steps, 0.5, method="lower") if len(steps) else 0
    return float(np.minimum(np.abs(steps / usual - 1) / JITTER, 1).sum()) if usual else len(steps)


def _calendars(local: Array, step: float, unit: str | None) -> Iterator[_Calendar]:
    """Those that suit a usual step of so many days."""
    days = local.astype("datetime64[D]")
    clock, weekday = local - days, (days - _MONDAY) // _DAY % 7
    hour, usual_days = np.sort(clock)[len(clock) // 2], _often(weekday)

    def weekly(name: str, weekdays: Array, hours: Any, cost: float) -> _Calendar:
        pattern = np.add.outer(weekdays * _DAY, hours).ravel()
        guess = (days - _MONDAY) // _DAY // 7 * len(pattern)
        return _Calendar(
            name,
            partial(_periodic_dates, _MONDAY, 7 * _DAY, pattern),
            guess,
            2 * len(pattern) + 1,
            cost,
        )

    if unit == "days" or (not unit and step > 0 and not np.ptp(clock)):
        yield weekly("days", np.arange(7), hour, -0.1)
    if unit == "business days" or str(unit).startswith("days of"):
        named = _WEEKDAYS[:5] if unit == "business days" else str(unit).split()
        yield weekly(str(unit), np.flatnonzero(np.isin(_WEEKDAYS, named)), hour, 0)
    elif not unit and 0.7 < step < 6.5 and 1 < len(usual_days) < 7:
        name = " ".join(["days of", *_WEEKDAYS[usual_days]])
        name = "business days" if usual_days.tolist() == [*range(5)] else name
        yield weekly(name, usual_days, hour, 1.5)
    hours = _often(clock)
    slots = len(hours) * len(usual_days) * (np.ptp(days) / _DAY / 7 + 1)
    if unit == _SCHEDULE or (
        not unit and 1 < len(hours) <= len(local) / 3 and slots < 9 * len(local)
    ):
        yield weekly(
            _SCHEDULE, usual_days if np.ptp(days) >= 7 * _DAY else np.arange(7), hours, 1.5
        )
    for parts, name in _PARTS_OF_MONTHS.items():
        if unit == name or (not unit and step > 8 and parts == max(round(30.4 / step), 1)):
            dates = partial(_monthly_dates, _month_rules(np.unique(days), parts), hour)
            guess = days.astype("datetime64[M]").astype(int) * parts
            yield _Calendar(name, dates, guess, 2 * parts + 1, -0.5 if parts == 1 else 0.3)


def _other_calendars(local: Array, step: float, unit: str | None) -> Iterator[_Calendar]:
    """A cycle of intervals, and days that are counted anew each year, as by satellites."""
    moments = np.unique(local)
    intervals = np.diff(moments)
    longest = min(_LONGEST_CYCLE, len(intervals) // 2) if unit in (None, _CYCLE) else 0
    for count in range(2, longest + 1):
        if np.array_equal(intervals[count:], intervals[:-count]):
            offsets = moments[: count + 1] - moments[0]
            dates = partial(_periodic_dates, moments[0], offsets[-1], offsets[:-1])
            yield _Calendar(_CYCLE, dates, np.array([0, len(moments)]), 1, 2.6)
            break
    years = local.astype("datetime64[Y]")
    within = _often(local - years)
    if unit == _YEARLY or (not unit and step > 4 and 1 < len(within) <= len(moments) / 2):

        def yearly(slots: Array) -> Array:
            return (slots // len(within)).astype("datetime64[Y]") + within[slots % len(within)]

        yield _Calendar(_YEARLY, yearly, years.astype(int) * len(within), 2 * len(within), 0.4)


def _often(values: Array) -> Array:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts >= _LEAST_FILLED * counts.max()]


def _periodic_dates(start: Any, period: Any, pattern: Array, slots: Array) -> Array:
    periods, within = np.divmod(slots, len(pattern))
    return start + period * periods + pattern[within]


def _monthly_dates(rules: list[Callable[[Array], Array]], hour: Any, slots: Array) -> Array:
    months, within = np.divmod(slots, len(rules))
    return np.choose(within, [rule(months.astype("datetime64[M]")) for rule in rules]) + hour


def _month_rules(days: Array, count: int) -> list[Callable[[Array], Array]]:
    """The rules that give most of these days, each for one day of a month, in order."""
    rolls = (None, "preceding", "following", "modifiedfollowing")
    rules = [partial(_day_of_month, day, roll) for roll in rolls for day in range(31, 0, -1)]
    rules += [partial(_weekday_of_month, day, k) for day in _WEEKDAYS for k in (0, 1, 2, 3, -1)]
    first, last = days[[0, -1]].astype("datetime64[M]")
    months = np.arange(first - _MONTH, last + 2 * _MONTH, _MONTH)
    matches, chosen = np.array([np.isin(days, rule(months)) for rule in rules]), []
    for _ in range(count):
        chosen.append(matches.sum(axis=1).argmax())
        matches = matches[:, ~matches[chosen[-1]]]
    return sorted((rules[k] for k in chosen), key=lambda rule: rule(months)[0])


def _day_of_month(day: int, roll: Any, months: Array) -> Array:
    """This day, or the last of a shorter month, rolled off a weekend."""
    start, following = (one.astype("datetime64[D]") for one in (months, months + _MONTH))
    days = np.minimum(start + day * _WHOLE_DAY, following) - _WHOLE_DAY
    return np.busday_offset(days, 0, roll) if roll else days


def _weekday_of_month(weekday: str, number: int, months: Array) -> Array:
    start = (months + int(number < 0) * _MONTH).astype("datetime64[D]")
    return np.busday_offset(start, number, "forward", weekday)


def _in_slots(dates: Callable[[Array], Array], zone: Any, ticks: Array) -> pd.DatetimeIndex:
    slots = np.round(ticks).astype(np.int64)
    _require_a_date(np.any(slots > 1e9) or np.any(dates(slots) > _LAST_DATE))
    local = pd.DatetimeIndex(dates(slots))
    return local.tz_localize(zone, np.ones(len(local), bool), "shift_forward") if zone else local


def _after(stamps: Stamps, last: int, seconds: Array) -> pd.DatetimeIndex:
    start = stamps.local[last].to_numpy().astype("datetime64[us]")
    _require_a_date(np.any(seconds > (_LAST_DATE - start) / _SECOND))
    shift = 0 if stamps.zone is None else stamps.offsets[last]
    dates = pd.DatetimeIndex(start + np.round(1e6 * (seconds - shift)).astype("timedelta64[us]"))
    return dates if stamps.zone is None else dates.tz_localize("UTC").tz_convert(stamps.zone)


def _require_a_date(too_late: Any) -> None:
    if too_late:
        raise InputError("The forecast would run past the year 9999. Ask for fewer steps.")


def _across_clock_changes(stamps: Stamps, owners: Array) -> Stamps:
    """Local times with no zone, with the offsets of a zone whose changes explain their jumps."""
    order = np.argsort(owners, kind="stable")
    if len(order) > 2 and np.median(np.diff(stamps.local.asi8[order])) < 0:
        order = order[::-1]
    local, joined = stamps.local[order], np.diff(owners[order]) == 0
    steps = np.diff(local.to_numpy()) / _HOUR
    usual = np.median(steps[joined]) if joined.any() else 0
    if not 0 < usual < 24:
        return stamps
    jumps = np.flatnonzero(joined & (np.abs(np.abs(steps - usual) - 1) <= JITTER * min(usual, 1)))
    back = jumps[steps[jumps] <= 0]
    fewest = _irregularity((local - local[0]) / _SECOND, owners[order])
    # Among many gaps, one of an hour may fall on some country's change by chance.
    if not len(back) and not 0 < len(jumps) <= 2 + len(local) * usual / _HOURS_BETWEEN_CHANGES:
        return stamps
    jump = (back if len(back) else jumps)[0]
    before, after = (
        local[jump + k].floor("s").to_pydatetime() + timedelta(hours=4 * k - 2) for k in (0, 1)
    )
    seen = pd.Series(local).groupby(owners[order]).cummax().groupby(owners[order]).shift()
    first_pass, offsets = ~(local <= seen.to_numpy()), None
    for zone in map(ZoneInfo, sorted(available_timezones())):
        if zone.utcoffset(before) == zone.utcoffset(after):
            continue
        if (zoned := local.tz_localize(zone, first_pass, "NaT")).hasnans:
            continue
        left = _irregularity((zoned - zoned[0]).total_seconds().to_numpy(), owners[order])
        if left < fewest - 0.5:
            fewest, offsets = left, Stamps.of(zoned).offsets[np.argsort(order)]
    if offsets is None:
        return stamps
    note = (
        f"The clocks changed, as on {local[jump]:%Y-%m-%d}, and the times were read accordingly. "
        "Later times are on the last reading's clock."
    )
    return Stamps(stamps.local, offsets, None, (*stamps.notes, note))
