"""Try --pipeline on every image and video pipeline of diffusers that takes a prompt. Run it by hand:

    python -m tests.survey_pipelines [NAME ...]

Each gets tiny random encoders. Its real `__call__` then runs as far as `encode_prompt`, with a dummy for the
transformer, once from the prompt and once from the stored tensors. The exit status is 1 if any is WRONG.
"""

import contextlib
import inspect
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import diffusers
import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing
from typer.testing import CliRunner

import datasets
import extract_text_features
from examples import stand_in_pipelines
from tests.support import put, put_tar, words

CAPTIONS = [
    "A Cat &amp; a dog",
    "a red bird",
    'a sign of "sea"',
    "",
    "a cat runs near the sea, " * 45 + "too",
]
NOT_PICTURES = re.compile("Audio|AceStep|Music|Gemma|LLaDA|ShapE|Onnx|Flax|Modular|^Auto|^DiffusionPipeline")
NEEDS_MORE_THAN_TEXT = re.compile(
    "Img2Img|Inpaint|Control|PAG|Edit|ToVideo|I2V|I2I|Adapter|Upscal|Prior|Video2|Image2|Fill|Condition|Depth|Pix2"
    "|Variation|Super|Refine|ToWorld|Transfer|Animate(?!Diff)|Decoder|InContext|HDR|Layered|Redux|AttendAndExcite|LEdits"
)


class Reached(Exception):
    pass


class Dummy(int):
    """Stands for any part or config entry that `__call__` looks at before it encodes the prompt."""

    dtype, device = torch.float32, torch.device("cpu")

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, index):
        return self

    def __call__(self, *arguments, **options):
        return self

    def __len__(self):
        return 3

    def __iter__(self):
        return iter([self] * 3)


def make_parts(root):
    stand_in_pipelines.pipeline(root / "flux", "Flux")
    stand_in_pipelines.pipeline(root / "sd3", "StableDiffusion3")
    stand_in_pipelines.language_model(root / "lm/text_encoder", root / "lm/tokenizer", layers=40)
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "lm/tokenizer", eos_token="<|im_end|>")
    start = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.backend_tokenizer.post_processor = start  # so that the empty caption has a token
    tokenizer.save_pretrained(root / "lm/tokenizer")
    stand_in_pipelines.language_model(
        root / "vl/text_encoder", root / "vl/tokenizer", "qwen2_5_vl", layers=40
    )


def make_folder(root, cls):
    """Each text part is a link to one of the kind that its annotation names."""
    folder, index = root / cls.__name__, {"_class_name": cls.__name__}
    folder.mkdir()
    parameters = inspect.signature(cls.__init__).parameters
    for name in parameters:
        if not (match := re.fullmatch(r"(text_encoder|tokenizer|processor)(_\d)?", name)):
            continue
        encoder = parameters.get(f"text_encoder{match[2] or ''}")
        wanted = str(encoder.annotation) if encoder else ""
        kinds = {
            "WithProjection": ("sd3", ""),
            "CLIP": ("flux", ""),
            "T5Enc": ("sd3", "_3"),
            "VL": ("vl", ""),
        }
        origin, suffix = next((place for word, place in kinds.items() if word in wanted), ("lm", ""))
        part = root / origin / (match[1].replace("processor", "tokenizer") + suffix)
        (folder / name).symlink_to(part)
        config = json.loads(next(part.glob("*config.json")).read_text())
        index[name] = ["transformers", config.get("tokenizer_class") or config["architectures"][0]]
    put(folder / "model_index.json", json.dumps(index))
    return folder, index


def build(cls, folder, index):
    parts = {
        name: getattr(transformers, entry[1]).from_pretrained(folder / name)
        for name, entry in index.items()
        if name != "_class_name"
    }
    if "AutoencoderKLWan" in str(
        inspect.signature(cls).parameters.get("vae")
    ):  # its statistics are read early
        parts["vae"] = diffusers.AutoencoderKLWan(base_dim=8)
    absent = [name for name, p in inspect.signature(cls).parameters.items() if p.default is p.empty]
    pipe = cls(**dict.fromkeys(absent) | parts)
    dummies = {*absent, "transformer", "vae"} & vars(pipe).keys() - parts.keys()
    vars(pipe).update(dict.fromkeys(dummies, Dummy(2)), check_inputs=lambda *a, **k: None)
    return pipe


def handed_on(pipe, **inputs):
    """The tensors that `encode_prompt` gives `__call__`, by position."""

    def stop(*arguments, **options):
        raise Reached(type(pipe).encode_prompt(pipe, *arguments, **options))

    taken = inspect.signature(pipe.__call__).parameters
    options = {"height": 512, "width": 512, "use_resolution_binning": False, "guidance_scale": 1.0}
    options["image"] = Image.new("RGB", (512, 512)) if "ToVideo" in type(pipe).__name__ else None
    vars(pipe)["encode_prompt"] = stop
    try:
        pipe(**{name: value for name, value in options.items() if name in taken} | inputs)
    except Reached as reached:
        result = reached.args[0]
        return dict(enumerate(result if isinstance(result, tuple) else [result]))


def verdict(root, cls):
    folder, index = make_folder(root, cls)
    flags = {"model_path": folder, "data_path": root / "in", "output": root / "out" / cls.__name__}
    arguments = words("--pipeline", layout="webdataset", device="cpu", batch_size=4, num_workers=0, **flags)
    result = CliRunner().invoke(extract_text_features.app, arguments)
    if result.exit_code:
        refused = result.exit_code == 2 and cls.__name__ in result.output
        return "refused" if refused else "WRONG", result.output if refused else repr(result.exception)
    pipe = build(cls, folder, index)
    for caption, batch in zip(CAPTIONS, datasets.ShardReader(flags["output"], 1, shuffle=False), strict=True):
        stored = {name: value for name, value in batch.items() if name not in ("key", "txt")}
        try:
            expected, got = handed_on(pipe, prompt=caption), handed_on(pipe, prompt=None, **stored)
        except Exception as error:
            return "unverified", repr(error)
        try:
            torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3, check_dtype=False)
        except (AssertionError, TypeError) as error:
            return "WRONG", f"{caption[:20]!r}: {error}"
    return "right", "one caption at a time" * ("Using one caption at a time" in result.output)


def candidates():
    for name in sorted(dir(diffusers)):
        wanted = not NEEDS_MORE_THAN_TEXT.search(re.sub("TextTo(Video|World)", "", name))
        if name.endswith("Pipeline") and wanted and not NOT_PICTURES.search(name):
            with contextlib.suppress(ImportError, RuntimeError):  # it needs a library that is not here
                if "prompt" in inspect.signature(getattr(diffusers, name).__call__).parameters:
                    yield name


def main(names):
    from common.pipelines import _PADDING

    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        make_parts(root)
        put_tar(root / "in/0.tar", {f"{n}.txt": caption.encode() for n, caption in enumerate(CAPTIONS)})
        for name in names or [name for name in candidates() if name not in _PADDING]:
            word, detail = verdict(root, getattr(diffusers, name))
            verdicts.append(word)
            print(f"{word:10} {name} {' '.join(detail.split())[-260:]}", flush=True)
    return int("WRONG" in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
