"""A diffusers trainer's recipe: bf16, `encode_prompt` on batches of 4, and a file for each caption."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerFast

from .plan import Plan, run


@torch.no_grad()
def extract(plan: Plan) -> None:
    name = json.loads(Path(plan.model, "model_index.json").read_text())["_class_name"]
    pipeline = getattr(diffusers, name).from_pretrained(
        plan.model, transformer=None, vae=None, scheduler=None, torch_dtype=plan.compute_type(torch.bfloat16)
    )
    pipeline.to(plan.device)
    encode = {"FluxPipeline": _flux, "ZImagePipeline": _z_image}.get(name, _flux2)
    if name == "Flux2Pipeline":  # transformers 5 would give other tokens than the published ones
        folder = Path(plan.model, "tokenizer")
        pipeline.tokenizer.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")

    rows = [json.loads(line) for line in Path(plan.data).read_text().splitlines()]
    for batch in plan.loader(rows, batch_size=4, workers=1):
        features = encode(pipeline, list(batch["text"]), torch.device(plan.device))
        for row, name in enumerate(batch["text_fea"]):
            path = Path(plan.output, name).with_suffix(".prompt.safetensors")
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file({key: value[row].cpu() for key, value in features.items()}, path)


def _flux(pipeline: Any, captions: list[str], device: torch.device) -> dict[str, Any]:
    embeds, pooled, _ = pipeline.encode_prompt(captions, device=device)
    return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}


def _flux2(pipeline: Any, captions: list[str], device: torch.device) -> dict[str, Any]:
    return {"prompt_embeds": pipeline.encode_prompt(captions, device=device)[0]}


def _z_image(pipeline: Any, captions: list[str], device: torch.device) -> dict[str, Any]:
    embeds, _ = pipeline.encode_prompt(captions, device=device, do_classifier_free_guidance=False)
    return {"prompt_embeds": embeds}


if __name__ == "__main__":
    run(extract)
