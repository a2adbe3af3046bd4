"""Results go to standard output as Markdown, and progress to standard error."""

import sys
from collections.abc import Mapping, Sequence

from tqdm import tqdm


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """A column with nothing in it is left out."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    if rows:
        print("".join(f"| {' | '.join(cells)} |\n" for cells in lines), flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def size(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B") if byte_count else ""
