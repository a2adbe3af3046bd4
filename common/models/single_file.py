"""Load an autoencoder from one file: find its tensors, rename them for diffusers, and infer its config."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import libraries
from ..errors import UsageError, cause_of
from . import checkpoints, finding
from .finding import ModelFiles

_PREFIXES = ("first_stage_model.", "vae.", "")  # A whole pipeline's checkpoint has one of the first two.
# These start the model's own tensors, unlike a loss or an EMA copy. The last two are Qwen-Image's.
_PARTS = ("encoder.", "decoder.", "bn.", "latents_", "quant_conv.", "post_quant_conv.", "conv1.", "conv2.")
_NORM_GROUPS = 32  # The weights do not show this number, and Latent Diffusion always uses 32.
_KL_NAMES = [
    # Latent Diffusion and ComfyUI
    (r"^encoder\.down\.", "encoder.down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    # FLUX.2
    (r"^..coder\.((post_)?quant_conv\.)", r"\1"),
    # early diffusers
    (r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.", r".to_\1\2\3."),
    (r"\.proj_attn\.", ".to_out.0."),
]
# Wan 2.1 and Qwen-Image share this architecture and these statistics, which their files do not hold.
_WAN = {
    "_class_name": "AutoencoderKLWan", "z_dim": 16, "dim_mult": [1, 2, 4, 4],
    "temperal_downsample": [False, True, True],
    "latents_mean": [-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
                     0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921],
    "latents_std": [2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
                    3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916],
}  # fmt: skip
GIVE_CONFIG = "Give --vae-config: the model's diffusers config.json, or its folder or hub id."


def locate(source: str | Path, config: str | Path | None, revision: str | None) -> ModelFiles:
    """Find the file and its config: the given config, else a config.json beside the file, else none."""
    weights = finding.locate_file(source, revision)
    if config is None:
        found = _config_beside(source, revision)
    elif os.path.isfile(found := Path(os.path.expanduser(config))):
        if found.suffix != ".json":
            raise UsageError(f"{config} is not a .json file. {GIVE_CONFIG}")
    elif found.suffix == ".json":
        raise UsageError(f"{config} does not exist. {GIVE_CONFIG}")
    else:
        [found] = finding.locate(config, ("vae", ""), kind="config").files
    return ModelFiles(weights.name, weights.path, (found, weights.path)) if found else weights


def _config_beside(source: str | Path, revision: str | None) -> Path | None:
    found = finding.open_folder(os.path.dirname(source) or ".", revision).fetch_existing(["config.json"])
    # In a folder of mixed models, the config may belong to another model.
    return found[0] if found and b"Autoencoder" in found[0].read_bytes() else None


def architecture(files: ModelFiles) -> dict[str, Any]:
    """Check the file's config against its tensors, and return it. If there is none, infer it from them."""
    tensors = _with_kl_names(_read_autoencoder(files))
    inferred = _config_from_shapes({name: tensor.shape for name, tensor in tensors.items()})
    if len(files.files) == 1:
        if wan := _wan_config(tensors):
            return wan
        if inferred is None or any(width % _NORM_GROUPS for width in inferred["block_out_channels"]):
            raise UsageError(f"The shapes in {files.name} do not tell its architecture. {GIVE_CONFIG}")
        return inferred
    config = files.config
    if inferred and "_class_name" not in config:  # It holds the scale alone, or --stats wrote it.
        return inferred | {"latents_mean": config.get("mean"), "latents_std": config.get("std")} | config
    for key in ("latent_channels", "block_out_channels"):
        if inferred and config.get(key, inferred[key]) != inferred[key]:
            raise _mismatch_error(files, f"{key} is {inferred[key]}, not {config[key]}")
    return config


def load(
    cls: Any, config: dict[str, Any], files: ModelFiles, device: torch.device | str, dtype: torch.dtype
) -> Any:
    """Build the model from the config and load the file's weights. They must fit exactly."""
    from diffusers.loaders import single_file_utils

    libraries.require("diffusers")
    tensors = _read_autoencoder(files)
    try:
        with libraries.quiet("diffusers"), torch.device("meta"):
            model = cls.from_config(config)
        if any(name.startswith("encoder.stages.") for name in tensors):
            tensors = single_file_utils.convert_autoencoder_dc_checkpoint_to_diffusers(tensors)
        elif any(name.startswith("encoder.downsamples.") for name in tensors):  # Qwen-Image has Wan's names.
            tensors = single_file_utils.convert_wan_vae_to_diffusers(tensors)
        elif cls.__name__ in ("AutoencoderKL", "AutoencoderKLFlux2"):
            tensors = _with_kl_names(tensors)
        if "bn.running_mean" in tensors:
            tensors.setdefault("bn.num_batches_tracked", torch.tensor(0))  # Some copies drop this counter.
        return checkpoints.assign_weights(model, tensors, device, dtype)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise _mismatch_error(files, cause_of(error).removeprefix("ValueError: ")) from error


def _mismatch_error(files: ModelFiles, problem: str) -> UsageError:
    config = files.files[0] if len(files.files) > 1 else "the architecture that its shapes suggest"
    return UsageError(f"{files.name} does not fit {config}: {problem}. {GIVE_CONFIG}")


def _read_autoencoder(files: ModelFiles) -> dict[str, torch.Tensor]:
    """Read the autoencoder's own tensors from the file, and remove the prefix of their names."""
    stored = checkpoints.read_tensors(files.path)
    for prefix in _PREFIXES:
        own = {
            name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)
        }
        if any(name.startswith("encoder.") for name in own):
            return {name: tensor for name, tensor in own.items() if name.startswith(_PARTS)}
    raise UsageError(f"{files.name} holds no autoencoder. Give a VAE, or a checkpoint that has one.")


def _with_kl_names(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give the tensors AutoencoderKL's names. Latent Diffusion numbers the decoder's blocks backwards."""
    levels = _count(tensors, r"decoder\.up\.(\d+)\.")
    flips = [(rf"^decoder\.up\.{i}\.", f"decoder.up_blocks.{levels - 1 - i}.") for i in range(levels)]
    return {checkpoints.rename(name, flips + _KL_NAMES): tensor for name, tensor in tensors.items()}


def _config_from_shapes(shapes: dict[str, torch.Size]) -> dict[str, Any] | None:
    """Infer the config of an AutoencoderKL or of FLUX.2, without a scale. Other architectures give None."""
    levels = _count(shapes, r"encoder\.down_blocks\.(\d+)\.resnets\.")

    def block_types(blocks: str, plain: str) -> list[str]:
        """MAR's KL-16 and VA-VAE have attention at their lowest resolution."""
        return ["Attn" * (f"{blocks}.{i}.attentions.0.to_q.weight" in shapes) + plain for i in range(levels)]

    try:
        widths = [shapes[f"encoder.down_blocks.{i}.resnets.0.conv1.weight"][0] for i in range(max(levels, 1))]
        return {
            "_class_name": "AutoencoderKLFlux2" if "bn.running_mean" in shapes else "AutoencoderKL",
            "in_channels": shapes["encoder.conv_in.weight"][1],
            "latent_channels": shapes["decoder.conv_in.weight"][1],
            "block_out_channels": widths,
            "down_block_types": block_types("encoder.down_blocks", "DownEncoderBlock2D"),
            "up_block_types": block_types("decoder.up_blocks", "UpDecoderBlock2D"),
            "layers_per_block": _count(shapes, r"encoder\.down_blocks\.0\.resnets\.(\d+)\."),
            "norm_num_groups": _NORM_GROUPS,
            "mid_block_add_attention": "encoder.mid_block.attentions.0.to_q.weight" in shapes,
            "use_quant_conv": "quant_conv.weight" in shapes,
            "use_post_quant_conv": "post_quant_conv.weight" in shapes,
            "scaling_factor": None,  # The class's default is SD's scale, which may be wrong here.
        }
    except (KeyError, IndexError):
        return None


def _wan_config(tensors: dict[str, torch.Tensor]) -> dict[str, Any] | None:
    """The config of Wan 2.1's or Qwen-Image's autoencoder, under its makers' names or those of diffusers."""
    first = tensors.get("encoder.conv1.weight", tensors.get("encoder.conv_in.weight"))
    last = tensors.get("conv1.weight", tensors.get("quant_conv.weight"))
    if first is None or last is None or first.shape[1:] != (3, 3, 3, 3) or last.shape[:2] != (32, 32):
        return None
    layers = _count(tensors, r"encoder\.down(?:samples|_blocks)\.(\d+)\..*gamma")  # those with a norm
    return _WAN | {"base_dim": len(first), "num_res_blocks": layers // 4} if layers else None


def _count(names: Iterable[str], pattern: str) -> int:
    return len({match[1] for name in names if (match := re.match(pattern, name))})
