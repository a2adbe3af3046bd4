"""The six jobs, and how large each is in each setting."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

SettingName = Literal["gpu", "cpu", "tiny"]


class Count(NamedTuple):
    """The first items warm up, and the rest are timed. `warm_up` is at least one batch."""

    warm_up: int
    timed: int

    @property
    def total(self) -> int:
        return self.warm_up + self.timed


@dataclass(frozen=True)
class Job:
    kind: Literal["vae_latents", "vq_codes", "text_features", "sd_attention"]  # names script and baseline
    model: str  # in words
    ours: Count
    baseline: Count  # the first of the same items: at a tenth of the rate, all would take too long
    compared: int  # how many of the baseline's last items are held against ours
    image_size: int = 0
    ten_crop: bool = False
    zero_padding: bool = False
    target: str = ""


@dataclass(frozen=True, kw_only=True)
class Setting:
    device: str
    jobs: dict[str, Job]
    vae_size: str  # these three are sizes of examples.stand_ins
    t5_size: str
    sd_size: str
    disk_test_bytes: int
    compiles: bool = True  # whether the VAE's baseline also runs under torch.compile
    has_reference: bool = True  # whether both sides are held against float32
    flags: tuple[str, ...] = ()


def _text_jobs(
    model: str, ours: Count, zero_timed: int, baseline: Count, targets: tuple[str, str] = ("", "")
) -> dict[str, Job]:
    """They share one list of captions, and one run of the baseline, which knows only one kind of padding."""
    zero, compared = ours._replace(timed=zero_timed), min(32, baseline.total - ours.warm_up)
    return {
        "t5": Job("text_features", model, ours, baseline, compared, target=targets[0]),
        "t5-zero": Job(
            "text_features", model, zero, baseline, compared, zero_padding=True, target=targets[1]
        ),
    }


_OR_DISK = ", or 80% of the disk"
_FEW = Count(2, 6)

# fmt: off
SETTINGS: dict[SettingName, Setting] = {
    "gpu": Setting(
        device="cuda", vae_size="real", t5_size="real", sd_size="real", disk_test_bytes=2 << 30,
        jobs={
            "vae": Job("vae_latents", "SD VAE", Count(256, 2048), Count(128, 768), 16, 512, target="2.3×"),
            "vq-flip": Job("vq_codes", "VQ-16", Count(512, 5632), Count(64, 512), 64, 256, target="9×"),
            "vq-ten-crop": Job(
                "vq_codes", "VQ-16", Count(64, 576), Count(16, 144), 8, 384, ten_crop=True, target="3.7×"
            ),
            **_text_jobs(
                "T5-XXL and CLIP-L", Count(256, 3072), 6144, Count(256, 512), ("4.5×", f"12×{_OR_DISK}")
            ),
            "attention": Job(
                "sd_attention", "SD 2.1", Count(32, 192), Count(2, 10), 4, 512, target=f"15×{_OR_DISK}"
            ),
        },
    ),
    "cpu": Setting(
        device="cpu", vae_size="real", t5_size="small", sd_size="tiny", disk_test_bytes=512 << 20,
        has_reference=False,
        jobs={
            "vae": Job("vae_latents", "SD VAE", Count(16, 32), Count(8, 24), 8, 128),
            "vq-flip": Job("vq_codes", "VQ-16", Count(8, 24), Count(2, 24), 16, 128),
            "vq-ten-crop": Job("vq_codes", "VQ-16", Count(2, 8), Count(1, 8), 8, 96, ten_crop=True),
            **_text_jobs("flan-t5-small's shape and a tiny CLIP", Count(8, 256), 768, Count(8, 256)),
            "attention": Job("sd_attention", "a narrow SD 2.1", Count(2, 48), Count(2, 32), 8, 256),
        },
    ),
    # Shows that the benchmark runs. Its rates mean nothing.
    "tiny": Setting(
        device="cpu", vae_size="tiny", t5_size="tiny", sd_size="tiny", disk_test_bytes=16 << 20,
        compiles=False, flags=("--batch-size", "2"),
        jobs={
            "vae": Job("vae_latents", "a tiny VAE", Count(8, 16), Count(8, 8), 4, 32),
            "vq-flip": Job("vq_codes", "VQ-16", _FEW, _FEW, 4, 32),
            "vq-ten-crop": Job("vq_codes", "VQ-16", _FEW, _FEW, 4, 32, ten_crop=True),
            **_text_jobs("a tiny T5 and CLIP", Count(4, 12), 20, Count(4, 8)),
            "attention": Job("sd_attention", "a tiny SD", _FEW, _FEW, 4, 64),
        },
    ),
}
# fmt: on
