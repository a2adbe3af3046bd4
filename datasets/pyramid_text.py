"""Read Pyramid Flow's text features, through the annotation file that they were made from."""

from __future__ import annotations

import glob
import os
from typing import Any

from torch.utils.data import Dataset

from ._files import StrPath, load_pt
from ._json_rows import Row, path_field, read_rows, text_field
from ._packed import Column, PackedRows
from ._record import journal, read_record, require_ready


class PyramidText(Dataset[dict[str, Any]]):
    """An item has `text`, and `prompt_embed`, `prompt_attention_mask` and `pooled_prompt_embed` as stored.

    A relative `text_fea` starts from `root`: the extractor's `--output`, by default the working directory.
    """

    def __init__(
        self, anno_file: StrPath, root: StrPath | None = None, *, allow_partial: bool = False
    ) -> None:
        self.root = os.path.abspath(root or ".")
        self._rows = Column(PackedRows(read_rows(anno_file, _text_and_path)))
        for folder in () if allow_partial else {self.root, os.path.dirname(os.path.abspath(anno_file))}:
            self._require_ready(folder)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        text, path = self._rows[index]
        names = ("prompt_embed", "prompt_attention_mask", "pooled_prompt_embed")
        return {"text": text, **load_pt(os.path.join(self.root, path), *names)}

    def _require_ready(self, folder: str) -> None:
        """Several lists may have their records in one folder. Ours is the one that knows our files."""
        for name in map(os.path.basename, glob.glob(f"{glob.escape(folder)}/.featcache/pyramid*")):
            if read_record(folder, name).get("ready") is False:
                known = {os.path.join(folder, key) for key in journal(folder, name)}
                if any(os.path.normpath(os.path.join(self.root, path)) in known for _, path in self._rows):
                    require_ready(folder, name, allow_partial=False)


def _text_and_path(row: Row) -> tuple[str, str]:
    return text_field(row, "text"), path_field(row, "text_fea")
