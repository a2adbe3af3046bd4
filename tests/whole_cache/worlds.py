"""A small data set in every form that the scripts read, and what trainers then read from each layout."""

import io
import json
import os
import secrets
import shutil
import signal
import zlib
from dataclasses import replace
from importlib import import_module
from itertools import count
from unittest.mock import patch

import numpy as np
import torch
from typer.testing import CliRunner

import common
import datasets
from common.cache.journal import Journal
from tests.musubi_runs import write_toml
from tests.support import image_bytes, noise, put, put_lines, put_tar, tar_members, words

JUNK = -1  # in place of a picture's seed
CRASHED = 99  # the exit status of a forked run that raises


class World:
    """`photos` maps "class/name" to a picture's seed and a caption. `model` numbers the weights."""

    def __init__(self, folder, models, layout, in_a_class=2):
        self.folder, self.models, self.layout = folder, models, LAYOUTS.get(layout, layout)
        self.data, self.cache, self.model = folder / "data", folder / "cache", 0
        self.photos = {
            f"{kind}/{kind}{n}": (10 * k + n, f"a {kind} {n}")
            for k, kind in enumerate("bdh")
            for n in range(in_a_class)
        }
        self.classes = set("bdh")
        self._written = {}
        self.save()

    def save(self):
        """Touch only the files whose content changes."""
        files = {}
        for name, (seed, caption) in sorted(self.photos.items()):
            files[f"images/{name}.png"] = b"junk" if seed == JUNK else image_bytes(noise(seed, 16, 16))
            files[f"images/{name}.txt"] = caption.encode()
            for ending in (".png", ".txt") if self.layout is Musubi else ():  # It reads no subfolders.
                files[f"flat/{name.replace('/', '_')}{ending}"] = files[f"images/{name}{ending}"]
        for kind in self.classes:
            (self.data / "images" / kind).mkdir(parents=True, exist_ok=True)
            if members := {
                name[9:]: data for name, data in files.items() if name.startswith(f"images/{kind}/")
            }:
                files[f"tars/{kind}.tar"] = put_tar(self.folder / "draft", members).read_bytes()
        rows = [
            {"path": f"{name}.png", "prompt": text, "ratio": 1, "text": text, "text_fea": f"{name}.pt"}
            for name, (_, text) in self.photos.items()
        ]
        files["lists/data_info.json"] = put_lines(self.folder / "draft", rows).read_bytes()
        for name in self._written.keys() - files.keys():
            (self.data / name).unlink()
        for name, content in files.items() - self._written.items():
            put(self.data / name, content)
        for folder in (self.data / "images").iterdir():
            if folder.name not in self.classes:
                folder.rmdir()
        self._written = files

    def move_data(self):
        self.data = shutil.move(self.data, self.data.with_name(f"{self.data.name}_"))

    def run(self, *flags, cache=None):
        """The worst exit status of the layout's commands, and all that they print."""
        results = [self.run_one(each, *flags) for each in self.layout.commands(self, cache or self.cache)]
        return max(status for status, _ in results), "".join(output for _, output in results)

    def run_one(self, command, *flags):
        script, shapes, own = command
        with (
            patch("common.loop.run", self._with_cheap_model(shapes)),
            patch("common.sources.SAMPLES_PER_SHARD", 2),
        ):
            arguments = words(*flags, *own.get("", ()), device="cpu", num_workers=0)
            arguments += words(**{name: value for name, value in own.items() if name})
            result = CliRunner().invoke(import_module(script).app, arguments, catch_exceptions=False)
        return result.exit_code, result.output

    def run_or_kill(self, command, flags, kill):
        """With `kill`, a process runs it, and is killed after that many renames and journal entries."""
        if flags is None or kill is None:
            return None if flags is None else self.run_one(command, *flags.split())[0]
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        writes, token, status = count(), secrets.token_hex(6), CRASHED

        def deadly(function):
            return lambda *given: (
                os.kill(os.getpid(), signal.SIGKILL) if next(writes) == kill else function(*given)
            )

        try:
            for module in ("atomic", "cache.claims", "cache.journal"):
                patch(f"common.{module}.TOKEN", token).start()
            os.replace, Journal.append = deadly(os.replace), deadly(Journal.append)
            status = self.run_one(command, *flags.split())[0]
        finally:
            os._exit(status)

    def fresh(self):
        shutil.rmtree(self.folder / "fresh", ignore_errors=True)
        status, _ = self.run(cache=self.folder / "fresh")
        return status, self.read(self.folder / "fresh")

    def read(self, cache=None):
        """What our loader gives, and what a trainer finds by listing. None where a loader refuses."""
        try:
            ours = self.layout.ours(self, cache or self.cache)
        except (OSError, ValueError, KeyError):
            ours = None
        return ours, sorted(self.layout.listed(cache or self.cache))

    def _with_cheap_model(self, shapes, run=common.loop.run):
        """The script's own source and layout, with a checksum of the sample and the model for features."""
        weights = put(self.folder / f"weights-{self.model}", str(self.model))

        def encode(batch):
            rows = zip(*(tensor.numpy() for tensor in batch.values()), strict=True)
            sums = [
                zlib.crc32(b"".join(map(np.ndarray.tobytes, map(np.array, row))), self.model) for row in rows
            ]
            digits = torch.tensor([[value % 1999, value // 1999 % 1999] for value in sums])
            return shapes(digits, batch)

        models = {"weights": common.models.ModelFiles(weights.name, weights, (weights,))}

        def cheap(recipe):
            if isinstance(recipe, list):
                return list(map(cheap, recipe))
            return replace(recipe, load=lambda _: encode, models=models)

        return lambda recipe, options: run(cheap(recipe), options)


def posterior(digits, batch):
    mean = digits.float().view(-1, 1, 1, 2)
    return {"latent": torch.cat([mean, 0 * mean], 1)}


def text(digits, batch):
    mask = batch["attention_mask"]
    embed = digits.half()[:, None].expand(*mask.shape, 2)
    return {"prompt_embed": embed, "prompt_attention_mask": mask, "pooled_prompt_embed": digits.half()}


def latents(world, cache, layout, data="images", shapes=posterior, **more):
    flags = {"vae": world.models.vae, "image_size": 16, "layout": layout, "data_path": world.data / data}
    return "extract_vae_latents", shapes, flags | {"output": cache} | more


def numbers(*values):
    return [torch.as_tensor(value).float().round().flatten().tolist() for value in values]


def contents(root, pattern):
    return [(str(path.relative_to(root)), path.read_bytes()) for path in root.glob(pattern) if path.is_file()]


class Ddt:
    def commands(world, cache):
        def shapes(digits, batch):
            mean = digits.half().view(-1, 1, 1, 2)
            return {"mean": mean, "logvar": torch.full_like(mean, -30)}

        return [latents(world, cache, "ddt", shapes=shapes)]

    def ours(world, cache):
        return [numbers(*item) for item in datasets.DDTLatents(cache)]

    def listed(cache):
        found = (pair for pair in contents(cache, "**/*.pt") if ".stale/" not in pair[0])
        return [(name, numbers(torch.load(io.BytesIO(data))["mean"])) for name, data in found]


class Repa:
    def commands(world, cache):
        return [
            latents(
                world, cache, "repa", shapes=lambda d, batch: posterior(d, batch) | {"crop": batch["pixels"]}
            )
        ]

    def ours(world, cache):
        return [numbers(*item) for item in datasets.RepaLatents(cache)]

    def listed(cache):
        pairs = zip(
            sorted(contents(cache, "images/**/*.png")),
            sorted(contents(cache, "vae-sd/**/*.npy")),
            strict=True,
        )
        return list(pairs)


class Codes:
    def commands(world, cache):
        flags = {"data_path": world.data / "images", "code_path": cache, "image_size": 16}
        unused = put(world.folder / "vq.pt", "never loaded")
        return [
            ("extract_vq_codes", lambda digits, _: {"codes": digits[:, None]}, flags | {"vq_ckpt": unused})
        ]

    def ours(world, cache):
        return [numbers(*item) for item in datasets.VQCodes(cache, image_size=16, all_augmentations=True)]

    def listed(cache):
        return contents(cache, "imagenet16_*/*.npy")


class Attention:
    def commands(world, cache):
        flags = {"image_root": world.data / "images", "cache_dir": cache, "image_size": 64}
        return [
            (
                "extract_sd_attention",
                lambda d, _: {"map": d.half()[:, None]},
                flags | {"sd_version": world.models.sd},
            )
        ]

    def ours(world, cache):
        maps = dict(iter(datasets.AttentionMaps(cache)))
        return [numbers(maps[f"{name}.png"]) for name, (seed, _) in world.photos.items() if seed != JUNK]

    def listed(cache):
        return []  # Its trainer goes by name.


class Sigma:
    def commands(world, cache):
        flags = {"model_path": world.models.t5, "layout": "pixart-sigma", "data_path": world.data / "lists"}
        return [
            latents(world, cache, "pixart-sigma", "lists", image_root=world.data / "images"),
            ("extract_text_features", text, flags | {"output": cache, "max_length": 12}),
        ]

    def ours(world, cache):
        options = {
            "load_vae_feat": True,
            "load_t5_feat": True,
            "resolution": 16,
            "max_length": 12,
            "strict": True,
        }
        loader = datasets.InternalDataSigma(cache, world.data / "lists/data_info.json", **options)
        return [numbers(*item[:3]) for item in loader]

    def listed(cache):
        return []  # its trainer goes by the list


class Pyramid(Sigma):
    def commands(world, cache):
        flags = {"model_path": world.models.pyramid, "anno_file": world.data / "lists/data_info.json"}
        return [("extract_text_features", text, flags | {"output": cache, "max_length": 12})]

    def ours(world, cache):
        loader = datasets.PyramidText(world.data / "lists/data_info.json", cache)
        return [(item["text"], numbers(item["prompt_embed"])) for item in loader]


class Musubi:
    def commands(world, cache):
        dataset = {"image_directory": str(world.data / "flat"), "cache_directory": str(cache)}
        toml = write_toml(dataset, path=world.folder / f"{cache.name}.toml")
        flags = {"layout": "musubi", "data_path": toml, "vae": world.models.make("vae", "flux", "flux")}
        return [("extract_vae_latents", lambda digits, _: {"mean": digits.view(-1, 1, 1, 2)}, flags)]

    def ours(world, cache):
        return []  # Only its own trainer reads it.

    def listed(cache):
        return contents(cache, "*_zi.safetensors")


class FolderShards:
    def commands(world, cache):
        return [latents(world, cache, "webdataset")]

    def ours(world, cache):
        assert json.loads((cache / "index.json").read_text())["format_version"] == 1
        batches = datasets.ShardReader(cache, 1, shuffle=False, max_length=None)
        return [
            {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}
            for batch in batches
        ]

    def listed(cache):
        return [member for tar in cache.glob("*.tar") for member in tar_members(tar).items()]


class TarShards(FolderShards):
    def commands(world, cache):
        return [latents(world, cache, "webdataset", "tars")]


class RemoteTars(FolderShards):
    def commands(world, cache):
        return [latents(world, cache, "webdataset", data_path=f"{world.url}/{world.data.name}/tars/*.tar")]


LAYOUTS = {
    layout.__name__: layout
    for layout in (Ddt, Repa, Codes, Attention, Sigma, Pyramid, Musubi, FolderShards, TarShards, RemoteTars)
}
