"""The part of its video that a table's row names, by its columns for the start and the end."""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from ..errors import BadItem, UsageError
from ..items import Excerpt
from .columns import Table
from .samples import whole_number

# A column's name is matched as words in lower case, so that "Start Time (s)" and startTimeS are alike.
_START, _END = "start|begin", "end|stop|finish"
_FRAMES = "frames?|idx|index"
_PER_SECOND = {"us": 10**6} | dict.fromkeys(["ms", "msec", "msecs", "millis", "milliseconds"], 1000)
_UNITS = "|".join([_FRAMES, *_PER_SECOND, "timestamp|timecode|time|stamp|ts?|seconds?|secs?|s|hh|mm|ss|in"])
_KNOWN = f"{_UNITS}|clip|cut|segment|seg|scene|shot|span|event|offset|at|frame ?(?:num|number|id)"
_MORE = f"(?:(?:video|{_KNOWN}) ?){{0,4}}"
_EDGE = re.compile(f"(?!send|attend|intend|stops){_MORE}(?:({_START})|{_END}) ?{_MORE}")
_LENGTH = re.compile(f"(?!video){_MORE}(?:duration|dur|length) ?{_MORE}|n(?:um)? ?frames|frame ?count")
_PAIR = re.compile(f"(?:time ?stamps?|span|segment|(?:time|frame) ?range)(?: (?:{_UNITS}))?")  # both edges
_UNCLEAR = re.compile(f"offset|cut|frame idx|start min(?:utes?)?|(?:from|in|first(?= ))(?: (?:{_UNITS}))?")
_TIME = re.compile(
    r"(?:0 days )?((?:\d{1,6}:){0,2})(\d{1,12}(?:[.,]\d{0,20})?|\.\d{1,20})([eE][-+]?\d\d?)? ?(?:s|secs?)?"
)
_BLANKS = ("", "none", "null", "nan")
_IF_NO_SPAN = "If that column is no span, rename it"


def span_columns(names: Iterable[str]) -> list[str]:
    """The columns that may give a start, an end or both."""
    return [name for name in names if _EDGE.fullmatch(_words(name)) or _PAIR.fullmatch(_words(name))]


def refuse_unclear(table: Table) -> None:
    """Stop at a column of numbers that may be a start, such as `from`, or `start_x` beside `end_x`."""
    ends = {re.sub(_END, "start", words) for words in map(_words, table.names) if re.search(_END, words)}
    for name in set(table.names).difference(span_columns(table.names)):
        is_unclear = _UNCLEAR.fullmatch(_words(name)) or ("start" in _words(name) and _words(name) in ends)
        if is_unclear and any(
            re.fullmatch(r"[\[(]?\d[\d:., ]*[\])]?", str(cell)) for cell in table.examples(name)
        ):
            raise UsageError(
                f'{table.path} has the column "{name}", which may give a span of each video. If so, call the '
                f"columns start and end, or start_frame and end_frame. {_IF_NO_SPAN}."
            )


def excerpt_of(row: dict[str, Any]) -> Excerpt | None:
    """An empty cell leaves that edge at the video's own. A length counts only beside a start without an end.

    Where a row has both times and frames, the times decide, as some tools count frames from 1.
    """
    cells = [cell for cell in _cells(row) if cell[2].lower() not in _BLANKS]
    if not any(edge == "start" for edge, _, _ in cells):  # Alone, this word may well mean something else.
        cells = [cell for cell in cells if _words(cell[1]) != "finish"]
    edges = {edge for edge, _, _ in cells}
    if not (edges := edges if edges == {"start", "length"} else edges - {"length"}):
        return None
    for in_frames in (False, True):
        own = [cell for cell in cells if cell[0] in edges and _counts_frames(cell[1]) == in_frames]
        if {edge for edge, _, _ in own} == edges:
            break
    else:
        raise BadItem(
            "its start and its end or length are in different units; give both as times, or as frames"
        )
    values: dict[str, Fraction | int] = {}
    for edge, name, text in own:
        value = _value(name, text)
        if abs(float(values.setdefault(edge, value) - value)) > 0.002:  # Tables round to milliseconds.
            raise BadItem(f'its "{name}" gives another {edge} than an earlier column. {_IF_NO_SPAN}')
    start = values.get("start", 0)
    end = start + values["length"] if "length" in values else values.get("end")
    if end is not None and end <= start:
        raise BadItem(f"its span ends at {float(end):g}, which is not after its start at {float(start):g}")
    return Excerpt(start, end, in_frames)


def _cells(row: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """What each cell of a span gives, with its column and its text."""
    for name, cell in row.items():
        plain, text = _words(name), str(cell).strip()
        if edge := _EDGE.fullmatch(plain):
            yield "start" if edge[1] else "end", name, text
        elif _LENGTH.fullmatch(plain):
            yield "length", name, text
        elif _PAIR.fullmatch(plain) and isinstance(cell, dict):
            yield from _cells(cell)
        elif _PAIR.fullmatch(plain) and re.fullmatch(
            r"(?s)[\[({].*\w.*|(?!\d{7})[\d:.,]+ ?-+>? ?[\d:.,]+", text
        ):
            separator = r"\s*,\s*|\s+" if text[0] in "[({" else r" ?-+>? ?"
            parts = cell if isinstance(cell, list) else re.split(separator, text.strip("[]() "))
            if len(parts) != 2 or re.match(r".\s*[\[({]|{", text):
                raise BadItem(f'its "{name}" is {text[:60]}, and not one start and one end. {_IF_NO_SPAN}')
            yield from (
                ("start", name, str(parts[0]).strip("'\"")),
                ("end", name, str(parts[1]).strip("'\"")),
            )


def _words(name: str) -> str:
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _counts_frames(name: str) -> bool:
    return bool(re.search(_FRAMES, _words(name)))


def _value(name: str, text: str) -> Fraction | int:
    if _counts_frames(name):
        if (number := whole_number(text)) is None or number < 0:
            raise BadItem(f'its "{name}" is {text[:40]}, and not a frame\'s number from 0 on. {_IF_NO_SPAN}')
        return number
    # 1,250 may be above a thousand or below two. In a time such as 0:01,250, the comma is clear.
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) or not (time := _TIME.fullmatch(text)):
        raise BadItem(f'its "{name}" is {text[:40]}, and not a time such as 62.5 or 1:02.5. {_IF_NO_SPAN}')
    minutes = sum(int(part) * 60**power for power, part in enumerate(time[1].split(":")[-2::-1]))
    words = re.sub(f"{_START}|{_END}|duration", " ", _words(name)).split()
    per_second = 1 if time[1] else max((_PER_SECOND.get(word, 1) for word in words), default=1)
    return 60 * minutes + Fraction(time[2].replace(",", ".") + (time[3] or "")) / per_second
