"""Text features of a diffusers pipeline, from its own `encode_prompt`: `pipe(**stored)` is `pipe(prompt)`.

A worker traces each caption, which gives its tokens. Captions of about one length then share a batch.
"""

from __future__ import annotations

import io
import json
import re
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from .. import libraries
from ..devices import Compute, attention_for_any_shape, matmul_precision
from ..errors import UsageError, cause_of
from ..items import Item, Sample, Tensors
from ..kernels.self_check import InFloat32, SelfCheck, WrongResult, errors
from ..messages import log
from ..models import image_encoder
from ..models.finding import locate, open_folder, pipeline_index
from ..models.tokenizers import OTHER_TOKENS, UNKNOWN_TOKENS
from . import seeing
from .call import LENGTH, Unsupported, read_call
from .replay import LENGTH_STEP, FastT5Module, Replay
from .text_side import TextSide
from .tracing import MOST_TOKENS, Trace, Tracer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..recipe import Cached, Encode

_TRUNCATED = "Captions truncated"

# The pipelines that are tested end to end, and how each one's padding rows come back in a batch.
#   None       they reach the transformer, so they are computed and stored
#   "zeros"    they are zeros, or masked, up to the maximum length
#   "longest"  the same, up to the batch's longest caption
#   "list"     there are none: a batch is a list
#   "left"     they come first, and are equal: the last of them is computed and stored
# For the last four, the padding is not computed, which saves time.
_PADDING: dict[str, Literal["zeros", "longest", "list", "left"] | None] = {
    "CogVideoXImageToVideoPipeline": None,
    "CogVideoXPipeline": None,
    "Flux2KleinPipeline": None,
    "Flux2Pipeline": "left",
    "FluxPipeline": None,
    "HunyuanImagePipeline": "zeros",
    "HunyuanVideo15Pipeline": "zeros",
    "HunyuanVideoPipeline": "zeros",
    "LTXPipeline": "zeros",
    "Lumina2Pipeline": "zeros",
    "PixArtAlphaPipeline": "zeros",
    "PixArtSigmaPipeline": "zeros",
    "QwenImage21Pipeline": "longest",
    "QwenImageEditPipeline": "longest",
    "QwenImageEditPlusPipeline": "longest",
    "QwenImagePipeline": "longest",
    "SanaPipeline": "zeros",
    "StableDiffusion3Pipeline": None,
    "StableDiffusionPipeline": None,
    "StableDiffusionXLPipeline": None,
    "WanImageToVideoPipeline": "zeros",
    "WanPipeline": "zeros",
    "ZImagePipeline": "list",
}
# A cache of these holds all its padding rows, unless it has the setting `trimmed_padding`.
_TRIMMED_BY_SETTING = re.compile("(Flux2|HunyuanImage|LTX|PixArt(Alpha|Sigma)|Sana|WanImageToVideo)Pipeline")
# Pipelines whose names start so are not supported, though their `__call__` does not show it.
_REFUSED = {
    "Cosmos": "it cannot be built without its guardrail models",
    "EasyAnimate": "its encode_prompt depends on the transformer's config",
    "LTX2": "it takes all 49 hidden states of Gemma, which is 385 MB a caption. Encode the captions in "
    "your trainer, and cache its video latents with extract_vae_latents.py",
}
_TESTED_WITH = "0.43"
_TOLERANCE = 2e-3  # float32's rounding error, after a deep network
_TOLERANCE_16_BIT = 0.5  # The rows of another caption differ by more.
_SAME_ROW = 0.05  # Rounding can make two rows with the same input differ by this much.
_TEST_CAPTION = "A Photo of <b>two</b> cats &amp; a dog,  at 3 o'clock."
_QUOTING_CAPTION = 'A sign that says "open"'  # Newer Hunyuan models give quoted text to a second encoder.


class TextPipeline:
    """A recipe's parts for the pipeline in `source`, a folder or hub id. Only its text side is fetched.

    `members`, `facts` and `save` go in TarShards; the other methods, `models` and `settings` in a recipe.
    With `lazy`, the weights are fetched only if they are used. `trimmed_padding` is the setting of that name.
    `sees` is for the source. It is "source" for an editing model, "frame" for an image encoder, or "".
    Without `first_frames`, an image encoder is left out.
    """

    def __init__(
        self,
        source: str,
        *,
        revision: str | None = None,
        max_length: int | None = None,
        null_prompt: bool = False,
        lazy: bool = False,
        trimmed_padding: bool = False,
        first_frames: bool = True,
    ) -> None:
        index = pipeline_index(source, revision)
        if "_class_name" not in index:
            raise UsageError(
                f"--pipeline needs a diffusers pipeline, and {source} has no model_index.json. "
                f"{open_folder(source, revision).advice}"
            )
        self._side = TextSide(source, index, revision)
        self.name = self._side.name
        wants_frames = first_frames and self.name.startswith("Wan")
        self._image_encoder = image_encoder.find(source, revision) if wants_frames else None
        self.sees = "source" if self.name in seeing.EDITORS else "frame" if self._image_encoder else ""
        if null_prompt and self.sees == "source":
            raise UsageError(
                f"{self.name} sees the source image with an empty caption too, so no one file holds its null "
                "prompt. Leave out --null-prompt."
            )
        self.facts = {"prompts_see": self.sees} if self.sees else {}
        has_setting = bool(_TRIMMED_BY_SETTING.fullmatch(self.name))
        self._stores_all = has_setting and not trimmed_padding
        padding = _PADDING.get(self.name)
        self._padding = None if self._stores_all and padding == "zeros" else padding  # "left" loses no value
        warnings.filterwarnings("ignore", message="The input .*looks more like")  # for captions that are URLs
        try:
            self._inspect(index, max_length)
        except Unsupported as reason:
            is_outdated = self.name in _PADDING and libraries.is_older("diffusers", _TESTED_WITH)
            advice = f" It is tested with diffusers {_TESTED_WITH}: run `pip install -U diffusers`."
            raise UsageError(
                f"--pipeline does not support {self.name} in diffusers {libraries.installed('diffusers')}: "
                f"{reason}.{advice if is_outdated else ''}"
            ) from reason
        self.settings |= {"trimmed_padding": True} if has_setting and trimmed_padding else {}
        self.settings |= {"image_positions": "grid"} if self.sees == "source" else {}
        self._weights = {
            part: locate(source, [part], revision=revision, lazy=lazy) for part in self._side.configs
        }
        self.models = self._side.tokenizers | self._weights
        self.models |= self._image_encoder.models if self._image_encoder else {}

    def _inspect(self, index: dict[str, Any], max_length: int | None) -> None:
        """Find out how to call the pipeline, and what it returns."""
        if reason := next((why for start, why in _REFUSED.items() if self.name.startswith(start)), None):
            raise Unsupported(reason)
        is_known = self.sees or self.name == "WanImageToVideoPipeline"
        if not is_known and hasattr(self._side.pipeline_class, "encode_prompt"):
            seeing.refuse_others(self._side.pipeline_class, index)
        self._call = read_call(self._side.pipeline_class, is_tested=self.name in _PADDING)
        if is_editor := self.sees == "source":
            blank = seeing.for_editor(Image.new("RGB", (1, 1)), self.name)
            self._call = replace(self._call, arguments=self._call.arguments | {"image": blank})
        if max_length:
            if LENGTH not in self._call.arguments or is_editor:
                why = "truncates nothing" if is_editor else "has a fixed number of tokens"
                raise UsageError(f"{self.name} {why}. Leave out --max-length.")
            self._call = replace(self._call, arguments=self._call.arguments | {LENGTH: max_length})
        self._side.fetch_all_but_weights()
        try:
            self._tracer = Tracer(self._side, self._call)
            traces = [self._tracer([caption]) for caption in (_TEST_CAPTION, "")]
            if self.name not in _PADDING:
                self._require_round_trip()
            features = [self._stored(trace.results) for trace in traces]
            # A shortened language model has no vision tower.
            self._layers = {} if is_editor else self._tracer.layers_read(_TEST_CAPTION)
            # An untested pipeline may do more than pick rows, or give results that depend on the batch.
            # An editor's image needs the whole model, and Wan's stored padding is no row of its encoder.
            only_picks_rows = not (is_editor or (self._stores_all and self.name.startswith("Wan")))
            captions = (_TEST_CAPTION, _QUOTING_CAPTION) if self.name in _PADDING and only_picks_rows else ()
            labelled = (self._tracer([caption], Trace(labelled=True)) for caption in captions)
            self._replays = {  # by the number of encoder calls
                len(each.calls): Replay(each, self._stored(each.results), self._is_trimmed)
                for each in labelled
            }
        except (Unsupported, UsageError):
            raise
        except Exception as error:  # The pipeline uses a part that it was not given.
            raise Unsupported(f"it does not run on its text side alone ({cause_of(error)})") from error

        if traces[0].other_tokens:
            log.warning(
                f"transformers {libraries.installed('transformers')} tokenises or pads every caption of "
                f"{self.name} wrongly, so `pipe(prompt)` is wrong. This run uses the published tokens. "
                "A cache made with the wrong ones is refused, for its prompt_handling."
            )
        self._skips_norm = traces[0].skips_norm
        rows = len(traces[0].results["prompt_embeds"][0]) if self._padding == "zeros" else traces[0].limit
        self.max_length: int = self._call.arguments.get(LENGTH) or rows or MOST_TOKENS
        typical = self.max_length if self._stores_all else min(64, self.max_length)
        if is_editor:  # Most of its rows are the image's.
            typical = len(features[0]["prompt_embeds"])
            self.max_length += typical
        self.feature_values = sum(  # of a typical caption
            tensor[0].numel() * typical if self._is_trimmed(name) else tensor.numel()
            for name, tensor in features[0].items()
        )
        # Templates, cleaning and the choice of layers are in the library's code, but a trace shows them.
        means = [{name: round(float(t.double().mean()), 3) for name, t in f.items()} for f in features]
        seen = json.dumps([[[call.ids.tolist() for call in trace.calls] for trace in traces], means])
        self.settings: dict[str, Any] = {
            "pipeline": self.name,
            **json.loads(json.dumps(self._call.choices, default=repr)),
            "prompt_handling": f"{zlib.crc32(seen.encode()):08x}",
        }

    def _require_round_trip(self) -> None:
        """Given the stored tensors, `__call__` must get all that it would have got from the prompt."""
        if not self._call.arguments.keys() >= set(self._call.stored):
            raise Unsupported("its encode_prompt does not take its own results")
        for captions in ([_TEST_CAPTION], [_TEST_CAPTION, _TEST_CAPTION]):
            first = self._tracer(captions).results
            stored = {name: first[name] for name in self._call.stored}
            for name, value in stored.items():
                if not (isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == len(captions)):
                    raise Unsupported(f"its {name} is not a tensor with an entry for each caption")
            try:
                again = self._tracer(captions, prompt=None, **stored).results
                torch.testing.assert_close(again, first, check_dtype=False)
            except Exception as error:
                raise Unsupported("given its results, its encode_prompt does not give them back") from error

    def prepare(self, item: Item, data: bytes) -> Sample:
        """Trace a caption. Its sample holds its text, and the tokens and rows that the fast path needs."""
        if not self.sees or item.key:  # The null prompt has no image.
            return self._traced(item.text)
        notes: list[str] = []
        image = seeing.picture(item, data, notes)
        if self._image_encoder:
            sample = self._traced(item.text)
            sample.arrays["first frame"] = self._image_encoder.prepare(np.asarray(image))
        else:
            sample = self.prepare_with_images(item.text, [seeing.for_editor(image, self.name)])
        return replace(sample, notes=sample.notes + notes)

    def prepare_with_images(self, caption: str, sources: list[Image.Image]) -> Sample:
        """The same for a caption and its source images, which are already resized. Only an editor has any."""
        sources = sources[: None if self.name.endswith("PlusPipeline") else 1]
        sample = self._traced(caption, **({"image": sources} if sources else {}))
        sample.arrays |= {f"source {number}": np.asarray(image) for number, image in enumerate(sources)}
        return sample

    def _traced(self, caption: str, **seen: list[Image.Image]) -> Sample:
        trace = self._tracer([caption], Trace(narrow=True, labelled=True), **seen)
        replay = self._replays[len(trace.calls)] if self._replays else None
        mask = trace.calls[0].mask if self._padding == "left" else None
        skipped = 0 if mask is None else max(0, int(mask.argmax()) - 1)
        arrays = replay.arrays(trace, self._stored(trace.results), skipped) if replay else {}
        truncated, width = trace.truncated, max(len(call.ids) for call in trace.calls)
        tokens = min(trace.tokens, trace.limit) - (trace.limit - self.max_length)
        width = len(arrays["prompt_embeds"]) if self._padding and replay else width
        if seen:
            tokens = self._rows(trace.results)
        elif self._padding not in (None, "left"):
            tokens = int(arrays["prompt_embeds rows"])
            # Qwen-Image truncates after encoding.
            if tokens == self._call.arguments.get(LENGTH) and not truncated:
                longer = self._tracer([caption], Trace(narrow=True), **{LENGTH: tokens + 1})
                truncated = self._rows(longer.results) > tokens
        width = -(-width // LENGTH_STEP) * LENGTH_STEP
        text = caption.encode()
        # Nearly all captions of one width get the same size, so they can share a batch.
        text_bytes = max(16 * width, 1 << len(text).bit_length())
        arrays = {
            "mask": np.arange(width) < max(tokens, 1),  # Its length chooses the batch, and the batch's size.
            "text": np.frombuffer(text.ljust(text_bytes, b"\xff"), np.uint8),  # UTF-8 never uses this byte.
            **arrays,
        }
        notes = {_TRUNCATED: truncated, UNKNOWN_TOKENS: trace.unknown, OTHER_TOKENS: trace.other_tokens}
        return Sample(arrays, [note for note, applies in notes.items() if applies])

    def require_room(self, compute: Compute) -> None:
        self._side.parts_on_host(compute, self._layers if compute.fast else {})

    def load(self, compute: Compute) -> Encode:
        embed = self._image_encoder.load(compute) if self._image_encoder else None
        encode_text = self._load_text_side(compute)

        def encode(batch: Tensors) -> Tensors:
            frames = batch.get("first frame")
            seen = (
                {"image_embeds": embed(frames).to(compute.run_dtype)} if embed and frames is not None else {}
            )
            return encode_text(batch) | seen

        return encode

    def _load_text_side(self, compute: Compute) -> Encode:
        encoders = self._side.load_encoders(self._weights, compute, self._layers if compute.fast else {})
        if self.sees == "source":
            seeing.place_images_on_a_grid(encoders["text_encoder"])
        tokenizers = self._side.load_tokenizers()
        stock = partial(self._one_at_a_time, self._side.build(tokenizers | encoders), compute)
        batches = "trimmed batches" if self._padding else "batches"
        how = batches if compute.fast and self._replays else "one caption at a time"
        log.info(f"{self.name}: its own encode_prompt, on {how}.")
        if not compute.fast or self.sees == "source":
            return stock
        encoders = {
            part: FastT5Module(model) if type(model).__name__.endswith("T5EncoderModel") else model
            for part, model in encoders.items()
        }
        if self._skips_norm:
            encoders["text_encoder"].model.language_model.norm = torch.nn.Identity()
        if self._replays:
            fast = partial(self._replayed, encoders, compute)
        else:
            fast = partial(self._one_at_a_time, self._side.build(tokenizers | encoders), compute)
        check = SelfCheck(self.name, instead="one caption at a time")

        def encode(batch: Tensors) -> Tensors:
            with attention_for_any_shape():
                return check.run_comparing(
                    fast=partial(fast, batch),
                    compare=partial(self._compare, fast, stock, batch),
                    fallback=partial(stock, batch),
                    items=len(batch["mask"]),
                    mode=(len(batch["mask"]) > 1, bool(batch["mask"].all()), _calls_in(batch)),
                    device=compute.device,
                    compared=lambda features: list(features.values()),
                )

        return encode

    def _replayed(self, encoders: dict[str, Any], compute: Compute, batch: Tensors) -> Tensors:
        return self._replays[_calls_in(batch)].run(encoders, compute, batch)

    def _compare(
        self, fast: Encode, stock: Encode, batch: Tensors, result: Tensors, places: list[int]
    ) -> bool:
        """Raise WrongResult unless both paths agree on the captions at these places, in order of length.

        Both run in float32, since two correct bf16 passes of an unmasked T5 can differ by 25%.
        """
        chosen = batch["mask"].sum(1).argsort()[places]
        few = {name: tensor[chosen] for name, tensor in batch.items()}
        with InFloat32(), matmul_precision("highest"):
            precise, expected = fast(few), stock(few)

        def caption(features: Tensors, row: int) -> Tensors:
            return self._unpadded({name: tensor[row].cpu() for name, tensor in features.items()})

        for row, in_batch in enumerate(chosen.tolist()):
            theirs = caption(expected, row)
            # The batch's own result is compared too, as a fault may show only in a large batch.
            for ours, limit in (
                (caption(precise, row), _TOLERANCE),
                (caption(result, in_batch), _TOLERANCE_16_BIT),
            ):
                if not all(_is_close(ours[name], theirs[name], limit) for name in theirs):
                    raise WrongResult("differs from the pipeline's own result")
        return True

    def _one_at_a_time(self, pipe: Any, compute: Compute, batch: Tensors) -> Tensors:
        captions = (row.tobytes().rstrip(b"\xff").decode() for row in batch["text"].numpy())
        sources = zip(*(batch[name].numpy() for name in batch if name.startswith("source ")), strict=True)
        seen = [{"image": list(map(Image.fromarray, images))} for images in sources]
        with attention_for_any_shape():
            results = (
                self._call(pipe, [caption], compute.device, compute.dtype, **image)
                for caption, image in zip(captions, seen or repeat({}), strict=False)
            )
            features = list(map(self._stored, results))
        if self._padding == "left":
            for feature, rows in zip(features, batch["prompt_embeds rows"].tolist(), strict=True):
                feature["prompt_embeds"] = _without_repeats(feature["prompt_embeds"], rows)
        return _padded_batch(features, compute.run_dtype)

    def members(self, feature: Tensors) -> dict[str, bytes]:
        """Make the member to add to a sample's tar. datasets/_prompts.py reads it."""
        tensors = self._at_full_length(feature) if self._stores_all else self._unpadded(feature)
        if self._padding == "left" and not self._stores_all:  # A reader that does not know of this fails.
            tensors = {f"{name}.tail": tensor for name, tensor in tensors.items()}
        rule = self.max_length if self._padding in ("zeros", "left") else self._padding
        padding = {name: rule for name in tensors if self._is_trimmed(name) and not self._stores_all}
        tensors |= {"image_embeds": feature["image_embeds"]} if self._image_encoder else {}
        # The metadata has only one entry, as the library writes several in no fixed order.
        return {"prompt.safetensors": safetensors.torch.save(tensors, {"padding": json.dumps(padding)})}

    def embeds(self, feature: Tensors, *, padded: bool) -> torch.Tensor:
        """A feature's `prompt_embeds`, with or without the rows of its padding."""
        return (self._at_full_length if padded else self._unpadded)(feature)["prompt_embeds"]

    def save(self, _item: Item, feature: Tensors) -> bytes:
        """Make a file for `pipe(**torch.load(file))`, which holds a batch of one."""
        batch = {
            name: [tensor.clone()] if self._padding == "list" else tensor[None].clone()
            for name, tensor in self._at_full_length(feature).items()
        }
        buffer = io.BytesIO()
        torch.save(batch, buffer)
        return buffer.getvalue()

    def preview(self, cached: Iterator[Cached], _compute: Compute) -> Figure:
        from ..preview import token_lengths

        def count(row: Cached) -> tuple[int, bool]:
            return int(row.sample.arrays["mask"].sum()), _TRUNCATED in row.sample.notes

        return token_lengths(cached, count, self.max_length)

    def _is_trimmed(self, name: str) -> bool:
        """Whether the tensor of this name is computed without its padding rows."""
        return bool(self._padding) and "pooled" not in name and not name.endswith("_2")

    def _rows(self, results: dict[str, Any]) -> int:
        """Count the first caption's rows, up to the last that is not padding."""
        embeds = results["prompt_embeds"][0]
        masks = [mask for name, mask in results.items() if name.endswith("mask")]
        if self._padding in ("list", "left") or (masks and masks[0] is None):
            return len(embeds)
        real = masks[0][0] != 0 if masks else (embeds != 0).any(-1)
        return max(1, int((real * torch.arange(1, len(real) + 1, device=real.device)).max()))

    def _stored(self, results: dict[str, Any]) -> Tensors:
        """The first caption's tensors as they are stored."""
        rows, stored = self._rows(results) if self._padding else 0, {}
        for name in self._call.stored:
            # Qwen-Image's mask is None when nothing is padded.
            is_full = results[name] is None and self._is_trimmed(name)
            tensor = torch.ones(rows, dtype=torch.long) if is_full else results[name][0]
            stored[name] = tensor[:rows] if self._is_trimmed(name) else tensor
        return stored

    def _unpadded(self, feature: Tensors) -> Tensors:
        return {name: feature[name][: feature.get(f"{name} rows")] for name in self._call.stored}

    def _at_full_length(self, feature: Tensors) -> Tensors:
        tensors = self._unpadded(feature)
        for name in filter(self._is_trimmed, tensors):
            rows, missing = tensors[name], self.max_length - len(tensors[name])
            if self._padding == "left":
                tensors[name] = torch.cat([rows[:1].expand(missing, -1), rows])
            elif self._padding == "zeros":
                tensors[name] = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        return tensors


def _calls_in(batch: Tensors) -> int:
    """Count the encoder calls that each of the batch's captions needs."""
    return sum(name.startswith("ids ") for name in batch)


def _padded_batch(features: list[Tensors], dtype: torch.dtype) -> Tensors:
    """Pad the features into one batch for the loop, and add each tensor's true number of rows."""
    batch = {}
    for name in features[0]:
        tensors = [feature[name] for feature in features]
        padded = pad_sequence(tensors, batch_first=True)
        batch[name] = padded.to(dtype) if padded.is_floating_point() else padded
        batch[f"{name} rows"] = torch.tensor([len(tensor) for tensor in tensors])
    return batch


def _without_repeats(embeds: torch.Tensor, rows: int) -> torch.Tensor:
    """Keep the last `rows` rows, if all earlier rows equal the first of them. Old libraries break this."""
    padding = embeds[None, : len(embeds) - rows + 1]
    _, worst_row = errors([padding], [padding[:, -1:].expand_as(padding)])
    return embeds[-rows:] if worst_row <= _SAME_ROW else embeds


def _is_close(result: torch.Tensor, expected: torch.Tensor, limit: float) -> bool:
    """Compare row by row, as a language model's first row can be larger than all the others together."""
    if result.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(result, expected)
    if result.dtype != expected.dtype and not result.isfinite().all():
        return True  # It has overflowed, so the loop computes it again in float32.
    rows = (result - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return bool(rows.mean() <= limit and rows.max() <= 10 * limit)
