"""Pyramid Flow's recipe: bf16 under autocast, batches of 4 padded to 128 tokens, torch.save in the loop."""

import json
from pathlib import Path

import torch
from transformers import AutoTokenizer, CLIPTextModel, T5EncoderModel

from .plan import Plan, run


@torch.no_grad()
def extract(plan: Plan) -> None:
    dtype = plan.compute_type(torch.bfloat16)
    clip_tokenizer = AutoTokenizer.from_pretrained(f"{plan.model}/tokenizer")
    t5_tokenizer = AutoTokenizer.from_pretrained(f"{plan.model}/tokenizer_2")
    clip = CLIPTextModel.from_pretrained(f"{plan.model}/text_encoder", dtype=dtype).to(plan.device)
    t5 = T5EncoderModel.from_pretrained(f"{plan.model}/text_encoder_2", dtype=dtype).to(plan.device)
    padded = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}

    rows = [json.loads(line) for line in Path(plan.data).read_text().splitlines()]
    for batch in plan.loader(rows, batch_size=4, workers=4, pin=True):
        with torch.autocast(plan.device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            pooled = clip(clip_tokenizer(batch["text"], **padded).input_ids.to(plan.device)).pooler_output
            tokens = t5_tokenizer(batch["text"], max_length=128, **padded).to(plan.device)
            embed = t5(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask).last_hidden_state
        features = {
            "prompt_embed": embed.to(dtype),
            "prompt_attention_mask": tokens.attention_mask,
            "pooled_prompt_embed": pooled.to(dtype),
        }
        for row, name in enumerate(batch["text_fea"]):
            path = Path(plan.output, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save({key: value[row, None].cpu().clone() for key, value in features.items()}, path)


if __name__ == "__main__":
    run(extract)
