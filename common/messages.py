"""Messages to the user, and the way that they write counts, sizes and times."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("featcache")
NAMES_SHOWN = 5  # of a longer list, in a message
remarks: list[str] = []  # what was noticed along the way, kept for the closing summary
late_faults: list[str] = []  # of fast paths whose earlier results were used; the loop stops at one


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(printable(prefix + record.getMessage()), file=sys.stderr)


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


def say(text: str) -> None:
    """Results go to standard output; progress and warnings go to standard error."""
    print(printable(text), flush=True)


def printable(text: str) -> str:
    """A file name need not be valid in the terminal's encoding, and may hold its escape codes."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def without_secrets(text: str) -> str:
    """Take the user, the password and the query out of each URL, and the token out of a header."""
    text = re.sub(r"(?<=\w:/)(/?)([^/\s]*@|[^/\s:]*:(?!\d+/)[^@\s]*@)", r"\1", text)
    text = re.sub(r"\?[^,{}/]*=[^,{}]*(?=(,[^{]*)?\})", "", text)  # in a brace pattern, more URLs follow
    return re.sub(r"(?i)(https?:/\S*?)[?#]\S*|\?[^/\s]*=\S*|Bearer \S+", r"\1", text)  # a glob's ? has no =


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], total: int) -> str:
    return ", ".join(names) + (f" and {total - len(names):,} more" if total > len(names) else "")


def size(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B") if byte_count >= 1000 else f"{byte_count:.0f}B"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else tqdm.format_interval(seconds)


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
