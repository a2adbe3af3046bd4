"""An extractor whose model costs nothing, so that all it takes is the loop's: each image's mean colour."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import torch  # noqa: F401  (early, or its own memory would hide the peak of the listing)
from typer import Option

import common
from common.devices import Compute
from common.items import Item
from common.recipe import Encode

from ._processes import peak_memory


def main(
    *,
    data_path: Annotated[Path, Option()],
    output: Annotated[Path, Option()],
    options: common.options.Options,
) -> None:
    images = common.folders.image_folder(data_path)
    items = timed(image._replace(key=f"{image.key}.npy") for image in images)
    recipe = common.recipe.Recipe(
        source=common.items.Source(items, inputs=[data_path]),
        prepare=common.images.Decoder(common.options.ImageOptions()).prepare(lambda image: image),
        load=load,
        layout=common.layouts.Files(output, "colour", lambda _, feature: common.formats.npy(feature["mean"])),
        settings={},
        models={},
    )
    common.loop.run(recipe, options)
    print(f"Peak memory: {peak_memory()}")


def timed(items: Iterable[Item]) -> Iterator[Item]:
    """The time includes what the loop does to keep each item."""
    started = time.perf_counter()
    yield from items
    print(f"Listing seconds: {time.perf_counter() - started:.3f}")


def load(compute: Compute) -> Encode:
    print("Model loaded.")
    return lambda batch: {"mean": compute.pixels(batch["pixels"]).mean(dim=(2, 3))}


if __name__ == "__main__":
    common.cli.app(main)()
