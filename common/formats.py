"""Convert tensors to .pt, .npy, .npz, .png and .safetensors files, and back. Only tensors are unpickled."""

from __future__ import annotations

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    import torch

    from .items import Tensors


def pt(tensors: Tensors) -> bytes:
    import torch

    # torch.save stores all the memory behind a view, which here would be the whole batch.
    own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return _written(partial(torch.save, own))


def npy(array: torch.Tensor | np.ndarray) -> bytes:
    return _written(partial(np.save, arr=_plain(array), allow_pickle=False))


def npz(arrays: Mapping[str, torch.Tensor | np.ndarray], *, compress: bool = False) -> bytes:
    save = np.savez_compressed if compress else np.savez
    return _written(partial(save, **{name: _plain(array) for name, array in arrays.items()}))  # type: ignore


def png(pixels: torch.Tensor | np.ndarray) -> bytes:
    """Store uint8 (H, W, 3) without compression, which is quickest to write and to read."""
    return _written(partial(Image.fromarray(_plain(pixels)).save, format="PNG", compress_level=0))


def safetensors(tensors: Tensors, metadata: Mapping[str, object]) -> bytes:
    """The library writes metadata in a random order. Here, equal content gives equal bytes."""
    from safetensors.torch import save

    data = save({name: tensor.contiguous() for name, tensor in tensors.items()})
    end = 8 + int.from_bytes(data[:8], "little")
    texts = {name: str(value) for name, value in metadata.items()}
    header = json.dumps({"__metadata__": texts} | json.loads(data[8:end])).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data[end:]


def with_comment(data: bytes, fingerprints: dict[str, str]) -> bytes:
    """Note the models in the comment of a .pt or a .npz, which are zips. Their readers ignore a comment."""
    if zipfile.is_zipfile(buffer := io.BytesIO(data)):
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.comment = json.dumps({"made_from": fingerprints}).encode()
    return buffer.getvalue()


def load(data: bytes) -> Tensors:
    """Read any of those formats, or safetensors, by its content. A single array gets the name "array"."""
    import torch
    from safetensors.torch import load as load_safetensors

    buffer = io.BytesIO(data)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return {"array": torch.from_numpy(np.load(buffer, allow_pickle=False))}
    if data.startswith(b"\x89PNG"):
        Image.open(io.BytesIO(data), formats=["PNG"]).verify()  # Decoding does not verify the checksums.
        return {"array": torch.from_numpy(np.array(Image.open(buffer, formats=["PNG"])))}
    if data[8:10] == b'{"':  # safetensors starts with the length of its JSON header, and then that header.
        return load_safetensors(data)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        is_npz = all(name.endswith(".npy") for name in archive.namelist())
        if not is_npz and (damaged := archive.testzip()):  # torch.load does not verify the checksums.
            raise ValueError(f"{damaged} does not match its checksum")
    if is_npz:
        return {name: torch.from_numpy(array) for name, array in np.load(buffer, allow_pickle=False).items()}
    return dict(torch.load(buffer, map_location="cpu", weights_only=True))


def shapes(data: bytes) -> dict[str, str]:
    """Each array's type and shape, without torch. A single array has no name. Other content gives none."""
    buffer = io.BytesIO(data)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        found = {"": np.load(buffer, allow_pickle=False)}
    elif data.startswith(b"\x89HDF"):
        import h5py

        found = dict(h5py.File(buffer))
    elif data[8:10] == b'{"':
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return {
            name: f"{each['dtype']} {tuple(each['shape'])}"
            for name, each in header.items()
            if "dtype" in each
        }
    elif not zipfile.is_zipfile(buffer):
        return {}
    elif pickles := [name for name in zipfile.ZipFile(buffer).namelist() if name.endswith("/data.pkl")]:
        return dict(_ShapesOnly(zipfile.ZipFile(buffer).open(pickles[0])).load())
    else:
        found = dict(np.load(io.BytesIO(data), allow_pickle=False))
    return {name: f"{array.dtype} {array.shape}" for name, array in found.items()}


class _ShapesOnly(pickle.Unpickler):
    """Reads a .pt as the descriptions of its tensors. It imports and runs nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda dtype, _offset, shape, *_: f"{dtype} {shape}"
        return dict if name == "OrderedDict" else name.removesuffix("Storage").lower()

    def persistent_load(self, storage: Any) -> str:
        return {"half": "float16", "float": "float32", "long": "int64", "short": "int16"}.get(
            storage[1], storage[1]
        )


def _written(save: Callable[[io.BytesIO], object]) -> bytes:
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def _plain(array: torch.Tensor | np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.numpy())
