"""Write whole diffusers pipelines with the real classes and random weights, as stand_ins.py does for models.

The transformer and the autoencoder are always tiny. Features made with these pipelines mean nothing.
"""

import contextlib
import inspect
import io
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

from . import _stand_in_tokenizers, stand_ins

__all__ = ["IMAGE_KINDS", "KINDS", "language_model", "pipeline"]


class _Kind(NamedTuple):
    encoders: list[str]  # clip, clip-projected, t5, umt5, byt5, or a language model's type
    vae: str
    denoiser: str
    config: dict[str, Any]
    text_width: str  # the entry of `config` that follows the encoders' width
    scheduler: str = "FlowMatchEulerDiscreteScheduler"
    entries: Mapping[str, Any] = {}  # more for model_index.json
    vae_config: Mapping[str, Any] = {}


def _layers(**more: Any) -> dict[str, Any]:
    return {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, **more}


_AXES = (4, 6, 6)
_UNET = {
    "sample_size": 4,
    "block_out_channels": [8],
    "down_block_types": ["CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
}
_XL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
_PIXART = _Kind(
    ["t5"],
    "sd",
    "PixArtTransformer2DModel",
    _layers(sample_size=4, cross_attention_dim=32),
    "caption_channels",
    "DDIMScheduler",
)
_FLUX2 = _Kind(
    ["mistral3"],
    "flux2",
    "Flux2Transformer2DModel",
    _layers(num_single_layers=1, axes_dims_rope=(4, 4, 4, 4)),
    "joint_attention_dim",
)
_HUNYUAN = _layers(out_channels=4, num_refiner_layers=1, text_embed_2_dim=24)
KINDS = {
    "StableDiffusion": _Kind(
        ["clip"], "sd", "UNet2DConditionModel", _UNET, "cross_attention_dim", "DDIMScheduler"
    ),
    "StableDiffusionXL": _Kind(
        ["clip", "clip-projected"],
        "sdxl",
        "UNet2DConditionModel",
        _UNET | _XL | {"projection_class_embeddings_input_dim": 48 + 6 * 4},
        "cross_attention_dim",
        "DDIMScheduler",
    ),
    "StableDiffusion3": _Kind(
        ["clip-projected", "clip-projected", "t5"],
        "flux",
        "SD3Transformer2DModel",
        _layers(sample_size=4, caption_projection_dim=32, pooled_projection_dim=32 + 48),
        "joint_attention_dim",
    ),
    "Flux": _Kind(
        ["clip", "t5"],
        "flux",
        "FluxTransformer2DModel",
        _layers(num_single_layers=1, axes_dims_rope=_AXES),
        "joint_attention_dim",
    ),
    "Flux2": _FLUX2,
    "Flux2Klein": _FLUX2._replace(encoders=["qwen3"], config=_FLUX2.config | {"guidance_embeds": False}),
    "QwenImage": _Kind(
        ["qwen2_5_vl"],
        "qwen",
        "QwenImageTransformer2DModel",
        _layers(axes_dims_rope=_AXES),
        "joint_attention_dim",
    ),
    "ZImage": _Kind(
        ["qwen3"],
        "flux",
        "ZImageTransformer2DModel",
        {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": _AXES},
        "cap_feat_dim",
    ),
    "Sana": _Kind(
        ["gemma2"],
        "dc",
        "SanaTransformer2DModel",
        _layers(
            in_channels=8,
            out_channels=8,
            num_cross_attention_heads=2,
            cross_attention_head_dim=16,
            cross_attention_dim=32,
        ),
        "caption_channels",
    ),
    "PixArtAlpha": _PIXART,
    "PixArtSigma": _PIXART,
    "Lumina2": _Kind(
        ["gemma2"],
        "flux",
        "Lumina2Transformer2DModel",
        {"hidden_size": 32, "num_layers": 1, "num_refiner_layers": 1, "multiple_of": 8}
        | {"num_attention_heads": 2, "num_kv_heads": 2, "axes_dim_rope": _AXES},
        "cap_feat_dim",
    ),
    "LTX": _Kind(
        ["t5"],
        "ltx",
        "LTXVideoTransformer3DModel",
        _layers(in_channels=8, out_channels=8, cross_attention_dim=32),
        "caption_channels",
    ),
    "Wan": _Kind(["umt5"], "wan", "WanTransformer3DModel", _layers(ffn_dim=32), "text_dim"),
    "CogVideoX": _Kind(
        ["t5"],
        "cogvideox",
        "CogVideoXTransformer3DModel",
        _layers(in_channels=4, out_channels=4, sample_width=4, sample_height=4, sample_frames=5),
        "text_embed_dim",
        "CogVideoXDDIMScheduler",
    ),
    "HunyuanVideo": _Kind(
        ["llama", "clip"],
        "hunyuan",
        "HunyuanVideoTransformer3DModel",
        _layers(
            in_channels=4, out_channels=4, num_single_layers=1, num_refiner_layers=1, rope_axes_dim=_AXES
        ),
        "text_embed_dim",
    ),
    "HunyuanVideo15": _Kind(
        ["qwen2_5_vl_text", "byt5"],
        "hunyuan1.5",
        "HunyuanVideo15Transformer3DModel",
        _HUNYUAN | {"in_channels": 9, "image_embed_dim": 8, "rope_axes_dim": _AXES, "task_type": "t2v"},
        "text_embed_dim",
    ),
    "HunyuanImage": _Kind(
        ["qwen2_5_vl", "byt5"],
        "hunyuan-image",
        "HunyuanImageTransformer2DModel",
        _HUNYUAN | {"in_channels": 4, "num_single_layers": 1, "rope_axes_dim": (8, 8)},
        "text_embed_dim",
    ),
    "QwenImage21": _Kind(
        ["qwen3_vl"],
        "qwen2.1",
        "QwenImage21Transformer2DModel",
        _layers(axes_dims_rope=_AXES),
        "context_in_dim",
    ),
}


def _with_image(kind: str, name: str, config: dict[str, Any], **index: Any) -> _Kind:
    return KINDS[kind]._replace(config=KINDS[kind].config | config, entries={"_class_name": name, **index})


_WAN, _COG = "WanImageToVideoPipeline", "CogVideoXImageToVideoPipeline"
_NONE = {"image_encoder": [None, None], "image_processor": [None, None]}
_PROCESSOR = {"processor": ["transformers", "Qwen2VLProcessor"]}
IMAGE_KINDS = {  # These take an image too.
    "Wan2.1-I2V": _with_image(
        "Wan",
        _WAN,
        {"in_channels": 36, "image_dim": 8, "added_kv_proj_dim": 32},
        image_encoder=["transformers", "CLIPVisionModelWithProjection"],
        image_processor=["transformers", "CLIPImageProcessor"],
    ),
    "Wan2.2-I2V": _with_image("Wan", _WAN, {"in_channels": 36}, **_NONE),
    "Wan2.2-TI2V": _with_image(
        "Wan", _WAN, {"in_channels": 48, "out_channels": 48}, expand_timesteps=True, **_NONE
    )._replace(vae="wan2.2"),
    "HunyuanVideo15-I2V": _with_image(
        "HunyuanVideo15",
        "HunyuanVideo15ImageToVideoPipeline",
        {"task_type": "i2v"},
        image_encoder=["transformers", "SiglipVisionModel"],
        feature_extractor=["transformers", "SiglipImageProcessor"],
    ),
    "CogVideoX-I2V": _with_image("CogVideoX", _COG, {"in_channels": 8}),
    "CogVideoX1.5-I2V": _with_image(
        "CogVideoX",
        _COG,
        {"in_channels": 8, "patch_size_t": 2, "use_rotary_positional_embeddings": True, "sample_width": 8},
    )._replace(vae_config={"invert_scale_latents": True, "scaling_factor": 0.7}),
    "QwenImageEdit": _with_image("QwenImage", "QwenImageEditPipeline", {}, **_PROCESSOR),
    "QwenImageEditPlus": _with_image("QwenImage", "QwenImageEditPlusPipeline", {}, **_PROCESSOR),
}
# Their model_index.json names the "Fast" class of each tokenizer but CLIP's and ByT5's.
_NAME_FAST = (
    "StableDiffusion3",
    "Flux",
    "Flux2Klein",
    "Sana",
    "Lumina2",
    "Wan",
    "HunyuanVideo",
    "HunyuanVideo15",
)

# Width, layers, heads, key heads, a head's width, and the feed-forward width.
_LANGUAGE_SHAPES = {
    "tiny": (16, 3, 2, 1, 8, 32),
    "small": (512, 8, 8, 2, 64, 1536),
    "real": (2560, 36, 32, 8, 128, 9728),  # Qwen3-4B
}


def pipeline(
    folder: str | Path, kind: str = "Flux", seed: int = 0, *, size: str = "tiny", device: str = "cpu"
) -> Path:
    """The pipeline of class `kind` + "Pipeline", for a kind in KINDS, or one of IMAGE_KINDS.

    `size` is that of the text encoders: tiny, small (512 wide) or real (T5-XXL's or Qwen3-4B's widths).
    """
    folder, parts = Path(folder), (KINDS | IMAGE_KINDS)[kind]
    index: dict[str, Any] = {"_class_name": f"{kind}Pipeline", **parts.entries}
    widths = {}
    for number, encoder in enumerate(parts.encoders):
        suffix = f"_{number + 1}" if number else ""
        model, tokenizer = folder / f"text_encoder{suffix}", folder / f"tokenizer{suffix}"
        tokenizer = folder / "processor" if encoder == "qwen3_vl" else tokenizer
        if encoder == "byt5":
            _byt5(model, tokenizer, seed)
        elif encoder.startswith("clip"):
            _clip(model, tokenizer, encoder, kind.startswith("Stable") and number == 1, seed, size, device)
        elif encoder.endswith("t5"):
            _t5(model, tokenizer, encoder, seed, size, device, wide=kind == "StableDiffusion3")
        else:
            layers = {"Flux2": 40, "Flux2Klein": 36}.get(kind)  # as published: they read middle layers
            options = {"size": size, "device": device, "layers": layers, "head": kind == "Flux2Klein"}
            language_model(model, tokenizer, encoder, seed, **options)  # type: ignore[arg-type]
        config = transformers.AutoConfig.from_pretrained(model)
        widths[encoder] = config.get_text_config().hidden_size
        settings = json.loads((tokenizer / "tokenizer_config.json").read_text())
        index[model.name] = ["transformers", config.architectures[0]]
        is_fast = kind in _NAME_FAST and not encoder.startswith(("clip", "byt5"))
        named = settings.get("processor_class", settings["tokenizer_class"] + "Fast" * is_fast)
        index[tokenizer.name] = ["transformers", named]

    main = [width for encoder, width in widths.items() if not encoder.startswith(("clip", "byt5"))]
    denoiser = parts.config | {parts.text_width: sum(main or widths.values()) * (3 if "Flux2" in kind else 1)}
    if main and "clip" in widths:
        denoiser["pooled_projection_dim"] = widths["clip"]
    name = "unet" if parts.denoiser.startswith("UNet") else "transformer"
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = getattr(diffusers, parts.denoiser)(**denoiser)
        for weight in network.parameters():  # some start uninitialised, or as zeros that hide the prompt
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=0.2)
    _save(network, folder / name)
    schedule = {"clip_sample": False, "steps_offset": 1} if "DDIM" in parts.scheduler else {}
    _save(getattr(diffusers, parts.scheduler)(**schedule), folder / "scheduler")
    vae = json.loads(
        (stand_ins.vae(folder / "vae", parts.vae, seed, **parts.vae_config) / "config.json").read_text()
    )
    classes = {name: parts.denoiser, "scheduler": parts.scheduler, "vae": vae["_class_name"]}
    index |= {part: ["diffusers", class_name] for part, class_name in classes.items()}
    _image_side(folder, parts.entries, seed)
    if kind.startswith("HunyuanVideo15"):
        _save(diffusers.ClassifierFreeGuidance(guidance_scale=1.0), folder / "guider")
        index["guider"] = ["diffusers", "ClassifierFreeGuidance"]
    if kind == "StableDiffusion":
        index |= {"safety_checker": [None, None], "feature_extractor": [None, None]}
        index["requires_safety_checker"] = False
    (folder / "model_index.json").write_text(json.dumps(index, indent=1))
    shutil.copy(folder / "vae" / "STAND_IN.txt", folder)
    return folder


def language_model(
    model: Path,
    tokenizer: Path,
    model_type: str = "qwen3",
    seed: int = 0,
    *,
    size: str = "tiny",
    device: str = "cpu",
    layers: int | None = None,
    head: bool = False,
) -> None:
    """Write a decoder, and a tokenizer that has a token for each of WORDS. With `head`, it can generate."""
    width, depth, heads, key_heads, head_width, inner = _LANGUAGE_SHAPES[size]
    tokens = _tokenizer(tokenizer, model_type)
    text: dict[str, Any] = {
        "hidden_size": width,
        "num_hidden_layers": layers or depth,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_width,
        "intermediate_size": inner,
        "vocab_size": 151936 if size == "real" else tokens,
        "initializer_range": 0.2 if size == "tiny" else 0.02,  # else a narrow model ignores its context
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    }
    vision = {"hidden_size": 8, "intermediate_size": 8}
    if model_type.startswith(("qwen2_5_vl", "qwen3_vl")):
        text["rope_scaling"] = {"rope_type": "default", "mrope_section": [head_width // n for n in (4, 8, 8)]}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": width}
    elif model_type == "mistral3":
        text["model_type"] = "mistral"
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    sees = model_type in ("qwen2_5_vl", "qwen3_vl", "mistral3")
    entries = {"text_config": text, "vision_config": vision} if sees else text
    plain = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    builder = transformers.AutoModelForImageTextToText if sees else plain
    dtype = torch.bfloat16 if size == "real" else torch.float32
    with torch.random.fork_rng([] if device == "cpu" else None), torch.device(device):
        torch.manual_seed(seed)
        network = builder.from_config(transformers.AutoConfig.for_model(model_type, **entries), dtype=dtype)
        embeddings = network.get_input_embeddings().weight.data
        embeddings[0] = embeddings[1].flip(0)  # The padding token starts as zeros, and so would its rows.
    _save(network, model, max_shard_size="2GB")


def _image_side(folder: Path, index: Mapping[str, Any], seed: int) -> None:
    """Write the image encoder or the processor that the index names, if it names one."""
    if encoder := index.get("image_encoder", [None, None])[1]:
        cls, part = (
            getattr(transformers, encoder),
            "image_processor" if "CLIP" in encoder else "feature_extractor",
        )
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            _save(cls(cls.config_class(image_size=28, patch_size=14, **shape)), folder / "image_encoder")
        processor = getattr(transformers, index[part][1])
        _save(processor(size={"height": 28, "width": 28}, do_center_crop=False), folder / part)
    if "processor" in index:
        shutil.copytree(folder / "tokenizer", folder / "processor", dirs_exist_ok=True)
        _save(transformers.Qwen2VLImageProcessor(), folder / "processor")
        _save(transformers.Qwen2VLVideoProcessor(), folder / "processor")
        config = transformers.AutoConfig.from_pretrained(folder / "text_encoder")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
        config.image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
        _save(config, folder / "text_encoder")


def _tokenizer(folder: Path, model_type: str) -> int:
    """Returns the size of the vocabulary."""
    template = _template(model_type)
    if model_type.startswith("gemma"):
        return _stand_in_tokenizers.gemma(folder, [*stand_ins.WORDS, *re.findall("[A-Za-z]+", template)])
    tokens = _stand_in_tokenizers.byte_level(folder, model_type, [" ".join(["", *stand_ins.WORDS]), template])
    if model_type == "mistral3":
        _save(transformers.PixtralImageProcessor(), folder)
    elif model_type == "qwen3_vl":
        _save(transformers.Qwen2VLImageProcessor(), folder)
        _save(transformers.Qwen3VLVideoProcessor(), folder)
    return tokens


def _template(model_type: str) -> str:
    """What pipelines put around a caption. With a token for each word, it has about its real length."""
    from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
    from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

    def default(method: Any, name: str) -> Any:
        return inspect.signature(method).parameters[name].default

    templates = {
        "gemma2": " ".join(default(diffusers.SanaPipeline.__call__, "complex_human_instruction")),
        "llama": DEFAULT_PROMPT_TEMPLATE["template"],
        "mistral3": SYSTEM_MESSAGE,
        "qwen2_5_vl": default(diffusers.HunyuanImagePipeline._get_qwen_prompt_embeds, "template"),
        "qwen2_5_vl_text": default(
            diffusers.HunyuanVideo15Pipeline._get_mllm_prompt_embeds, "system_message"
        ),
    }
    return f"{templates.get(model_type, '')}\nsystem\nuser\nassistant"


def _byt5(model: Path, tokenizer: Path, seed: int) -> None:
    shape = {"d_model": 24, "d_kv": 8, "num_heads": 2, "d_ff": 32, "num_layers": 2, "vocab_size": 384}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        config = transformers.T5Config(feed_forward_proj="gated-gelu", **shape)
        _save(transformers.T5EncoderModel(config), model)
    _save(transformers.ByT5Tokenizer(), tokenizer)


def _clip(model: Path, tokenizer: Path, kind: str, second: bool, seed: int, size: str, device: str) -> None:
    """Pyramid Flow's CLIPs are FLUX's and SD3's."""
    model.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=model.parent) as scratch:
        name = "pyramid_flux" if kind == "clip" else "pyramid_mmdit"
        clips = stand_ins.pyramid(scratch, name, scratch, seed, size=size, device=device)
        for part, target in (("text_encoder", model), ("tokenizer", tokenizer)):
            shutil.copytree(clips / (f"{part}_2" if second else part), target, dirs_exist_ok=True)


def _t5(model: Path, tokenizer: Path, kind: str, seed: int, size: str, device: str, wide: bool) -> None:
    stand_ins.t5(model, kind, seed, size=size, device=device)
    tokenizer.mkdir(exist_ok=True)
    for file in model.glob("*token*.json"):
        file.replace(tokenizer / file.name)
    if wide:  # SD3 pads its two CLIPs' rows to T5's width
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            _save(
                transformers.T5EncoderModel(transformers.T5Config.from_pretrained(model, d_model=96)), model
            )


def _save(part: Any, folder: Path, **options: Any) -> None:
    with contextlib.redirect_stderr(io.StringIO()):  # the libraries draw a progress bar
        part.save_pretrained(folder, **options)
