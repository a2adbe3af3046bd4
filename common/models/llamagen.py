"""Load LlamaGen's image tokenizer, which is a diffusers VQModel with other names for its tensors."""

from typing import Any

import torch

from ..errors import UsageError
from . import ModelFiles, checkpoints

_WIDTHS = {"VQ-16": (128, 128, 256, 256, 512), "VQ-8": (128, 256, 256, 512)}
_CODEBOOK = "quantize.embedding.weight"
_NAMES = [
    (r"^encoder\.conv_blocks\.", "encoder.down_blocks."),
    (r"^decoder\.conv_blocks\.", "decoder.up_blocks."),
    (r"\.res\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.mid\.0\.", ".mid_block.resnets.0."),
    (r"\.mid\.1\.", ".mid_block.attentions.0."),
    (r"\.mid\.2\.", ".mid_block.resnets.1."),
]


def load_tokenizer(
    files: ModelFiles,
    *,
    vq_model: str = "VQ-16",
    codebook_size: int = 16384,
    codebook_embed_dim: int = 8,
    device: torch.device | str,
    dtype: torch.dtype,
) -> Any:
    """Load a VQModel for inference. Its codebook is float32 whatever `dtype` is, and not yet normalised.

    Do not call its `quantize`: LlamaGen L2-normalises the vectors and the codebook before it searches.
    To decode, give normalised entries to `decode(..., force_not_quantize=True)`.
    """

    if vq_model not in _WIDTHS:
        raise UsageError(f"There is no tokenizer {vq_model!r}. Give --vq-model {' or '.join(_WIDTHS)}.")
    stored = checkpoints.read_tensors(files.path)
    stored.pop("quantize.codebook_used", None)  # a statistic from training
    _check_flags(files, stored, (vq_model, codebook_size, codebook_embed_dim))

    with torch.device("meta"):
        model = _build(_WIDTHS[vq_model], codebook_size, codebook_embed_dim)
    tensors = {checkpoints.rename(name, _NAMES): tensor for name, tensor in stored.items()}
    try:
        checkpoints.assign_weights(model, tensors, device, dtype)
    except ValueError as error:
        raise _not_a_tokenizer(files, str(error)) from error
    model.quantize.embedding.weight.data = stored[_CODEBOOK].to(device, torch.float32, copy=True)
    return model


def _build(widths: tuple[int, ...], codebook_size: int, codebook_embed_dim: int) -> Any:
    from diffusers import VQModel

    plain = len(widths) - 1  # Only the coarsest level has attention.
    return VQModel(
        down_block_types=["DownEncoderBlock2D"] * plain + ["AttnDownEncoderBlock2D"],
        up_block_types=["AttnUpDecoderBlock2D"] + ["UpDecoderBlock2D"] * plain,
        block_out_channels=widths,
        layers_per_block=2,
        latent_channels=256,
        num_vq_embeddings=codebook_size,
        vq_embed_dim=codebook_embed_dim,
    )


def _check_flags(files: ModelFiles, stored: dict[str, torch.Tensor], given: tuple[str, int, int]) -> None:
    """If the checkpoint is a tokenizer of another shape, name the flags that fit it."""
    levels = len({name.split(".")[2] for name in stored if name.startswith("encoder.conv_blocks.")})
    vq_model = next((name for name, widths in _WIDTHS.items() if len(widths) == levels), None)
    if vq_model is None or _CODEBOOK not in stored or stored[_CODEBOOK].ndim != 2:
        raise _not_a_tokenizer(files, "it has no VQ-16 or VQ-8 encoder and codebook under the key 'model'")
    found = (vq_model, *stored[_CODEBOOK].shape)
    flags = zip(("--vq-model", "--codebook-size", "--codebook-embed-dim"), found, given, strict=True)
    if fixes := [f"{flag} {right}" for flag, right, value in flags if right != value]:
        raise UsageError(f"{files.name} is a tokenizer of another shape. Give {' '.join(fixes)}.")


def _not_a_tokenizer(files: ModelFiles, problem: str) -> UsageError:
    return UsageError(
        f"{files.name} is not a LlamaGen tokenizer: {problem}. Give --vq-ckpt a file such as vq_ds16_c2i.pt."
    )
