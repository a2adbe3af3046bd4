"""The speed benchmark's jobs, and how large each is in each setting."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from examples import stand_in_pipelines, stand_ins

from ._scripts import ATTENTION, CODES, LATENTS, TEXT

Setting = Literal["gpu", "cpu", "tiny"]  # tiny shows that the benchmark runs; its rates mean nothing
Device = Literal["cuda", "cpu"]


class Size(NamedTuple):
    model: str  # a size of the stand-in
    shape: tuple[int, ...]  # an image's side, or a clip's frames, height and width
    ours: tuple[int, int]  # the number of warm-up items (at least a batch), and of timed items
    baseline: tuple[int, int]  # fewer of the same items, because a baseline is much slower
    batch_size: int = 0  # ours, where the default would leave too few batches


class Job(NamedTuple):
    script: str
    flags: str
    baseline: str  # a module of benchmarks.baselines, or "" if there is none
    model: str  # a key of MODELS
    gpu: Size
    cpu: Size
    tiny: Size

    @property
    def limit(self) -> float:
        """The difference from which an output is wrong. Text is computed in bf16, and all else in fp16."""
        return {LATENTS: 0.02, CODES: 0.05, ATTENTION: 0.05, TEXT: 0.08}[self.script]


MODELS: dict[str, Callable[..., Path]] = {  # each takes a folder, `size` and `device`
    "sd-vae": stand_ins.vae,
    "vq-16": lambda folder, **_: stand_ins.llamagen(folder / "vq.pt"),
    "pyramid": stand_ins.pyramid,
    "sd-2.1": stand_ins.stable_diffusion,
    **{kind: partial(stand_in_pipelines.pipeline, kind=kind) for kind in stand_in_pipelines.KINDS},
    **{f"{kind}-vae": partial(stand_ins.vae, kind=kind) for kind in ("qwen", "wan", "hunyuan", "hunyuan1.5")},
}

_TINY_IMAGES = Size("tiny", (32,), (2, 4), (2, 4), 2)
_TINY_BATCHES = Size("tiny", (32,), (8, 8), (8, 8), 8)  # for baselines that take several images at once
_TINY_TEXT = Size("tiny", (), (4, 12), (4, 8), 2)
_TINY_CLIPS = Size("tiny", (5, 32, 48), (2, 4), (1, 5), 2)
_SHARDS = "--layout=webdataset"

# On an H100 each side is timed for five to eight seconds. Ours takes longer for clips: the loop decodes two
# dozen ahead, and most that are timed must come after those.
# fmt: off
JOBS = {
    "vae": Job(LATENTS, "", "vae_latents", "sd-vae",
        gpu=Size("real", (512,), (128, 2560), (64, 512)),
        cpu=Size("real", (128,), (4, 20), (8, 16), 4), tiny=_TINY_BATCHES),
    "vae-unfused": Job(LATENTS, "--no-fused", "vae_latents", "sd-vae",
        gpu=Size("real", (512,), (128, 2560), (64, 512)),
        cpu=Size("real", (128,), (4, 20), (8, 16), 4), tiny=_TINY_BATCHES),
    "vae-256": Job(LATENTS, "", "vae_latents", "sd-vae",
        gpu=Size("real", (256,), (512, 8192), (128, 1536)),
        cpu=Size("real", (64,), (8, 40), (8, 32), 8), tiny=_TINY_BATCHES),
    "vq-flip": Job(CODES, "", "vq_codes", "vq-16",
        gpu=Size("real", (256,), (256, 7168), (32, 384)),
        cpu=Size("real", (128,), (2, 12), (1, 9), 2), tiny=_TINY_IMAGES),
    "vq-ten-crop": Job(CODES, "--ten-crop", "vq_codes", "vq-16",
        gpu=Size("real", (384,), (40, 720), (8, 128)),
        cpu=Size("real", (96,), (1, 4), (1, 3), 1), tiny=Size("tiny", (32,), (1, 2), (1, 2), 1)),
    "t5": Job(TEXT, "", "text_features", "pyramid",
        gpu=Size("real", (), (256, 2816), (64, 320)),
        cpu=Size("small", (), (8, 128), (8, 96)), tiny=_TINY_TEXT),
    "t5-zero": Job(TEXT, "--padding=zero", "text_features", "pyramid",
        gpu=Size("real", (), (256, 7168), (64, 320)),
        cpu=Size("small", (), (8, 384), (8, 96)), tiny=_TINY_TEXT),
    "attention": Job(ATTENTION, "", "sd_attention", "sd-2.1",
        gpu=Size("real", (512,), (16, 352), (2, 8)),
        cpu=Size("tiny", (256,), (2, 32), (2, 22)), tiny=Size("tiny", (64,), (2, 2), (2, 2), 2)),
    "z-image": Job(TEXT, f"{_SHARDS} --pipeline", "pipeline_text", "ZImage",
        gpu=Size("real", (), (128, 4096), (64, 384)),
        cpu=Size("small", (), (4, 128), (4, 24)), tiny=_TINY_TEXT),
    "flux": Job(TEXT, f"{_SHARDS} --pipeline", "pipeline_text", "Flux",
        gpu=Size("real", (), (64, 768), (64, 384)),
        cpu=Size("small", (), (4, 20), (4, 16)), tiny=_TINY_TEXT),
    "flux2": Job(TEXT, f"{_SHARDS} --pipeline", "pipeline_text", "Flux2",
        gpu=Size("real", (), (128, 4096), (32, 320)),
        cpu=Size("small", (), (4, 128), (4, 12)), tiny=Size("tiny", (), (4, 4), (4, 4), 2)),
    "flux2-klein": Job(TEXT, f"{_SHARDS} --pipeline", "pipeline_text", "Flux2Klein",
        gpu=Size("real", (), (64, 640), (32, 320)),
        cpu=Size("small", (), (4, 12), (4, 12), 2), tiny=Size("tiny", (), (4, 4), (4, 4), 2)),
    "qwen-image": Job(LATENTS, "", "causal_latents", "qwen-vae",
        gpu=Size("real", (1024,), (32, 640), (8, 104)),
        cpu=Size("real", (128,), (4, 24), (4, 12), 4), tiny=_TINY_BATCHES),
    "wan": Job(LATENTS, _SHARDS, "causal_latents", "wan-vae",
        gpu=Size("real", (81, 480, 832), (4, 80), (1, 5)),
        cpu=Size("real", (9, 64, 96), (1, 20), (1, 4), 1), tiny=_TINY_CLIPS),
    "hunyuan": Job(LATENTS, _SHARDS, "causal_latents", "hunyuan-vae",
        gpu=Size("real", (33, 480, 848), (2, 14), (1, 3)),
        cpu=Size("real", (9, 64, 96), (1, 4), (1, 3), 1), tiny=_TINY_CLIPS),
    "hunyuan-1.5": Job(LATENTS, _SHARDS, "causal_latents", "hunyuan1.5-vae",
        gpu=Size("real", (33, 480, 848), (2, 14), (1, 3)),  # The baseline fits no longer clip.
        cpu=Size("real", (9, 64, 96), (1, 4), (1, 3), 1), tiny=_TINY_CLIPS),
    "vae-buckets": Job(LATENTS, f"{_SHARDS} --multi-scale", "", "sd-vae",  # from JPEGs of 2 megapixels
        gpu=Size("real", (512,), (256, 2744), (0, 0)),
        cpu=Size("real", (128,), (4, 20), (0, 0), 4), tiny=Size("tiny", (64,), (2, 6), (0, 0), 2)),
}
# fmt: on
