"""Messages to the user, and the way that they write counts, sizes and times."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("featcache")
NAMES_SHOWN = 5  # of a longer list, in a message
remarks: list[str] = []  # what was noticed along the way, kept for the closing summary
late_faults: list[str] = []  # of fast paths whose earlier results were used; the loop stops at one
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class _AboveTheBar(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage())
        if os.getpid() == self._process:
            tqdm.write(text, file=sys.stderr)
        else:  # A worker may have been forked while the bar held its lock. It erases the bar's line itself.
            os.write(2, b"\r\33[K" * os.isatty(2) + os.fsencode(f"{text}\n"))


@contextmanager
def to_terminal(*, quiet: bool) -> Iterator[None]:
    """Print the log. Ranks but the first start `quiet`, since they would all say the same."""
    handler = _AboveTheBar()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    log.propagate = False
    remarks.clear()
    late_faults.clear()
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def say(*lines: str) -> None:
    """Results go to standard output; progress and warnings go to standard error."""
    print(printable(*lines), flush=True)


def printable(*lines: str) -> str:
    """A file name need not be valid in the terminal's encoding, and may hold escape codes or a line break."""
    text = "\n".join(_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def without_secrets(text: str) -> str:
    """Take the user, the password and the query out of each URL, and the token out of a header or command."""
    end = r"\0" if re.match(r"\s*\{?[\w+:]+:/", text) else r"\s"  # If all is a URL, a space ends no secret.
    login = rf"[^/{end}]*@|[^/{end}:]*:(?!\d+/)[^@{end}]*@"
    text = re.sub(r"(?s)^(\s*\{?pipe:).*", r"\1...", text)
    text = re.sub(
        rf"((?:abfs|wasb)s?://[\w-]+@)|(?<=\w:/)(/?)(?:{login})", r"\1\2", text
    )  # Azure's container
    text = re.sub(r"\?[^,{}/]*=[^,{}]*(?=(,[^{]*)?\})", "", text)  # in a brace pattern, more URLs follow
    query = rf"(https?:/[^{end}]*?)[?#][^{end}]*|\?[^/{end}]*=[^{end}]*"  # a glob's ? has no =
    return re.sub(rf"(?i){query}|Bearer \S+", r"\1", text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def some(names: Sequence[str], total: int) -> str:
    return ", ".join(names) + (f" and {total - len(names):,} more" if total > len(names) else "")


def size(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B") if byte_count >= 1000 else f"{byte_count:.0f}B"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else tqdm.format_interval(seconds)


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
