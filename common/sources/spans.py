"""The part of its video that a table's row names, by its columns for the start and the end."""

import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from ..errors import BadItem
from ..items import Excerpt
from .samples import whole_number

# Names are matched in lower case, and without their spaces and punctuation.
_UNITS = "time|timestamp|timecode|ts?|m?s|m?secs?|(?:milli)?seconds?|millis|frames?|idx|index|num(?:ber)?|id"
_PARTS = "clip|cut|segment|seg|scene|shot|span|video"
_EDGE = re.compile(rf"(?:{_PARTS}|{_UNITS}){{0,3}}(start|begin|end|stop)(?:at|in|{_UNITS}){{0,3}}")
_LENGTH = re.compile(rf"(?:clip)?(duration|length|n(?:um)?(?=frames))(?:in|{_UNITS}){{0,3}}")
_PAIR = re.compile(r"timestamps?|span|segment")  # Each may hold both edges, as ["0:00:01.5", "0:00:04"].
_TIME = re.compile(
    r"(?:0 days )?((?:\d{1,6}:){0,2})(\d{1,9}(?:[.,]\d{0,20})?|\.\d{1,20})(e-\d\d)? ?(?:s|secs?)?"
)
_PER_SECOND = {"seconds": 1, "milliseconds": 1000}


def span_columns(names: Iterable[str]) -> list[str]:
    """The columns that give a start or an end, or that may give both."""
    return [name for name in names if _EDGE.fullmatch(_plain(name)) or _PAIR.fullmatch(_plain(name))]


def excerpt_of(row: dict[str, Any]) -> Excerpt | None:
    """An empty cell leaves that edge at the video's own. A length counts only beside a start without an end.

    Where a row has both times and frames, the times decide, as some tools count frames from 1.
    """
    units: dict[str, dict[str, tuple[str, Any]]] = {unit: {} for unit in (*_PER_SECOND, "frames")}
    for name, cell in row.items():
        plain, text = _plain(name), str(cell).strip()
        if _PAIR.fullmatch(plain) and (pair := re.fullmatch(r"[\[(]([^,]+),([^,]+)[\])]", text)):
            units["seconds"] |= {"start": (name, pair[1]), "end": (name, pair[2])}
        elif (match := _EDGE.fullmatch(plain) or _LENGTH.fullmatch(plain)) and text.lower() not in (
            "",
            "none",
            "nan",
        ):
            edge = {"start": "start", "begin": "start", "end": "end", "stop": "end"}.get(match[1], "length")
            units[_unit_of(name)].setdefault(edge, (name, text))
    edges = {edge for cells in units.values() for edge in cells} - {"length"}
    if not edges:
        return None
    if not (unit := next((unit for unit in units if units[unit].keys() >= edges), "")):
        raise BadItem("its start and its end are in different units; give both in seconds, or both in frames")
    cells = {edge: cell for edge, cell in units[unit].items() if edge != "length" or "end" not in edges}
    values = {edge: _value(*cell, unit) for edge, cell in cells.items()}
    start = values.get("start", 0)
    end = start + values["length"] if "length" in values else values.get("end")
    if end is not None and end <= start:
        raise BadItem(f"its span ends at {float(end):g}, which is not after its start at {float(start):g}")
    return Excerpt(start, end, in_frames=unit == "frames")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _unit_of(name: str) -> str:
    if re.search("frame|idx|index", _plain(name)):
        return "frames"
    return "milliseconds" if re.search(r"(ms|msecs?|millis|milliseconds?)$", _plain(name)) else "seconds"


def _value(name: str, text: str, unit: str) -> Fraction | int:
    text = text.strip(" '\"")
    if unit == "frames" and (number := whole_number(text)) is not None and number >= 0:
        return number
    # 1,250 may be above a thousand or below two. In a time such as 0:01,250, the comma is clear.
    if unit != "frames" and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and (time := _TIME.fullmatch(text)):
        minutes = sum(int(part) * 60**power for power, part in enumerate(time[1].split(":")[-2::-1]))
        return 60 * minutes + Fraction(time[2].replace(",", ".") + (time[3] or "")) / (
            1 if time[1] else _PER_SECOND[unit]
        )
    expected = (
        "a frame's number, from 0 on"
        if unit == "frames"
        else f"{unit} such as 62.5, or a time such as 1:02.5"
    )
    raise BadItem(f'its "{name}" is {text[:40]}, and not {expected}. If that column is no span, rename it')
