"""What a user may do to a data set between two runs, and how Hypothesis searches through it."""

import os

from hypothesis import HealthCheck, Phase, settings

from tests.whole_cache.worlds import JUNK

RUNS = [
    "",
    "--repair",
    "--limit=1",
    "--shard=0/2",
    "--shard=1/2",
    "--overwrite",
    "--overwrite --limit=1",
    None,
]
CHANGES = ["add", "remove", "rename", "relabel", "replace", "edit", "spoil", "rename class", "empty class"]
CHANGES += ["remove class", "model", "move", "nothing"]
SEARCH = settings(
    max_examples=int(os.environ.get("HISTORIES", 2)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def change(world, what, pick, step):
    photos = world.photos
    name = sorted(photos)[pick % len(photos)]
    (kind, stem), (seed, caption) = name.split("/"), photos[name]
    other = "abdhz"[pick % 5]
    others = {key: value for key, value in photos.items() if not key.startswith(kind)}
    if what == "add":
        photos[f"{other}/new{step}"] = (100 + step, f"new {step}")
    elif what == "remove" and len(photos) > 2:
        del photos[name]
    elif what in ("rename", "relabel"):
        photos[f"{kind}/was{stem}" if what == "rename" else f"{other}/{stem}"] = photos.pop(name)
    elif what in ("replace", "spoil"):
        photos[name] = (200 + step if what == "replace" else JUNK, caption)
    elif what == "edit":
        photos[name] = (seed, f"{step} {caption}")
    elif what == "rename class" and other not in world.classes:
        world.photos = {(other + key[1:] if key[0] == kind else key): value for key, value in photos.items()}
        world.classes.remove(kind)
    elif what == "empty class":
        world.classes.add(other)
    elif what == "remove class" and len(others) > 1:
        world.photos = others
        world.classes.remove(kind)
    elif what == "model":
        world.model += 1
    elif what == "move":
        world.move_data()
    world.classes |= {key[0] for key in world.photos}
    world.save()
