"""--image-to-video: what each family's pipeline prepares from a first frame, and gives to its transformer.

A condition is (channels, t, h, w), like a latent. It is made of the posterior's mean, and is already scaled.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..autoencoders import Autoencoder, posterior
from ..errors import UsageError
from ..items import Tensors
from ..models import finding, image_encoder

if TYPE_CHECKING:
    from torch import Tensor

    from ..devices import Compute

_FAMILIES = ("AutoencoderKLWan", "AutoencoderKLHunyuanVideo15", "AutoencoderKLCogVideoX")
_PIPELINES = re.compile(r"(Wan|HunyuanVideo15|CogVideoX)(ImageToVideo)?Pipeline")  # Others borrow those.


class FirstFrames:
    """Computes a clip's `condition`, and its `image_embeds` if the pipeline in `source` has an encoder.

    With `as_wan`, that encoder gets its frame as from Wan's own code, and not as from diffusers.
    """

    def __init__(self, vae: Autoencoder, source: str, revision: str | None, *, as_wan: bool = False) -> None:
        pipeline = "" if finding.is_single_file(source) else finding.pipeline_class(source, revision)
        if vae.class_name not in _FAMILIES or (pipeline and not _PIPELINES.fullmatch(pipeline)):
            raise UsageError(
                f"--image-to-video knows Wan, HunyuanVideo 1.5 and CogVideoX, and {source} is of class "
                f"{pipeline or vae.class_name}. Leave the flag out, and make the condition in your trainer."
            )
        self._vae, self._image_encoder, self._as_wan = vae, image_encoder.find(source, revision), as_wan
        self.models = self._image_encoder.models if self._image_encoder else {}

    def load(self, model: Any, compute: Compute) -> Callable[[Tensor, Tensor], Tensors]:
        """From a batch of clips in [-1, 1], and the same as uint8 on the host, to float16 features."""
        import torch

        encoder, scaling = self._image_encoder, self._vae.scaling()
        embed = encoder.load(compute) if encoder else None
        shift, scale = (
            torch.tensor(scaling[name]).view(-1, 1, 1, 1).to(compute.device)
            for name in ("shift_factor", "scaling_factor")
        )

        def encode(pixels: Tensor, crops: Tensor) -> Tensors:
            features = {"condition": self._condition(model, pixels, shift, scale).half()}
            if encoder and embed:
                prepare = encoder.prepare_as_wan if self._as_wan else encoder.prepare
                inputs = torch.from_numpy(np.stack([prepare(frame) for frame in crops[:, 0].numpy()]))
                features["image_embeds"] = embed(inputs.pin_memory() if pixels.is_cuda else inputs).half()
            return features

        return encode

    def _condition(self, model: Any, pixels: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        import torch

        first, later = pixels[:, :, :1].contiguous(), (pixels.shape[2] - 1) // self._vae.frame_step

        def latent(clip: Tensor) -> Tensor:
            return (posterior(model, clip)[0].float() - shift) * scale

        def then_zeros(frame: Tensor, count: int) -> Tensor:
            return torch.nn.functional.pad(frame, (0, 0, 0, 0, 0, count))

        if self._vae.class_name == "AutoencoderKLCogVideoX":
            if model.config.get("invert_scale_latents"):  # Version 1.5 divides, and takes pairs of frames.
                return then_zeros(latent(first) / scale**2, later | 1)
            return then_zeros(latent(first), later)
        if self._vae.class_name == "AutoencoderKLHunyuanVideo15":  # A mask channel follows the latent.
            return then_zeros(torch.cat([image := latent(first), torch.ones_like(image[:, :1])], 1), later)
        if model.config.get("patch_size"):  # Wan 2.2's 5B model puts this in the first latent frame's place.
            return latent(first)
        video = latent(then_zeros(first, pixels.shape[2] - 1))
        return torch.cat([then_zeros(torch.ones_like(video[:, :4, :1]), later), video], 1)
