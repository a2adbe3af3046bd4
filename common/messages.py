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
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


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


def say(*lines: str) -> None:
    """Results go to standard output; progress and warnings go to standard error."""
    print(printable(*lines), flush=True)


def printable(*lines: str) -> str:
    """A file name need not be valid in the terminal's encoding, and may hold escape codes or a line break."""
    text = "\n".join(_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def without_secrets(text: str) -> str:
    """Take the user, the password and the query out of each URL, and the token out of a header."""
    text = re.sub(r"(?<=\w:/)(/?)([^/\s]*@|[^/\s:]*:(?!\d+/)[^@\s]*@)", r"\1", text)
    text = re.sub(r"\?[^,{}/]*=[^,{}]*(?=(,[^{]*)?\})", "", text)  # in a brace pattern, more URLs follow
    return re.sub(r"(?i)(https?:/\S*?)[?#]\S*|\?[^/\s]*=\S*|Bearer \S+", r"\1", text)  # a glob's ? has no =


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
