"""The autoencoders that turn pixels into latents: what each takes, how it is scaled, and how to run it.

Pixels are (B, 3, H, W) in [-1, 1]. Latents are (B, C, h, w), and always unscaled here.
A video autoencoder also takes clips, (B, 3, T, H, W), whose latents are (B, C, t, h, w).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import libraries, models
from .errors import UsageError
from .messages import log

if TYPE_CHECKING:
    import torch

    from .devices import Compute

# SD's configs are older than the key scaling_factor, and diffusers uses this value when it is missing.
_SD_SCALE = 0.18215
_MOST_BYTES_A_PIXEL = 8192  # No autoencoder needs more memory for one pixel of its input.


@dataclass(frozen=True)
class Autoencoder:
    """What is known of an autoencoder before it is loaded. Get one from `describe`."""

    files: models.ModelFiles
    channels: int  # of a latent
    downscale: int  # pixels along each side of one latent cell
    frame_step: int  # frames in each latent frame after the first; 0 if the model is for images only
    _config: _Config = field(repr=False, compare=False)
    _family: _Family = field(repr=False, compare=False)

    @property
    def class_name(self) -> str:
        return self._config["_class_name"]

    @property
    def takes_fp16(self) -> bool:
        """False if the model's authors allow only bf16 and fp32."""
        return self._family.takes_fp16

    @property
    def settings(self) -> dict[str, Any]:
        """What a cache's record must hold besides the weights."""
        return {"tiling": dict(self._family.tiling)} if self._family.tiling else {}

    @property
    def side_step(self) -> int:
        """The sides of an input are multiples of this."""
        return self.downscale * max(self._family.patch, self._family.cells)

    @property
    def clip_step(self) -> int:
        """A clip has k * clip_step + 1 frames. CogVideoX also encodes 8k + 5, but decodes three more."""
        return self._family.clip_step or self.frame_step

    def check_size(self, height: int, width: int) -> None:
        """Refuse a size that does not come out as a whole number of latent cells."""
        if min(height, width) < (step := self.side_step) or height % step or width % step:
            patches = " and its latents are used in 2×2 patches" if step > self.downscale else ""
            raise UsageError(
                f"{self.files.name} cannot take {height}×{width} pixels: it downscales by {self.downscale}"
                f"{patches}. Choose a size that is a multiple of {step}."
            )

    def check_frames(self, frames: int, step: int) -> None:
        """Refuse a number of frames for which diffusers would silently drop the last few."""
        if not step:
            raise UsageError(
                f"{self.files.name} is for images. With --frames, give --vae the autoencoder of Wan, "
                "HunyuanVideo, CogVideoX or LTX."
            )
        if extra := (frames - 1) % step:
            raise UsageError(
                f"{self.files.name} takes {step}k + 1 frames, so not {frames}. "
                f"Give --frames {frames - extra} or {frames - extra + step}."
            )
        if self._config.get("invert_scale_latents"):  # Only version 1.5 has this setting.
            log.warning(
                "CogVideoX 1.5's transformer takes an even number of latent frames, and these are odd. "
                "Your trainer must repeat the first, as its makers' does."
            )

    def scaling(self) -> dict[str, Any]:
        """Trainers use (latent - shift_factor) * scaling_factor, after pixel_unshuffle by latent_patch.

        Each factor is a number, or a list with an entry for each channel.
        """
        is_known = self.files.config or "latents_std" in self._config
        if not is_known and self._family.scaling is _config_factors:
            raise UsageError(
                f"{self.files.name} does not say how its latents are scaled. "
                f"{models.single_file.GIVE_CONFIG} "
                'A .json file with the scale alone will do, such as {"scaling_factor": 0.2325} for MAR.'
            )
        shift, scale = self._family.scaling(self, self._config)
        return {"scaling_factor": scale, "shift_factor": shift, "latent_patch": self._family.patch}

    def load(self, device: torch.device | str, dtype: torch.dtype) -> Any:
        """Load the stock diffusers model for inference. On the meta device, only the config is read."""
        import diffusers
        import torch

        name, family = self.class_name, self._family
        needed = next((new for key, new in family.newer.items() if self._config.get(key)), family.since)
        libraries.require("diffusers", needed, f"{self.files.name} ({name})")
        if dtype == torch.float16 and not family.takes_fp16:
            raise UsageError(
                f"{self.files.name} is not made for fp16, so its latents may be wrong. "
                "Use --dtype fp32 or bf16, with --overwrite if the cache was begun in fp16."
            )
        if str(device) == "meta":
            with torch.device("meta"), libraries.loading(self.files.name, "diffusers", self._config):
                model = getattr(diffusers, name).from_config(self._config).to(dtype).eval()
        elif self.files.path.is_dir():
            model = models.load(getattr(diffusers, name), self.files, device, dtype)
        else:
            model = models.single_file.load(getattr(diffusers, name), self._config, self.files, device, dtype)
        for attribute, value in family.tiling.items():
            setattr(model, attribute, value)
        return model

    def peak_bytes(self, shape: tuple[int, ...], compute: Compute) -> int:
        """Count, from the config, the memory for the weights and one input of ([frames,] height, width)."""
        import torch

        from .devices import peak_bytes

        compute = replace(compute, device=torch.device("meta"))
        log.disabled = True  # The real model will say it all again.
        try:
            model = compute.accelerate_vae(self.load(compute.device, compute.dtype))
        finally:
            log.disabled = False
        on_host = torch.empty(1, dtype=torch.uint8, device="meta").expand(1, *shape, 3)  # It takes no room.
        activations = peak_bytes(lambda: posterior(model, compute.pixels(on_host)))
        return sum(weight.nbytes for weight in model.parameters()) + activations

    def require_room(self, shape: tuple[int, ...], compute: Compute) -> None:
        """Refuse an input of ([frames,] height, width) that cannot fit the device even alone."""
        if math.prod(shape) * _MOST_BYTES_A_PIXEL < compute.memory:
            return  # Counting takes seconds, and this input surely fits.
        try:
            needed = self.peak_bytes(shape, compute)
        except RuntimeError:  # An operation may be missing on the meta device. The run itself will tell.
            return
        if needed > compute.memory:
            ways = {
                "a smaller size": True,
                "fewer --frames": len(shape) == 3,
                "leaving out --no-fast": not compute.fast,
                "--dtype bf16": compute.dtype.itemsize > 2,
            }
            raise UsageError(
                f"{self.files.name} needs at least {needed / 2**30:.3g} GiB for one input of "
                f"{'×'.join(map(str, shape))}, and {compute.device} has {compute.memory / 2**30:.3g} GiB. "
                f"Try {', '.join(way for way in ways if ways[way])}, or a device with more memory."
            )


def describe(
    source: str | Path, *, config: str | Path | None = None, revision: str | None = None, lazy: bool = False
) -> Autoencoder:
    """Find an autoencoder: a folder or hub id, alone or as a pipeline's `vae`, or a single file.

    `config` is a single file's diffusers config: a file, a folder or a hub id. With `lazy`, a folder's
    weights are fetched only when they are first used.
    """
    if models.finding.is_single_file(source):
        files = models.single_file.locate(source, config, revision)
        settings = models.single_file.architecture(files)
    elif config is not None:
        raise UsageError(f"--vae-config is for a single file, and {source} is not one. Leave it out.")
    else:
        files = models.locate(source, ("vae", ""), revision=revision, lazy=True)
        settings = files.config

    name = str(settings.get("_class_name") or settings.get("model_type") or "unnamed")
    if name not in _FAMILIES:
        # The makers' own repositories hold the transformer at the top.
        likely = f" For this model, try --vae {str(source).rstrip('/')}-Diffusers." * (name == "WanModel")
        raise UsageError(f"{files.name} is of class {name}. Give one of: {', '.join(_FAMILIES)}.{likely}")
    if name == "AutoencoderKL" and settings.get("latent_channels") == 4:
        settings.setdefault("scaling_factor", _SD_SCALE)
    try:
        geometry = _FAMILIES[name].geometry(settings)
    except (KeyError, TypeError):
        geometry = None
    if not (geometry and all(isinstance(number, int) for number in geometry)):
        raise UsageError(f"The config of {files.name} does not describe an {name}. Fetch it again.")
    if (colours := settings.get("in_channels", settings.get("input_channels", 3))) != geometry.inputs:
        raise UsageError(f"{files.name} takes {colours} channels. Give an autoencoder for RGB images.")
    files = files if lazy else models.ModelFiles(files.name, files.path, files.files)
    return Autoencoder(
        files, geometry.channels, geometry.downscale, geometry.frame_step, settings, _FAMILIES[name]
    )


def posterior(model: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Encode to the latents' mean and log-variance. The latter is None for a deterministic autoencoder.

    `pixels` has the model's device and type. Nothing here waits for the device.
    """
    from .devices import refusing_wrong_cudnn

    family = _family_of(model)
    is_image = family.takes_clips and pixels.ndim == 4
    with refusing_wrong_cudnn(pixels):
        encoded = family.encode(model, pixels.unsqueeze(2) if is_image else pixels)
    encoded = encoded.squeeze(2) if is_image else encoded
    if family.deterministic:
        return encoded, None
    mean, logvar = encoded.chunk(2, dim=1)
    return mean, logvar.clamp(-30, 20)


def decode(model: Any, latents: torch.Tensor) -> torch.Tensor:
    """Decode latents to float32 pixels, on the model's device."""
    latents = latents.to(next(model.decoder.parameters()))
    is_image = _family_of(model).takes_clips and latents.ndim == 4
    # Later LTX decoders also denoise, and must be told that there is no noise.
    noise = [latents.new_zeros(len(latents))] if model.config.get("timestep_conditioning") else []
    pixels = model.decode(latents.unsqueeze(2) if is_image else latents, *noise).sample
    return (pixels.squeeze(2) if is_image else pixels)[:, :3].float().clamp(-1, 1)


# The rest is what differs between the families of autoencoders. _FAMILIES has a row for each.

_Config = dict[str, Any]
_Factors = tuple[float | list[float], float | list[float]]  # shift, scale


class _Geometry(NamedTuple):
    channels: int
    downscale: int
    frame_step: int = 0
    inputs: int = 3  # the number of input channels that the config states for RGB


def _downscale_of(levels: list[Any]) -> int:
    return 2 ** (len(levels) - 1)


def _kl_geometry(config: _Config) -> _Geometry:
    frame_step = int(config.get("temporal_compression_ratio", 0))
    return _Geometry(config["latent_channels"], _downscale_of(config["block_out_channels"]), frame_step)


def _wan_geometry(config: _Config) -> _Geometry:
    patch = config.get("patch_size") or 1  # Wan 2.2 folds pixels into channels before its encoder.
    downscale = patch * _downscale_of(config["dim_mult"])
    return _Geometry(config["z_dim"], downscale, 2 ** sum(config["temperal_downsample"]), 3 * patch**2)


def _ltx_geometry(config: _Config) -> _Geometry:
    factor = 2 ** sum(config["spatio_temporal_scaling"])
    return _Geometry(
        config["latent_channels"],
        config.get("spatial_compression_ratio") or config["patch_size"] * factor,
        config.get("temporal_compression_ratio") or config["patch_size_t"] * factor,
    )


def _stated_geometry(config: _Config) -> _Geometry:
    frame_step = config.get("temporal_compression_ratio", 0)
    return _Geometry(config["latent_channels"], config["spatial_compression_ratio"], frame_step)


def _config_factors(autoencoder: Autoencoder, config: _Config) -> _Factors:
    mean, std, scale, shift = map(
        config.get, ("latents_mean", "latents_std", "scaling_factor", "shift_factor")
    )
    numbers = [*(mean or ()), *(std or ()), scale or 1, shift or 0]
    fits = not (mean or std) or len(mean or ()) == len(std or ()) == autoencoder.channels
    if not fits or not all(isinstance(number, int | float) for number in numbers):
        raise UsageError(
            f"In {autoencoder.files.files[0]}, scaling_factor must be a number, and latents_mean and "
            f"latents_std must each be a list of {autoencoder.channels} numbers."
        )
    if mean and std:
        return mean, [(scale or 1.0) / each for each in std]
    if scale:
        return shift or 0.0, scale
    raise UsageError(
        f"{autoencoder.files.files[0]} gives no scale for the latents. Add scaling_factor, or latents_mean "
        "and latents_std, to it; for a single file, --vae-config names another config."
    )


def _flux2_factors(autoencoder: Autoencoder, config: _Config) -> _Factors:
    """FLUX.2 keeps its shift and scale in a batch norm over 2×2 patches."""
    names = ("bn.running_mean", "bn.running_var")
    mean, variances = (_stored_vector(autoencoder.files, name, 4 * autoencoder.channels) for name in names)
    return mean, [1 / math.sqrt(variance + config.get("batch_norm_eps", 1e-4)) for variance in variances]


def _ltx_factors(autoencoder: Autoencoder, config: _Config) -> _Factors:
    names = ("latents_mean", "latents_std")
    stored = {name: _stored_vector(autoencoder.files, name, autoencoder.channels) for name in names}
    return _config_factors(autoencoder, config | stored)


def _stored_vector(files: models.ModelFiles, name: str, length: int) -> list[float]:
    for path in files.files:
        tensors = {} if path.suffix == ".json" else models.checkpoints.read_tensors(path)
        for stored, tensor in tensors.items():
            if stored.removeprefix("vae.") == name and tensor.shape == (length,):
                if tensor.itemsize < 2:
                    raise UsageError(f"{path} is quantised ({tensor.dtype}). Use the unquantised weights.")
                return tensor.tolist()
    raise UsageError(
        f"{files.name} lacks {name}, which scales its latents. Check that the config is its own."
    )


def _in_one_pass(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    encoded = model.encoder(pixels)
    return encoded if getattr(model, "quant_conv", None) is None else model.quant_conv(encoded)


def _in_chunks(model: Any, clips: torch.Tensor) -> torch.Tensor:
    """A video model's own `encode` goes through a clip a few frames at a time."""
    return model.encode(clips).latent_dist.parameters


def _one_by_one(model: Any, clips: torch.Tensor) -> torch.Tensor:
    """Encode each clip alone. These encoders fail on a batch of images, each padded to three frames.

    CogVideoX cuts an input above 2 GiB along time, into pieces shorter than its kernels.
    HunyuanVideo's would pass 2³¹ values, the limit of some CUDA kernels. 1.5's mask fits no batch.
    """
    import torch

    return torch.cat([_in_chunks(model, clip) for clip in clips.split(1)])


def _wan_encode(model: Any, clips: torch.Tensor) -> torch.Tensor:
    """`encode` keeps every layer's input for the frames to come, which a single image does not need."""
    is_plain_image = clips.shape[2] == 1 and not model.config.get("patch_size")
    return (_in_one_pass if is_plain_image else _in_chunks)(model, clips)


def _with_alpha(model: Any, clips: torch.Tensor) -> torch.Tensor:
    """Qwen-Image 2.1 takes RGBA. Our pixels are opaque."""
    import torch

    return _in_chunks(model, torch.cat([clips, torch.ones_like(clips[:, :1])], dim=1))


class _Family(NamedTuple):
    since: str  # the first release of diffusers that runs it
    geometry: Callable[[_Config], _Geometry]
    scaling: Callable[[Autoencoder, _Config], _Factors] = _config_factors
    encode: Callable[[Any, torch.Tensor], torch.Tensor] = _in_one_pass  # gives mean and logvar, concatenated
    deterministic: bool = False  # If so, `encode` gives the mean alone.
    takes_fp16: bool = True
    takes_clips: bool = False  # If so, an image goes in as a clip of one frame.
    patch: int = 1  # the side of the patches over which the latents are scaled
    cells: int = 1  # Its pipeline needs a multiple of this many latent cells along each side.
    clip_step: int = 0  # if it decodes only some of the clips that it can encode
    newer: Mapping[str, str] = {}  # keys of the config that need a later release
    tiling: Mapping[str, Any] = {}  # diffusers' defaults that change the latents, so are fixed and recorded


_FAMILIES = {
    "AutoencoderKL": _Family("0.31", _kl_geometry),
    "AutoencoderKLFlux2": _Family("0.36", _kl_geometry, _flux2_factors, patch=2),
    "AutoencoderDC": _Family(
        "0.32",
        lambda config: _Geometry(
            config["latent_channels"], _downscale_of(config["encoder_block_out_channels"])
        ),
        deterministic=True,
        takes_fp16=False,
    ),
    "AutoencoderKLQwenImage": _Family(
        "0.35",
        lambda config: _Geometry(config["z_dim"], _downscale_of(config["dim_mult"])),
        encode=_wan_encode,
        takes_clips=True,
    ),
    "AutoencoderKLQwenImage21": _Family(
        "0.41",
        lambda config: _Geometry(config["z_dim"], _downscale_of(config["dim_mult"]), inputs=4),
        encode=_with_alpha,
        cells=2,
        takes_clips=True,
    ),
    "AutoencoderKLHunyuanImage": _Family("0.36", _stated_geometry),
    "AutoencoderKLWan": _Family(
        "0.33", _wan_geometry, encode=_wan_encode, takes_clips=True, newer={"patch_size": "0.35"}
    ),
    "AutoencoderKLHunyuanVideo": _Family(
        "0.33",
        _kl_geometry,
        encode=_one_by_one,
        takes_clips=True,
        tiling={
            "use_framewise_encoding": True,
            "tile_sample_min_num_frames": 16,
            "tile_sample_stride_num_frames": 12,
        },
    ),
    "AutoencoderKLHunyuanVideo15": _Family("0.36", _stated_geometry, encode=_one_by_one, takes_clips=True),
    "AutoencoderKLCogVideoX": _Family(
        "0.31",
        _kl_geometry,
        encode=_one_by_one,
        takes_clips=True,
        clip_step=8,
        tiling={"num_sample_frames_batch_size": 8},
    ),
    "AutoencoderKLLTXVideo": _Family("0.33", _ltx_geometry, _ltx_factors, _in_chunks, takes_clips=True),
    "AutoencoderKLLTX2Video": _Family("0.37", _ltx_geometry, _ltx_factors, _in_chunks, takes_clips=True),
}


def _family_of(model: Any) -> _Family:
    return _FAMILIES.get(type(model).__name__, _FAMILIES["AutoencoderKL"])
