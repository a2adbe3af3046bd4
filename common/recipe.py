"""What a script hands to the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from .items import Item, Sample, Source, Tensors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .devices import Compute
    from .layouts import Files
    from .models import ModelFiles

Encode: TypeAlias = Callable[[Tensors], Tensors]
"""From stacked samples, on the host, to their features, on the device and in the type to store.

An item fails if a floating-point result holds NaN or Inf, whether the layout stores it or not.
"""


class Cached(NamedTuple):
    """A finished item, for a preview."""

    item: Item
    data: bytes  # its input file
    sample: Sample
    stored: Tensors  # read back from the disk
    caption: str = ""  # of a sample in a shard


@dataclass(frozen=True, kw_only=True)
class Recipe:
    source: Source
    prepare: Callable[[Item, bytes], Sample]  # runs in workers, on an item and the bytes of its file
    load: Callable[[Compute], Encode]  # called only if there is work, and again for a float32 retry
    layout: Files
    settings: Mapping[str, Any]  # every choice that changes the values
    models: Mapping[str, ModelFiles]  # by role; the record holds their fingerprints

    gpu_dtype: Literal["fp32", "fp16", "bf16"] = "fp16"
    batch_values: int = 32 * 3 * 512 * 512  # input values in a batch on a large GPU; less elsewhere
    feature_bytes: int = 0  # about one item's on disk: it sizes the writers' memory, and warns of a full disk
    sample_bytes: int = 0  # the largest sample's, if that is megabytes: it sizes the decoders' memory
    disk_advice: str = ""  # this script's flags that store less, for when the disk is the limit
    input_advice: str = ""  # and those that decode faster, for when input is the limit
    tolerance: float = 0.02  # relative error within which an original script's output agrees
    order: Callable[[Item], int] | None = None  # work in this order, to bring similar items together
    extras: Sequence[Item] = ()  # items outside the list: the first job makes them, whatever --limit says
    needs_captions: bool = False  # A run stops if every item's text is blank.
    gap_warning: str = ""  # what a failed item means for this cache's trainer
    get_ready: Callable[[], object] = lambda: None  # loads what `prepare` needs, before workers are forked
    # Raises UsageError if the model cannot fit. A new cache asks before the weights are fetched.
    require_room: Callable[[Compute], None] = lambda compute: None
    preview: Callable[[Iterator[Cached], Compute], Figure] | None = None
