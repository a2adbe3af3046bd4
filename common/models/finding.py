"""Find a model's files in a folder, on the hub or in the local hub cache, and download only those needed.

This imports neither torch nor a model library, so a run with nothing to do stays quick.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from .. import libraries
from ..errors import UsageError, cause_of
from ..messages import log
from . import checkpoints

_WAIT_SECONDS = 10  # for the hub's first answer; after that, the local hub cache is used
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)  # owner/repo, or repo

# Best first. Between one file and several, the order is the one that each library uses.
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
_VOCABULARIES = [("tokenizer.json",), ("spiece.model",), ("vocab.json", "merges.txt")]
_TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]


@dataclass(frozen=True)
class ModelFiles:
    """A model that is on this machine's disk."""

    name: str  # for messages
    path: Path  # the folder to give from_pretrained, or the single file
    files: tuple[Path, ...]  # all that the features depend on; the config, if there is one, comes first

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.json, scheduler_config.json or tokenizer_config.json; {} without one."""
        first = self.files[0]
        is_config = first.name.endswith("config.json") or (first.suffix == ".json" and self.path.is_file())
        return _read_json(first) if is_config else {}

    @property
    def stand_in(self) -> bool:
        """Whether a STAND_IN.txt marks these weights as random."""
        parent = (self.path.resolve() if self.path.is_dir() else self.path.absolute()).parent
        shares_mark = self.path.is_file() or (parent / "model_index.json").exists()
        return (self.path / "STAND_IN.txt").exists() or (shares_mark and (parent / "STAND_IN.txt").exists())


class NotYetFetched(ModelFiles):
    """Weights on the hub whose config is here. Reading `path` or `files` fetches them."""

    def __init__(self, name: str, config: Path, fetch: Callable[[], ModelFiles]) -> None:
        vars(self).update(name=name, _config=config, _fetch=functools.cache(fetch))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetch(), name)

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
    top = _open(source, revision)
    for subfolder in subfolders:
        location = top.under(subfolder)
        if names := _needed_files(location, kind, is_part=bool(subfolder)):
            break
    else:
        places = " or ".join(f"{name}/" if name else "its top folder" for name in subfolders)
        raise UsageError(f"{source} has no {kind} in {places}. {top.advice}")

    if lazy and location.repo and kind == "weights" and location.existing(names) == names:
        return NotYetFetched(location.name, location.fetch(names[:1])[0], lambda: _fetched(location, names))
    return _fetched(location, names)


def _fetched(location: Location, names: Sequence[str]) -> ModelFiles:
    files = location.fetch(names)
    if ".index." in names[-1]:
        files += location.fetch(_files_in_index(files[-1]))
    for file in files:
        if file.suffix in (".safetensors", ".bin"):
            checkpoints.check_complete(file)
    location.record_commit(names[0])
    return ModelFiles(location.name, files[0].parent, files)


def locate_file(source: str | Path, revision: str | None = None) -> ModelFiles:
    """Find a single checkpoint: a local file, or `owner/repo/filename` on the hub."""
    path = Path(os.path.expanduser(source))
    parts = str(source).split("/", 2)
    if os.path.isfile(path):
        _refuse_revision(source, revision)
    elif not os.path.lexists(path) and len(parts) == 3 and _HUB_ID.fullmatch(repo := "/".join(parts[:2])):
        try:
            location = open_repository(repo, revision)
        except UsageError as error:
            raise UsageError(f"{source} is not a file here. {error}") from error
        [path] = location.fetch(parts[2:])
        location.record_commit(parts[2])
    else:
        problem = "is a folder" if os.path.isdir(path) else "does not exist"
        raise UsageError(f"{source} {problem}. Give a checkpoint file, or owner/repo/filename on the hub.")
    checkpoints.check_complete(path)
    return ModelFiles(str(source), path, (path,))


def locate_optional(
    source: str | Path, names: Sequence[str], revision: str | None = None
) -> tuple[Path, ...]:
    """Fetch those of the named files that a model has."""
    location = _open(source, revision)
    return location.fetch(location.existing(names))


def advice_on_missing(source: str | Path, revision: str | None) -> str:
    """What to do about a file that a model lacks."""
    return _open(source, revision).advice


def pipeline_index(source: str | Path, revision: str | None = None) -> dict[str, Any]:
    """The content of a diffusers pipeline's model_index.json; {} for any other model."""
    files = locate_optional(source, ["model_index.json"], revision)
    return _read_json(files[0]) if files else {}


@dataclass(frozen=True)
class Location:
    """A folder of a model: on this machine, or in one commit of a repository on the hub."""

    name: str  # for messages
    folder: Path  # on the hub, relative to the top of the repository
    advice: str  # what to do about a missing file
    repo: str = ""  # empty for a folder on this machine
    revision: str = ""
    commit: str = ""
    paths: frozenset[Path] = frozenset()  # every file in the commit

    def under(self, subfolder: str = "") -> Location:
        name = f"{self.name}/{subfolder}" if subfolder else self.name
        return replace(self, name=name, folder=self.folder / subfolder)

    def existing(self, names: Sequence[str]) -> list[str]:
        if self.repo:
            return [name for name in names if self.folder / name in self.paths]
        return [name for name in names if os.path.isfile(self.folder / name)]

    def fetch(self, names: Sequence[str]) -> tuple[Path, ...]:
        """The local paths of these files. Nothing is downloaded unless all of them exist."""
        for name in names:
            if not self.existing([name]):
                raise UsageError(f"{self.name} lacks {name}. {self.advice}")
        paths = tuple(self.folder / name for name in names)
        return tuple(self._download(path.as_posix()) for path in paths) if self.repo else paths

    def record_commit(self, name: str) -> None:
        """Make the hub cache record the revision's commit, for offline runs. `name` is any fetched file."""
        if not self.repo:
            return
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        path = (self.folder / name).as_posix()
        if self.commit not in str(try_to_load_from_cache(self.repo, path, revision=self.revision)):
            with libraries.quiet("huggingface_hub"), contextlib.suppress(OSError):  # it may be read-only
                hf_hub_download(self.repo, path, revision=self.revision)

    def _download(self, path: str) -> Path:
        """The hub library locks each file, so one rank downloads it while the others wait."""
        from huggingface_hub import hf_hub_download

        try:
            with libraries.quiet("huggingface_hub"):
                return Path(hf_hub_download(self.repo, path, revision=self.commit))
        except Exception as error:  # network errors have no common base class across the library's versions
            raise UsageError(_why_not_fetched(self.repo, self.revision, error, path)) from error


@functools.cache  # so that a pipeline's parts come from one commit, and a silent hub is waited for only once
def open_repository(repo: str, revision: str | None) -> Location:
    """Ask the hub which files a model has. If it does not answer, use the local hub cache."""
    from huggingface_hub import HfApi, snapshot_download

    libraries.require("huggingface_hub")
    wanted = revision or "main"
    try:
        with libraries.quiet("huggingface_hub"):
            info = HfApi().model_info(repo, revision=revision, timeout=_WAIT_SECONDS)
        paths = frozenset(Path(file.rfilename) for file in info.siblings or ())
        return Location(
            repo, Path(), "Check the model's id and --revision.", repo, wanted, str(info.sha), paths
        )
    except Exception as error:
        problem = _why_not_fetched(repo, wanted, error)
    try:  # With this pattern, the cache need not hold every file of the model.
        snapshot = snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns="*")
    except (OSError, ValueError):
        raise UsageError(problem) from None
    log.info("Taking %s from the local hub cache, as the hub does not serve it now.", repo)
    return Location(
        repo, Path(snapshot), f"It is not in the local hub cache, whose copy is incomplete. {problem}"
    )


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


def _open(source: str | Path, revision: str | None) -> Location:
    path = Path(os.path.expanduser(source))
    if str(source) and os.path.isdir(path):
        _refuse_revision(source, revision)
        return Location(str(source), path, "Give a complete model folder, as save_pretrained writes it.")
    parts = str(source).rstrip("/").split("/", 2)
    repo = "/".join(parts[:2])
    if _HUB_ID.fullmatch(repo) and not os.path.lexists(repo):
        return replace(open_repository(repo, revision).under(*parts[2:]), name=str(source))
    problem = "is a file" if os.path.isfile(path) else "does not exist"
    raise UsageError(f"The model {str(source)!r} {problem}. Give its folder, or a hub id as owner/name.")


def _refuse_revision(source: str | Path, revision: str | None) -> None:
    if revision is not None:
        raise UsageError(f"--revision pins a model on the hub, but {source} is local. Leave it out.")


def _needed_files(location: Location, kind: str, *, is_part: bool) -> list[str]:
    """The files of this kind in one folder, in the order to fetch them; [] if it has none."""
    if kind == "scheduler":
        return location.existing(["scheduler_config.json"])
    if kind == "config":
        return location.existing(["config.json"])
    if kind == "tokenizer":
        # The vocabulary comes last, so an interrupted download never looks complete.
        vocabulary = next((names for names in _VOCABULARIES if location.existing(names)), None)
        return [*location.existing(_TOKENIZER_SETTINGS), *vocabulary] if vocabulary else []
    if weights := location.existing(_WEIGHTS):
        return ["config.json", weights[0]]
    if is_part and location.existing(["config.json"]):
        # Report the missing weights; do not try another folder.
        return ["config.json", "a file of weights (.safetensors or .bin)"]
    return []


def _files_in_index(index: Path) -> list[str]:
    weight_map = _read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UsageError(f"{index} lists no shards. Fetch the model again.")
    return sorted({str(name) for name in weight_map.values()})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} ({cause_of(error)}). Fetch it again.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a JSON object. Fetch it again.")
    return content
