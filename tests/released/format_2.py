"""Small caches with a record of format 2, from every kind of input that commit b7f4789 reads.

format_2.tar.xz is what users have on their disks: never make it again with newer code. It was made by
`python -m tests.released.format_2 CHECKOUT`, with a checkout of that commit. It is unpacked over
caches.tar.xz, whose models it uses too.
"""

import gzip
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

from tests.released import caches

ARCHIVE = Path(__file__).with_name("format_2.tar.xz")

_FILES = "extract_vae_latents --vae models/sd/vae --image-size 32"
_LATENTS = f"{_FILES} --layout webdataset --data-path"
_VIDEO = "extract_vae_latents --vae models/wan/vae --layout webdataset --data-path"
_SHARD_TEXT = "extract_text_features --layout webdataset"
_TEXT = f"{_SHARD_TEXT} --model-path models/t5 --data-path"
_PIPELINE = f"{_SHARD_TEXT} --pipeline --max-length 16 --model-path"

# Each job's number of finished items, and its command without the output.
_JOBS = {
    "ddt-2": (3, f"{_FILES} --data-path data/classes"),
    "ddt-failed": (1, f"{_FILES} --data-path data/one-bad --allow-failures 1"),
    "ddt-moved": (2, f"{_FILES} --data-path data/moved"),
    "repa": (3, f"{_FILES} --data-path data/classes --layout repa"),
    "classes": (1, f"{_LATENTS} data/classes"),
    "kohya": (1, f"{_LATENTS} data/kohya"),
    "zip": (1, f"{_LATENTS} data/classes.zip"),
    "tar-gz": (1, f"{_LATENTS} data/scattered.tar.gz --image-column input --caption-column title"),
    "buckets": (3, f"{_LATENTS} data/three-tars --multi-scale --image-size 64"),
    "left-out": (1, f"{_LATENTS} data/one-bad.tar --allow-failures 1"),
    "csv": (1, f"{_LATENTS} data/table.csv"),
    "tsv": (1, f"{_LATENTS} data/table.tsv --image-column target --caption-column title"),
    "jsonl": (1, f"{_TEXT} data/table.jsonl"),
    "captions-alone": (1, f"{_TEXT} data/table.csv --image-column none"),
    "metadata": (1, f"{_LATENTS} data/described"),
    "prompts": (2, f"{_TEXT} data/prompts.txt"),
    "parquet-images": (1, f"{_LATENTS} data/images.parquet"),
    "parquet-paths": (1, f"{_LATENTS} data/paths.parquet"),
    "parquet-unread": (1, f"{_LATENTS} data/unread.parquet --image-column file_name"),
    "video": (1, f"{_VIDEO} data/clips --frames 5 --fps 5 --size 32x48"),
    "video-table": (2, f"{_TEXT} data/clips.jsonl"),
    "text-over-latents": (3, f"{_SHARD_TEXT} --model-path models/flux --data-path caches/buckets"),
    "pipeline-over-video": (1, f"{_PIPELINE} models/wan --data-path caches/video"),
    "pipeline-flux": (
        1,
        f"{_PIPELINE} models/flux-pipeline --data-path data/classes"
        " --null-prompt caches/pipeline-flux/null.pt",
    ),
}
JOBS = {name: (count, f"{command} --output caches/{name}") for name, (count, command) in _JOBS.items()}
WITH_A_FAILURE = {"ddt-failed": "b.png", "left-out": "one-bad.tar: b"}
SHARD_JOBS = [name for name, (_, command) in JOBS.items() if "--layout webdataset" in command]

CAPTIONS = {
    "cat/a.png": "A cat sleeps.",
    "cat/b.v2.png": 'a "red" cup, small',
    "dog/c.png": "a dog by a café",
}


def write_models(models):
    from examples import stand_in_pipelines

    stand_in_pipelines.pipeline(models / "wan", "Wan")
    stand_in_pipelines.pipeline(models / "flux-pipeline", "Flux")


def picture(number):
    from tests.support import image_bytes, noise

    height, width = [(5, 8), (5, 5), (8, 4)][number % 3]
    return image_bytes(noise(number, height, width).repeat(8, 0).repeat(8, 1))


def write_folders(data):
    from tests import clips
    from tests.support import put

    for number, (name, caption) in enumerate(CAPTIONS.items()):
        repeats = "10_" if name.startswith("cat") else "2_"
        for path in (data / "classes" / name, data / "kohya" / f"{repeats}{name}"):
            put(path, picture(number))
            put(path.with_suffix(".txt"), caption)
        put(data / "described" / name, picture(number))
    put(data / "kohya/10_cat/a.json", '{"score": 5}')
    put(data / "one-bad/cat/a.png", picture(0))
    put(data / "one-bad/cat/b.png", "not an image")
    for number, name in enumerate(("a", "b")):
        put(data / f"before-the-move/cat/{name}.png", picture(number))
    for name, size in (("wide", "64x32"), ("tall", "48x64")):
        put(clips.make(data / f"clips/{name}.mp4", size=size).with_suffix(".txt"), f"a {name} window")


def write_archives(data):
    from tests.support import put, put_tar

    with zipfile.ZipFile(data / "classes.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted((data / "classes").rglob("*.*")):
            archive.write(path, path.relative_to(data))
    scattered = {f"{number}.input.png": picture(number) for number in range(3)}
    scattered |= {f"{number}.mask.png": picture(9) for number in range(3)}
    scattered |= {f"{number}.json": json.dumps({"title": f"bird {number}"}).encode() for number in range(3)}
    plain = put_tar(data / "scattered.tar", scattered)
    put(data / "scattered.tar.gz", gzip.compress(plain.read_bytes()))
    plain.unlink()
    put_tar(data / "one-bad.tar", {"a.png": picture(0), "b.png": b"not an image", "c.png": picture(2)})
    for shard in range(3):
        members = {}
        for number in range(4 * shard, 4 * shard + 4):
            members |= {f"{number}.png": picture(number), f"{number}.txt": b"a cat " * (number + 1)}
        put_tar(data / f"three-tars/{shard}.tar", members)


def write_tables(data):
    import csv

    import pyarrow
    import pyarrow.parquet

    from tests.support import put, put_lines

    def put_csv(path, rows, delimiter=","):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])

    def put_parquet(path, rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)

    rows = [
        {"file_name": name, "text": caption, "label": 7 - number, "score": number / 2}
        for number, (name, caption) in enumerate(CAPTIONS.items())
    ]
    put_csv(data / "described/metadata.csv", rows)
    rows = [row | {"file_name": f"classes/{row['file_name']}"} for row in rows]
    put_csv(data / "table.csv", [*rows, rows[0] | {"text": "the cat, in a second row"}])
    pairs = [
        {"source": "classes/cat/a.png", "target": row["file_name"], "title": row["text"]} for row in rows
    ]
    put_csv(data / "table.tsv", pairs, "\t")
    put_lines(data / "table.jsonl", rows)
    put_parquet(data / "paths.parquet", rows)
    put_parquet(data / "unread.parquet", [row | {"thumbnail": b"\0\1\2"} for row in rows])
    images = [{"bytes": picture(number), "path": name} for number, name in enumerate(CAPTIONS)]
    put_parquet(data / "images.parquet", [{"image": image, "caption": image["path"]} for image in images])
    # One more than a shard holds, in both.
    put(data / "prompts.txt", "a cat\n" * 1000 + "the last dog\n")
    clips = [
        {"video": f"clips/{name}.mp4", "prompt": f"a {name} window"} for name in ["wide"] * 32 + ["tall"]
    ]
    put_lines(data / "clips.jsonl", clips)


def write_reader_states(path):
    """States saved in the middle of an epoch, each with the batches that followed it."""
    from datasets import ShardReader

    saved = []
    for arguments in ({"batch_size": 1, "rank": 1, "world_size": 2}, {"batch_size": 2, "drop_last": False}):
        arguments |= {"seed": 5, "shuffle_buffer": 4}
        first, second = (ShardReader("caches/text-over-latents", **arguments) for _ in range(2))
        first.set_epoch(3)
        batches = iter(first)
        next(batches), next(batches)
        state = first.state_dict()
        second.load_state_dict(state)
        rest = [{"key": batch["key"], "latent": batch["latent"][:, :, 0, 0].tolist()} for batch in second]
        assert [batch["key"] for batch in rest] == [batch["key"] for batch in batches]
        saved.append({"arguments": arguments, "state": state, "rest": rest})
    path.write_text(json.dumps(saved))


def make(checkout):
    with caches.making(ARCHIVE, checkout) as folder:
        from tests.support import run

        def extract(command):
            print(run(*command.split(), device="cpu", num_workers=0))

        write_models(folder / "models")
        os.chdir(caches.unpack(folder))
        for part in ("data", "caches"):
            shutil.rmtree(part)
        for write in (write_folders, write_archives, write_tables):
            write(folder / "data")
        for name, (_, command) in JOBS.items():
            if name == "ddt-moved":  # only the first image is recorded at the new place
                extract(command.replace("data/moved", "data/before-the-move"))
                os.rename("data/before-the-move", "data/moved")
                command += " --limit 1"
            extract(command)
        write_reader_states(folder / "caches/reader-states.json")
        os.remove("models/vq16.pt")
        for name in ("sd", "t5", "flux", "mmdit"):  # they are in the first archive
            shutil.rmtree(f"models/{name}")


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
