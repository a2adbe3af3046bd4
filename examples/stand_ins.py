"""Write models with the real classes and random weights, for the demo, the tests and the benchmarks.

Each function needs no network, gives the same weights for the same seed, leaves a STAND_IN.txt with
the model and returns its path. Features made with these models mean nothing.
"""

import contextlib
import io
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import _stand_in_tokenizers

# Each of these is one token for the T5 stand-ins, so a caption of n words has n + 1 tokens.
WORDS = """
    a an the of on in with and at by near under over beside behind from photo picture painting portrait view
    cat dog bird horse fish astronaut woman man child rocket boat train car bicycle cup coffee table chair
    window door house street bridge tower tree flower grass field mountain river sea beach sky cloud sun moon
    red green blue yellow orange white black grey small large old young bright dark wooden quiet
    sits stands runs flies looks holds sleeps smiles morning evening night winter summer light shadow
""".split()  # noqa: SIM905

_KL_LATENTS: dict[str, dict[str, Any]] = {
    "sd": {"latent_channels": 4, "scaling_factor": 0.18215},
    "sdxl": {"latent_channels": 4, "scaling_factor": 0.13025},
    "flux": {
        "latent_channels": 16,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    },
    "flux2": {"latent_channels": 32},
}
_WAN_22 = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [channel / 100 - 0.2 for channel in range(48)],
    "latents_std": [channel / 50 + 0.5 for channel in range(48)],
}
_HUNYUAN_IMAGE = {
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 64,
    "block_out_channels": [128, 256, 512, 512, 1024, 1024],
    "layers_per_block": 2,
    "spatial_compression_ratio": 32,
    "sample_size": 384,
    "scaling_factor": 0.75289,
}
_TINY_WAN = {"base_dim": 8, "num_res_blocks": 1}
_TINY_3D = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 4, "latent_channels": 4}
_TINY_LTX = {
    "block_out_channels": [8] * 4,
    "decoder_block_out_channels": [8] * 4,
    "layers_per_block": [1] * 5,
    "decoder_layers_per_block": [1] * 5,
    "latent_channels": 8,
}
# The class, the published model's settings that differ from the defaults, and the tiny model's settings.
_OTHERS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "qwen": ("AutoencoderKLQwenImage", {}, _TINY_WAN),
    "wan": ("AutoencoderKLWan", {}, _TINY_WAN),
    "wan2.2": ("AutoencoderKLWan", _WAN_22, _TINY_WAN | {"decoder_base_dim": 8}),
    "hunyuan": ("AutoencoderKLHunyuanVideo", {}, _TINY_3D),
    "cogvideox": ("AutoencoderKLCogVideoX", {}, _TINY_3D),
    "ltx": ("AutoencoderKLLTXVideo", {}, _TINY_LTX),
    "ltx2": (
        "AutoencoderKLLTX2Video",
        {"decoder_causal": False, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8},
        _TINY_LTX | {"decoder_block_out_channels": [16, 32, 64], "decoder_layers_per_block": [1] * 4},
    ),
    "hunyuan1.5": (
        "AutoencoderKLHunyuanVideo15",
        {},
        {"block_out_channels": [16] * 5, "layers_per_block": 1, "latent_channels": 4},
    ),
    "hunyuan-image": (
        "AutoencoderKLHunyuanImage",
        _HUNYUAN_IMAGE,
        {"block_out_channels": [32] * 6, "layers_per_block": 1, "latent_channels": 4},
    ),
    "qwen2.1": ("AutoencoderKLQwenImage21", {}, _TINY_WAN | {"decoder_base_dim": 8}),
}
_T5_SHAPES = {
    "tiny": {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 64, "num_layers": 2, "vocab_size": 256},
    "small": {"d_model": 512, "d_kv": 64, "num_heads": 6, "d_ff": 1024, "num_layers": 8, "vocab_size": 32128},
    "real": {
        "d_model": 4096,
        "d_kv": 64,
        "num_heads": 64,
        "d_ff": 10240,
        "num_layers": 24,
        "vocab_size": 32128,
    },
}
_CLIP_SHAPES = {  # width, layers, heads, activation
    "tiny": (32, 2, 4, "quick_gelu"),
    "tiny-G": (48, 2, 4, "gelu"),
    "L": (768, 12, 12, "quick_gelu"),
    "H": (1024, 23, 16, "gelu"),
    "G": (1280, 32, 20, "gelu"),
}


def vae(
    folder: str | Path,
    kind: str = "sd",
    seed: int = 0,
    *,
    size: str = "tiny",
    device: str = "cpu",
    **config: Any,
) -> Path:
    """An autoencoder of kind sd, sdxl, flux, flux2, dc, qwen, qwen2.1 or hunyuan-image for images, or of kind
    wan, wan2.2, hunyuan, hunyuan1.5, cogvideox, ltx or ltx2 for videos.

    The tiny ones downscale as the published ones do, but dc by 8. `config` overrides entries of the
    diffusers config, such as base_dim for Wan's width.
    """
    import diffusers

    name, settings = _autoencoder(kind, _is_real(size))
    with _seeded(seed, device):
        model = getattr(diffusers, name)(**settings | config)
        if kind == "flux2":  # fresh statistics would scale by 1 and shift by 0
            model.bn.running_mean.normal_(0, 0.2)
            model.bn.running_var.uniform_(2, 4)
        elif kind.startswith("ltx"):
            model.latents_mean.normal_(0, 0.2)
            model.latents_std.uniform_(0.5, 2)
    _save(model, Path(folder))
    return _mark(Path(folder))


def vae_config(folder: str | Path, kind: str) -> Path:
    """The published settings of a kind of `vae`, beside a file without weights. It suits the meta device."""
    import diffusers
    import safetensors.torch

    name, settings = _autoencoder(kind, real=True)
    with torch.device("meta"):
        getattr(diffusers, name)(**settings).save_config(folder)
    safetensors.torch.save_file({"none": torch.zeros(1)}, Path(folder, "diffusion_pytorch_model.safetensors"))
    return _mark(Path(folder))


def llamagen(file: str | Path, vq_model: str = "VQ-16", seed: int = 0) -> Path:
    """A checkpoint with the names and shapes of LlamaGen's VQ-16 or VQ-8 tokenizer."""
    shapes = json.loads(Path(__file__).with_name("llamagen_shapes.json").read_text())[vq_model]
    tensors = {name: _llamagen_tensor(name, shape, seed) for name, shape in shapes.items()}
    _mark(Path(file).parent)
    torch.save({"model": tensors}, file)
    return Path(file)


def stable_diffusion(folder: str | Path, seed: int = 0, *, size: str = "tiny", device: str = "cpu") -> Path:
    """A pipeline with the block structure of SD 2.1-base, and at size real its shape too."""
    from diffusers import PNDMScheduler

    folder, real = Path(folder), _is_real(size)
    vae(folder / "vae", "sd", seed, size=size, device=device)
    with _seeded(seed, device):
        _save(_unet(real), folder / "unet")
        _save(_clip("H" if real else "tiny", projection=False), folder / "text_encoder")
    _write_clip_tokenizer(folder / "tokenizer", pad_token="!")
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    _save(PNDMScheduler(**betas, skip_prk_steps=True, steps_offset=1), folder / "scheduler")
    index = {
        "_class_name": "StableDiffusionPipeline",
        "vae": ["diffusers", "AutoencoderKL"],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "scheduler": ["diffusers", "PNDMScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "safety_checker": [None, None],
        "feature_extractor": [None, None],
        "requires_safety_checker": False,
    }
    _write_json(folder / "model_index.json", index)
    return _mark(folder)


def t5(
    folder: str | Path, kind: str = "t5", seed: int = 0, *, size: str = "tiny", device: str = "cpu"
) -> Path:
    """A t5 or umt5 encoder and its tokenizer. Size small is flan-t5-small's shape, and real is T5-XXL's."""
    from transformers import AutoConfig, AutoModelForTextEncoding

    config = AutoConfig.for_model(kind, feed_forward_proj="gated-gelu", **_T5_SHAPES[size])
    dtype = torch.bfloat16 if size == "real" else torch.float32
    with _seeded(seed, device):
        model = AutoModelForTextEncoding.from_config(config, dtype=dtype)
    _save(model, Path(folder), max_shard_size="2GB")  # the host holds one shard at a time
    _stand_in_tokenizers.t5(Path(folder), kind, WORDS)
    return _mark(Path(folder))


_write_t5 = t5  # in pyramid(), the argument t5 hides this function


def pyramid(
    folder: str | Path,
    model_name: str = "pyramid_flux",
    t5: str | Path | None = None,
    seed: int = 0,
    *,
    size: str = "tiny",
    device: str = "cpu",
) -> Path:
    """Pyramid Flow's text encoders. `t5`, a folder with a T5 and its tokenizer, is linked in if given."""
    folder = Path(folder)
    shapes = ["L", "G"] if size == "real" else ["tiny", "tiny-G"]
    shapes = {"pyramid_flux": shapes[:1], "pyramid_mmdit": shapes}[model_name]
    with _seeded(seed, device):
        for suffix, pad_token, shape in zip(["", "_2"], ["<|endoftext|>", "!"], shapes, strict=False):
            _save(_clip(shape, projection=model_name == "pyramid_mmdit"), folder / f"text_encoder{suffix}")
            _write_clip_tokenizer(folder / f"tokenizer{suffix}", pad_token)
    if t5 is None:
        _write_t5(folder / "t5", seed=seed, size=size, device=device)
    for part in ("text_encoder", "tokenizer"):
        link = folder / f"{part}_{len(shapes) + 1}"
        link.unlink(missing_ok=True)
        link.symlink_to("t5" if t5 is None else Path(t5).absolute(), target_is_directory=True)
    _write_json(folder / "model_index.json", {"_class_name": "PyramidDiTForVideoGeneration"})
    return _mark(folder)


def _autoencoder(kind: str, real: bool) -> tuple[str, dict[str, Any]]:
    """The class's name and its config."""
    if kind in _KL_LATENTS:
        return "AutoencoderKLFlux2" if kind == "flux2" else "AutoencoderKL", _kl(real) | _KL_LATENTS[kind]
    if kind == "dc":
        return "AutoencoderDC", _dc(real)
    name, published, tiny = _OTHERS[kind]
    return name, published if real else published | tiny


def _kl(real: bool) -> dict[str, Any]:
    return {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": [128, 256, 512, 512] if real else [16, 16, 32, 32],
        "layers_per_block": 2 if real else 1,
        "norm_num_groups": 32 if real else 4,
        "sample_size": 512,
    }


def _dc(real: bool) -> dict[str, Any]:
    widths = [128, 256, 512, 512, 1024, 1024] if real else [16, 16, 32, 32]
    plain, attending = 3, len(widths) - 3
    both_sides = {
        "block_out_channels": widths,
        "block_types": ["ResBlock"] * plain + ["EfficientViTBlock"] * attending,
        "qkv_multiscales": [[]] * plain + [[5]] * attending,
    }
    return {
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in both_sides.items()},
        "encoder_layers_per_block": [2, 2, 2, 3, 3, 3] if real else [1] * 4,
        "decoder_layers_per_block": [3] * 6 if real else [1] * 4,
        "latent_channels": 32 if real else 8,
        "attention_head_dim": 32 if real else 8,
        "downsample_block_type": "Conv",
        "upsample_block_type": "interpolate",
        "scaling_factor": 0.41407,
    }


def _unet(real: bool) -> Any:
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        sample_size=64,
        block_out_channels=[320, 640, 1280, 1280] if real else [32, 32, 64, 64],
        attention_head_dim=[5, 10, 20, 20] if real else [2, 2, 4, 4],  # despite its name, the number of heads
        cross_attention_dim=1024 if real else 32,
        norm_num_groups=32 if real else 8,
        use_linear_projection=True,
    )
    for name, weight in unet.named_parameters():
        if name.endswith(("attn1.to_q.weight", "attn1.to_k.weight")):
            weight.mul_(3)  # freshly drawn weights attend almost uniformly
    return unet


def _clip(shape: str, projection: bool) -> Any:
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    width, layers, heads, activation = _CLIP_SHAPES[shape]
    vocabulary, _ = _clip_vocabulary()
    config = CLIPTextConfig(
        vocab_size=len(vocabulary) if shape.startswith("tiny") else 49408,
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        hidden_act=activation,
        bos_token_id=0,
        eos_token_id=2,  # wrong, as published: the model then pools at the highest token
    )
    return (CLIPTextModelWithProjection if projection else CLIPTextModel)(config)


def _clip_vocabulary() -> tuple[dict[str, int], list[str]]:
    """Every byte, and merges that join the letters of WORDS from the right."""
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    pairs = [(word[i], f"{word[i + 1 :]}</w>") for word in WORDS for i in reversed(range(len(word) - 1))]
    pairs = list(dict.fromkeys(pairs))
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *("".join(pair) for pair in pairs)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    return {token: index for index, token in enumerate(tokens)}, [" ".join(pair) for pair in pairs]


def _write_clip_tokenizer(folder: Path, pad_token: str) -> None:
    """In the form that the published pipelines have."""
    vocabulary, merges = _clip_vocabulary()
    _write_json(folder / "vocab.json", vocabulary)
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    settings = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "pad_token": pad_token}
    _write_json(folder / "tokenizer_config.json", settings)


def _llamagen_tensor(name: str, shape: list[int], seed: int) -> torch.Tensor:
    """Random weights seeded by `name`, from a generator that is the same in every release of numpy."""
    values = np.random.RandomState(zlib.crc32(f"{seed}:{name}".encode())).standard_normal(shape)
    if name.endswith(("bias", "codebook_used")):
        values *= 0.05 if name.endswith("bias") else 0
    elif values.ndim == 1:  # a norm's gain
        values = 1 + 0.1 * values
    elif values.ndim == 4:  # a convolution
        values /= math.sqrt(math.prod(shape[1:]))
    return torch.from_numpy(values).float()


def _is_real(size: str) -> bool:
    return {"tiny": False, "real": True}[size]


@contextlib.contextmanager
def _seeded(seed: int, device: str) -> Iterator[None]:
    """Build models on the device, and leave the caller's random numbers as they were."""
    gpus = range(torch.cuda.device_count()) if torch.device(device).type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.device(device), torch.no_grad():
        torch.manual_seed(seed)
        yield


def _save(model: Any, folder: Path, **options: Any) -> None:
    with contextlib.redirect_stderr(io.StringIO()):  # the libraries draw a progress bar
        model.save_pretrained(folder, **options)


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1))


def _mark(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "STAND_IN.txt").write_text("These weights are random. Features made with them mean nothing.\n")
    return folder
