"""The encoder that turns a first frame into the `image_embeds` of an image-to-video pipeline."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .. import libraries
from ..errors import UsageError
from . import finding, load

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from ..devices import Compute

# For each pipeline: its name for the image processor, and whether it takes the last layer but one.
PIPELINES = {
    "WanImageToVideoPipeline": ("image_processor", True),
    "HunyuanVideo15ImageToVideoPipeline": ("feature_extractor", False),
}


def find(source: str | Path, revision: str | None) -> ImageEncoder | None:
    """The image encoder of the pipeline in `source`, if that is one of PIPELINES and has one."""
    index = {} if finding.is_single_file(source) else finding.pipeline_index(source, revision)
    if index.get("_class_name") not in PIPELINES or not (index.get("image_encoder") or [None])[0]:
        return None
    if finding.locate(source, ["transformer"], kind="config", revision=revision).config.get(
        "pos_embed_seq_len"
    ):
        raise UsageError(
            f"{source} sees a clip's last frame too, and featcache gives only the first. Give the family's "
            "text-to-video pipeline, and encode both frames in your trainer."
        )
    return ImageEncoder(str(source), index, revision)


class ImageEncoder:
    """`models` go into the recipe. The weights are fetched only if they are used."""

    def __init__(self, source: str, index: dict[str, list[str]], revision: str | None) -> None:
        import transformers

        part, self._skips_last_layer = PIPELINES[str(index["_class_name"])]
        folder = finding.open_folder(source, revision).under(part)
        files = folder.fetch(["preprocessor_config.json"])
        self.models = {
            "image_processor": finding.ModelFiles(folder.name, files[0].parent, files),
            "image_encoder": finding.locate(source, ["image_encoder"], revision=revision, lazy=True),
        }
        with libraries.loading(folder.name, "transformers", {}):
            self._processor = getattr(transformers, index[part][1]).from_pretrained(files[0].parent)
            self._class = getattr(transformers, index["image_encoder"][1])

    def prepare(self, frame: np.ndarray) -> np.ndarray:
        """The model's input, from uint8 (H, W, 3)."""
        from PIL import Image

        return self._processor(images=Image.fromarray(frame), return_tensors="pt")["pixel_values"][0].numpy()

    def prepare_as_wan(self, frame: np.ndarray) -> np.ndarray:
        """The same as in Wan's own code, which stretches the frame to a square without antialiasing."""
        import torch

        side, processor = self.models["image_encoder"].config["image_size"], self._processor
        pixels = torch.from_numpy(frame).permute(2, 0, 1)[None] / 255
        square = torch.nn.functional.interpolate(pixels, (side, side), mode="bicubic")[0]
        mean, std = (
            torch.tensor(each)[:, None, None] for each in (processor.image_mean, processor.image_std)
        )
        return ((square - mean) / std).numpy()

    def load(self, compute: Compute) -> Callable[[Tensor], Tensor]:
        """From a batch of those inputs, on the host, to their `image_embeds`."""
        model = load(self._class, self.models["image_encoder"], compute.device, compute.dtype)

        def encode(inputs: Tensor) -> Tensor:
            output = model(
                compute.upload(inputs).to(compute.dtype), output_hidden_states=self._skips_last_layer
            )
            return output.hidden_states[-2] if self._skips_last_layer else output.last_hidden_state

        return encode
