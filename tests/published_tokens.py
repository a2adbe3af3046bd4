"""Each tokenizer of a pipeline, as featcache loads it, and captions on which the libraries disagree."""

from common.models import pipeline_index
from common.models.tokenizers import tokenizer_of
from common.pipelines.text_side import TextSide

CAPTIONS = [
    "a red fox runs",
    "the dog’s “red” boat",
    "一只猫 and a cat",
    "a cat 🐈‍⬛ sleeps 🙂",
    "a cat\nruns\r\n\n  near\tthe sea, \n",
    " It's 12345 o'clock &amp; CAFÉ!",
    "",
]
PADDING = {"padding": "max_length", "max_length": 48, "truncation": True}


def loaded(folder):
    side = TextSide(str(folder), pipeline_index(folder), None)
    side.fetch_all_but_weights()
    return {part: tokenizer_of(each) for part, each in side.load_tokenizers().items()}
