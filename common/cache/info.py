"""Describes a cache, and verifies its outputs, from its record alone. It does not wait for torch."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

from .. import formats, layouts
from ..errors import UsageError, cause_of
from ..hashes import hash_file, output_digest
from ..items import Item
from ..layouts import Files
from ..messages import counted, say
from ..workers import Workers
from .journal import Entry, Journal, hash_keys
from .record import RECORDS, Record

_SAMPLES_SHOWN, _OUTPUTS_TRIED = 4, 1000  # for the shapes
_QUICK_JOURNAL_BYTES = 10 << 20
_READINESS = {
    True: "yes",
    False: "NO. Its job has not ended, or covered only a part of the data. Run the command again.",
    None: "not recorded, as an older featcache made it",
}


def report(root: Path, *, verify: bool) -> int:
    """Print each cache in this folder, and give the exit status."""
    root = Path(os.path.abspath(root))
    folders = [path.parent for path in sorted(root.glob(f"{RECORDS}/*/record.json"))]
    if not folders:
        raise UsageError(
            f"{root} has no record. Give the folder that a script wrote, which holds the hidden folder "
            f"{RECORDS}. `cp -r cache/*` leaves that out, and an original script writes none."
        )
    faults = 0
    for folder in folders:
        if not (record := Record.read(folder, even_if_damaged=True)):
            say(f"{folder}/record.json is damaged.")
            faults += 1
        else:
            layout, journal = _layout_of(root, folder.name, record), Journal(folder, record.generation)
            say(f"Cache {folder.name} in {root}")
            for name, text in _description(record, layout, journal):
                say(f"  {name:<10}{text}")
            faults += _verify(record, layout, journal) if verify else 0
    return 1 if faults else 0


def _layout_of(root: Path, name: str, record: Record) -> Files:
    """It can find and read the outputs, but cannot write any."""
    if name == "webdataset":
        layout: Files = layouts.webdataset.TarShards(root, members=lambda _: {}, facts=record.facts)
    elif name == "repa":
        layout = layouts.repa.files(root)
    elif name == "sd-attention":
        layout = layouts.hdf5.LinkedHdf5(root, name, compress=False)
    else:
        folders = [f"{name}_codes", f"{name}_labels"] if "vq_model" in record.settings else [""]
        layout = Files(root, name, lambda *_: b"", lambda key: [os.path.join(each, key) for each in folders])
    layout.attach(record.cache_id, record.generation, 0)
    return layout


def _description(record: Record, layout: Files, journal: Journal) -> Iterator[tuple[str, str]]:
    is_incomplete = (
        record.ready is None
        and layout.unit == "shard"
        and _json_in(layout, "index.json").get("complete") is False
    )
    yield "ready", _READINESS[False if is_incomplete else record.ready]
    yield "command", record.command or "not recorded"
    if record.command:
        yield "", f"in {record.directory}"
    for role, model in record.models.items():
        yield "model", f"{role}: {model['name']} (fingerprint {model['fingerprint'][:8]})"
    for role, fingerprint in (record.facts.get("made_from") or {}).items():
        yield "model", f"{role}: that of its input (fingerprint {fingerprint[:8]})"
    scaling = {name: value for name, value in record.facts.items() if value and name != "made_from"}
    settings = record.settings | record.choices | scaling
    yield "settings", ", ".join(f"{name}={json.dumps(value):.80}" for name, value in settings.items())
    yield "libraries", ", ".join(f"{name} {version}" for name, version in record.libraries.items())
    yield "counts", _counts(record, layout, journal)
    for name, shapes in _shapes(layout, journal).items():
        yield "shape", f"{name}: {', '.join(shapes)}"


def _counts(record: Record, layout: Files, journal: Journal) -> str:
    """Only a ready cache's record is up to date. Otherwise the journal is read, if that is quick."""
    counts = record.counts
    total = f", of {counts['items']:,}" if counts else ""
    if not (record.ready and counts):
        if journal.size() > _QUICK_JOURNAL_BYTES:
            lines = sum(path.read_bytes().count(b"\n") for path in journal.folder.glob("*.log"))
            return f"at most {counted(lines, layout.unit)} finished{total}; --verify counts them exactly"
        keys = journal.load().key_hashes
        if layout.unit == "shard":
            keys = hash_keys({entry.key for entry in journal if entry.key.lower().endswith(".tar")})
        counts = journal.entries.counts(keys)
    text = f"{counted(counts['finished'], layout.unit)} finished, {counts['failed']:,} failed{total}"
    samples = f"; {counted(counts['samples'], 'sample')} in them, {counts['failed_samples']:,} failed"
    return text + samples * (layout.unit == "shard")


def _shapes(layout: Files, journal: Journal) -> dict[str, dict[str, None]]:
    """The types and shapes of the first few samples' arrays. A damaged output is left to --verify."""

    def samples() -> Iterator[layouts.Contents]:
        for entry in islice(filter(partial(_is_item, layout), journal), _OUTPUTS_TRIED):
            with suppress(Exception):
                yield from (contents for _, contents in layout.read(Item(entry.key, path=entry.key)))

    found: dict[str, dict[str, None]] = {}
    for contents in islice(samples(), _SAMPLES_SHOWN):
        for part, data in contents.items():
            with suppress(Exception):
                for name, shape in formats.shapes(data).items():
                    found.setdefault(name or (f"file {part}" if part.isdigit() else part), {})[shape] = None
    return found


def _json_in(layout: Files, name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((layout.root / name).read_bytes()))
    return {}


def _is_item(layout: Files, entry: Entry) -> bool:
    """Whether it is finished, and is no extra of shards, such as the null prompt."""
    return bool(entry.output_digest) and (layout.unit != "shard" or entry.key.lower().endswith(".tar"))


def _verify(record: Record, layout: Files, journal: Journal) -> int:
    """Name each fault, and count them."""
    newest = compress(journal, journal.load().newest_lines())
    finished = (entry for entry in newest if entry.output_digest)
    whole = faults = elsewhere = 0
    with Workers(
        partial(_fault_of, record, layout), min(os.cpu_count() or 1, 16), "worker that verifies"
    ) as pool:
        for entry, fault in pool.map(finished, ahead=256):
            if fault and os.path.isabs(entry.key) and not os.path.exists(entry.key):
                elsewhere += 1  # It lay outside the folder, and so it need not have been copied.
            elif fault:
                faults += 1
                say(f"{entry.key}: {fault}")
            else:
                whole += 1
    for fault in _faults_of_the_whole(record, layout, whole + faults):
        faults += 1
        say(fault)
    outside = f" {counted(elsewhere, 'output')} outside this folder could not be found." * bool(elsewhere)
    say(f"Verified {counted(whole, 'output')} against their checksums: {counted(faults, 'fault')}.{outside}")
    return faults


def _fault_of(record: Record, layout: Files, entry: Entry) -> str:
    try:
        if output_digest(layout.paths(entry.key)) != entry.output_digest:
            return "it differs from its checksum"
    except OSError as error:
        return cause_of(error)
    item = Item(entry.key, path=entry.key if _is_item(layout, entry) else "")
    table = layout.table_fault(item, entry.output_digest, deep=True)
    if table == "damaged" or (table and "featcache" in record.libraries):  # An older one wrote no tables.
        return f"its sample table is {table}"
    return "" if layout.is_linked(entry.key) else "no rank file links to it"


def _faults_of_the_whole(record: Record, layout: Files, found: int) -> Iterator[str]:
    expected = record.counts.get("finished", 1) if record.ready else int(record.ready is None)
    if found < expected:
        yield f"the record: {expected:,} outputs should be there, but its journal leads to only {found:,}"
    for name, checksum in record.indexes.items():
        if not (layout.root / name).is_file() or f"{hash_file(str(layout.root / name)):016x}" != checksum:
            yield f"{name}: it is missing, or differs from its checksum"
    layout.classes = record.classes if record.ready else None
    if layout.classes is not None:
        names = [
            name for name in layout.classes if not (layout.root / name).is_dir()
        ] + layout.stray_classes()
        yield from (
            f"{name}/: this class folder is missing or was added, which shifts the labels" for name in names
        )
