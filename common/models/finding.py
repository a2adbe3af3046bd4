"""Find a model's files in a folder, on the hub or in the local hub cache, and download only those needed.

This module imports neither torch nor a model library, so a run with nothing to do stays quick.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from .. import libraries
from ..errors import UsageError, cause_of
from ..messages import log

SAFETENSORS = (".safetensors", ".sft")

_WAIT_SECONDS = 10  # for the hub's first answer; after that, the local hub cache is used

# The first of these files that exists is used. The order of whole and sharded weights is each library's own.
_WEIGHTS = [
    name.format(variant)
    for variant in ("", ".fp16", ".bf16")
    for name in (
        "diffusion_pytorch_model.safetensors.index{}.json",
        "diffusion_pytorch_model{}.safetensors",
        "model{}.safetensors",
        "model.safetensors.index{}.json",
        "diffusion_pytorch_model.bin.index{}.json",
        "diffusion_pytorch_model{}.bin",
        "pytorch_model{}.bin",
        "pytorch_model.bin.index{}.json",
    )
]
# The vocabulary is fetched after the settings, so an interrupted download never looks complete.
_VOCABULARIES = [("tokenizer.json",), ("spiece.model",), ("vocab.json", "merges.txt")]
_TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model that is on this machine's disk."""

    name: str  # for messages
    path: Path  # the folder to give from_pretrained, or the single file
    files: tuple[Path, ...]  # every file that the features depend on, starting with the config if any

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.json, scheduler_config.json or tokenizer_config.json, or else {}."""
        first = self.files[0]
        is_config = first.name.endswith("config.json") or (first.suffix == ".json" and self.path.is_file())
        return _read_json(first) if is_config else {}

    @property
    def stand_in(self) -> bool:
        """Whether a STAND_IN.txt marks these weights as random."""
        parent = (self.path.resolve() if self.path.is_dir() else self.path.absolute()).parent
        is_part = self.path.is_file() or (parent / "model_index.json").exists()
        return (self.path / "STAND_IN.txt").exists() or (is_part and (parent / "STAND_IN.txt").exists())


class NotYetFetched(ModelFiles):
    """A model on the hub of which only the config is here. Reading `path` or `files` fetches the weights."""

    def __init__(self, folder: Folder, names: Sequence[str]) -> None:
        vars(self).update(name=folder.name, _folder=folder, _names=names, _config=folder.fetch(names[:1])[0])

    def __getattr__(self, name: str) -> Any:
        if name not in ("path", "files"):
            raise AttributeError(name)
        vars(self).update(vars(_fetch(self._folder, self._names)))
        return vars(self)[name]

    config = property(lambda self: _read_json(self._config))
    stand_in = False


def locate(
    source: str | Path,
    subfolders: Sequence[str] = ("",),
    *,
    kind: Literal["weights", "tokenizer", "scheduler", "config"] = "weights",
    revision: str | None = None,
    lazy: bool = False,
) -> ModelFiles:
    """Find one part of a model in the first of `subfolders` that holds it, and fetch that part alone.

    `source` is a folder, or `owner/repo` or `owner/repo/subfolder` on the hub. With `lazy`, weights are
    fetched only when they are first used, so that a look at the `config` costs no download.
    """
    top = open_folder(source, revision)
    for subfolder in subfolders:
        folder = top.under(subfolder)
        if names := _needed_files(folder, kind, is_part=bool(subfolder)):
            if lazy and folder.repo and kind == "weights" and folder.existing(names) == names:
                return NotYetFetched(folder, names)
            return _fetch(folder, names)
    places = " or ".join(f"{name}/" if name else "its top folder" for name in subfolders)
    raise UsageError(f"{source} has no {kind} in {places}. {top.advice}")


def locate_file(source: str | Path, revision: str | None = None) -> ModelFiles:
    """Find a single checkpoint: a local file, or `owner/repo/filename` on the hub."""
    path, (folder, name) = os.path.expanduser(source), os.path.split(source)
    if not os.path.isfile(path) and not ("/" in folder and _hub_repository(folder)):
        problem = "is a folder" if os.path.isdir(path) else "does not exist"
        raise UsageError(f"{source} {problem}. Give a checkpoint file, or owner/repo/filename on the hub.")
    files = _fetch(open_folder(folder or ".", revision), [name]).files
    return ModelFiles(str(source), files[0], files)


def is_single_file(source: str | Path) -> bool:
    """Whether the source is a single checkpoint, here or on the hub."""
    path, suffixes = os.path.expanduser(source), (*SAFETENSORS, ".ckpt", ".pt", ".pth", ".bin")
    return os.path.isfile(path) or (path.endswith(suffixes) and not os.path.isdir(path))


def pipeline_index(source: str | Path, revision: str | None = None) -> dict[str, Any]:
    """The content of a diffusers pipeline's model_index.json, or {} for any other model."""
    files = open_folder(source, revision).fetch_existing(["model_index.json"])
    return _read_json(files[0]) if files else {}


def pipeline_class(source: str | Path, revision: str | None = None) -> str:
    """The name of the diffusers pipeline at this path, or "" for any other model."""
    name = str(pipeline_index(source, revision).get("_class_name"))
    return name if name.endswith("Pipeline") else ""


def open_folder(source: str | Path, revision: str | None) -> Folder:
    """Open a model's folder on this machine or, if there is none of that name, on the hub."""
    path = Path(os.path.expanduser(source))
    if repo := _hub_repository(str(source)):
        subfolder = str(source).removeprefix(repo).strip("/")
        return replace(_open_repository(repo, revision).under(subfolder), name=str(source))
    if not str(source) or not os.path.isdir(path):
        problem = "is a file" if os.path.isfile(path) else "does not exist"
        raise UsageError(f"The model {str(source)!r} {problem}. Give its folder, or a hub id as owner/name.")
    if revision is not None:
        raise UsageError(f"--revision pins a model on the hub, but {source} is local. Leave it out.")
    return Folder(str(source), path, "Give a complete model folder, as save_pretrained writes it.")


@dataclass(frozen=True)
class Folder:
    """A model's folder on this machine, or in one commit of a repository on the hub.

    Files are fetched one by one. `snapshot_download` would ask the hub again for each part, and would fetch
    in no fixed order.
    """

    name: str  # for messages
    path: Path  # on the hub, it is relative to the top of the repository
    advice: str  # what to do about a missing file
    repo: str = ""  # empty for a folder on this machine
    revision: str = ""
    commit: str = ""
    listing: frozenset[Path] = frozenset()  # every file in the commit

    def under(self, subfolder: str) -> Folder:
        name = f"{self.name}/{subfolder}" if subfolder else self.name
        return replace(self, name=name, path=self.path / subfolder)

    def existing(self, names: Sequence[str]) -> list[str]:
        if self.repo:
            return [name for name in names if self.path / name in self.listing]
        return [name for name in names if os.path.isfile(self.path / name)]

    def fetch(self, names: Sequence[str]) -> tuple[Path, ...]:
        """Return the local paths of these files. Nothing is downloaded unless all of them exist."""
        if missing := [name for name in names if not self.existing([name])]:
            raise UsageError(f"{self.name} lacks {missing[0]}. {self.advice}")
        return self.fetch_existing(names)

    def fetch_existing(self, names: Sequence[str]) -> tuple[Path, ...]:
        """Return the local paths of those of the files that exist."""
        paths = [self.path / name for name in self.existing(names)]
        return tuple(self._download(path, self.commit) if self.repo else path for path in paths)

    def record_commit(self, name: str) -> None:
        """Make the hub cache note the revision's commit, for offline runs. `name` is any fetched file."""
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.repo, (self.path / name).as_posix(), revision=self.revision)
        if self.commit not in str(cached):
            with contextlib.suppress(UsageError):  # The hub cache may be read-only.
                self._download(self.path / name, self.revision)

    def _download(self, path: Path, revision: str) -> Path:
        """The hub library locks each file, so one rank downloads it while the others wait."""
        from huggingface_hub import hf_hub_download

        try:
            with libraries.quiet("huggingface_hub"):
                return Path(hf_hub_download(self.repo, path.as_posix(), revision=revision))
        except Exception as error:  # Network errors have no common base class across the library's versions.
            raise UsageError(_why_not_fetched(self.repo, self.revision, error, path.as_posix())) from error


def _hub_repository(source: str) -> str:
    """The `owner/repo` or `repo` that the source starts with, or "" if the source is a local path."""
    repo = "/".join(source.rstrip("/").split("/")[:2])
    is_hub_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo, re.ASCII)
    return repo if is_hub_id and not os.path.lexists(repo) else ""


@functools.cache  # so that a pipeline's parts come from one commit, and a silent hub is waited for only once
def _open_repository(repo: str, revision: str | None) -> Folder:
    """Ask the hub which files a model has. If it does not answer, use the local hub cache."""
    from huggingface_hub import HfApi, snapshot_download

    libraries.require("huggingface_hub")
    try:
        with libraries.quiet("huggingface_hub"):
            info = HfApi().model_info(repo, revision=revision, timeout=_WAIT_SECONDS)
        listing = frozenset(Path(file.rfilename) for file in info.siblings or ())
        advice = "Check the model's id and --revision."
        return Folder(repo, Path(), advice, repo, revision or "main", str(info.sha), listing)
    except Exception as error:
        problem = _why_not_fetched(repo, revision or "main", error)
    try:  # With this pattern, the cache need not hold every file of the model.
        snapshot = snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns="*")
    except (OSError, ValueError):
        raise UsageError(problem) from None
    log.info("Taking %s from the local hub cache, as the hub does not serve it now.", repo)
    advice = f"It is not in the local hub cache, whose copy is incomplete. {problem}"
    return Folder(repo, Path(snapshot), advice)


def _why_not_fetched(repo: str, revision: str, error: Exception, name: str = "") -> str:
    from huggingface_hub import constants, errors

    elsewhere = "Run once on a machine that reaches the hub and shares HF_HOME, or give a local path."
    login = "huggingface-cli login" if libraries.is_older("huggingface_hub", "0.34") else "hf auth login"
    what = f"{name} of {repo}" if name else repo
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then run `{login}`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Give --revision a branch, a tag or a commit."
    if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
        return (
            f"{repo} is neither a folder here nor a model on the hub. "
            f"Check the spelling; for a private model, run `{login}`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"Cannot fetch {what} (revision {revision}), as HF_HUB_OFFLINE is set. {elsewhere}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"Cannot store {what} ({cause_of(error)}). Set HF_HOME to a writable folder with room."
    origin = error.__cause__ or error
    response = getattr(origin, "response", None)
    if response is not None and response.status_code in (401, 403):
        reason = getattr(origin, "server_message", None) or f"HTTP status {response.status_code}"
        return f"The hub refuses {what}: {reason.rstrip('.')}. Run `{login}` with a token that may read it."
    cause = cause_of(origin) if response is None else f"HTTP status {response.status_code}"
    return f"Cannot fetch {what} from the hub ({cause}). {elsewhere}"


def _needed_files(folder: Folder, kind: str, *, is_part: bool) -> list[str]:
    """The folder's files of this kind, in the order to fetch them. The list is empty if it has none."""
    if kind in ("config", "scheduler"):
        return folder.existing(["config.json" if kind == "config" else "scheduler_config.json"])
    if kind == "tokenizer":
        vocabulary = next((names for names in _VOCABULARIES if folder.existing(names)), None)
        return [*folder.existing(_TOKENIZER_SETTINGS), *vocabulary] if vocabulary else []
    if weights := folder.existing(_WEIGHTS):
        return ["config.json", weights[0]]
    if is_part and folder.existing(["config.json"]):
        # Report that this part's weights are missing, and do not try another folder.
        return ["config.json", "a file of weights (.safetensors or .bin)"]
    return []


def _fetch(folder: Folder, names: Sequence[str]) -> ModelFiles:
    """Fetch the named files, and the files of weights that an index among them lists."""
    files = folder.fetch(names)
    if files[-1].match("*.index.*json"):
        weight_map = _read_json(files[-1]).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise UsageError(f"{files[-1]} lists no files of weights. Fetch the model again.")
        files += folder.fetch(sorted({str(name) for name in weight_map.values()}))
    for file in files:
        if file.suffix not in (".json", ".txt"):
            _check_complete(file)
    if folder.repo:
        folder.record_commit(names[0])
    return ModelFiles(folder.name, files[0].parent, files)


def _check_complete(path: Path) -> None:
    """Refuse a binary file that is truncated, or is only a Git LFS pointer. Only its ends are read."""
    real = path.resolve()  # In the hub cache, deleting only the link would leave the damaged file.
    advice = f"Delete {real} and fetch it again." if real != path.absolute() else "Fetch it again."
    damaged = UsageError(f"{path} is truncated or damaged. {advice}")
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")
        if path.suffix in SAFETENSORS:
            safe_open(path, "numpy")
        elif not start or (start.startswith(b"PK") and not zipfile.is_zipfile(path)):
            raise damaged
    except SafetensorError as error:
        if "InvalidHeaderDeserialization" in str(error) or "unknown variant" in str(error):
            raise UsageError(
                f"safetensors {libraries.installed('safetensors')} cannot read the header of {path}. "
                "If its tensors are of a new type, run `pip install -U safetensors`. If not, fetch it again."
            ) from error
        raise damaged from error
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({cause_of(error)}). Check its permissions.") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} ({cause_of(error)}). Fetch it again.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a JSON object. Fetch it again.")
    return content
