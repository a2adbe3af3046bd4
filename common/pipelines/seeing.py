"""Pipelines whose prompt sees an image: which they are, and the picture that each gets of a sample."""

import inspect
import re
from typing import Any

from PIL import Image

from ..folders.names import STILL
from ..images import Decoder
from ..items import Item
from ..options import ImageOptions
from .call import Unsupported

# These give their text encoder the source image, resized to about so many pixels.
EDITORS = {"QwenImageEditPipeline": 1024**2, "QwenImageEditPlusPipeline": 384**2}


def refuse_others(pipeline_class: Any, index: dict[str, Any]) -> None:
    """Refuse a pipeline that would get only the caption's half of its conditioning."""
    name, call = pipeline_class.__name__, inspect.signature(pipeline_class.__call__).parameters
    in_prompt = "image" in inspect.signature(pipeline_class.encode_prompt).parameters
    if in_prompt and re.search("Edit|I2I|ImageToVideo", name):
        raise Unsupported(
            "its text encoder sees an image that featcache cannot prepare. Encode its prompts in your trainer"
        )
    if (index.get("image_encoder") or [None])[0] and "image" in call and "ip_adapter_image" not in call:
        step = "encode the images in your trainer"
        if name.startswith("HunyuanVideo15"):
            step = (
                "give this one to extract_vae_latents.py with --image-to-video, which adds the image_embeds"
            )
        raise Unsupported(
            "it also needs image_embeds, which this script cannot give. For the text features, give the "
            f"family's pipeline for text alone. Then {step}"
        )


def picture(item: Item, data: bytes, notes: list[str]) -> Image.Image:
    """A sample's whole image, or its video's first frame, decoded as for its latents."""
    if STILL.match(data):
        sample = Decoder(ImageOptions(), default_icc="apply").sample(data, lambda image: image)
    else:
        from ..video import ClipReader

        sample = ClipReader(1, 1, None, None).sample(item, data)
    notes += sample.notes
    return Image.fromarray(sample.arrays["pixels"].reshape(sample.arrays["pixels"].shape[-3:]))


def for_editor(image: Image.Image, name: str) -> Image.Image:
    """Resize as that pipeline's `__call__` does."""
    ratio = image.width / image.height
    width = (EDITORS[name] * ratio) ** 0.5
    return image.resize((round(width / 32) * 32, round(width / ratio / 32) * 32), Image.Resampling.LANCZOS)


def place_images_on_a_grid(encoder: Any) -> None:
    """Tell Qwen2.5-VL which tokens are an image's. diffusers does not (huggingface/diffusers#14194).

    transformers 5 then numbers them as it does words, and the model was not trained with such positions.
    """

    def mark_image_tokens(_model: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_image = named["input_ids"] == encoder.config.image_token_id
        return arguments, {"mm_token_type_ids": is_image.int()} | named

    if "mm_token_type_ids" in inspect.signature(encoder.forward).parameters:
        encoder.register_forward_pre_hook(mark_image_tokens, with_kwargs=True)
