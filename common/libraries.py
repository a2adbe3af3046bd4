"""Check the versions of libraries, silence their output, and explain why one cannot load a model."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from packaging.version import Version

from .errors import UsageError, cause_of, is_out_of_memory

# The minimum versions in requirements.txt. A copied script may run where that file was never installed.
_OLDEST = {
    "torch": "2.4",
    "diffusers": "0.31",
    "transformers": "4.46",
    "huggingface_hub": "0.26",
    "PIL": "10.0",
}


def installed(library: str) -> str:
    return str(import_module(library).__version__)


def is_older(library: str, version: str) -> bool:
    """Whether the installed library comes before this version. A nightly counts as its release."""
    return Version(installed(library)).release < Version(version).release


def require(library: str, version: str = "", what: str = "featcache") -> None:
    """Refuse a library older than `version`, which `what` needs. The default is featcache's own minimum."""
    version = version or _OLDEST[library]
    if is_older(library, version):
        package = "pillow" if library == "PIL" else library
        raise UsageError(
            f"{what} needs {package} {version} or later, and this is {installed(library)}. "
            f"Run `pip install -U {package}`."
        )


@contextlib.contextmanager
def quiet(library: str) -> Iterator[None]:
    """Hide the log of a Hugging Face library, and the warnings and progress bars of loading a model."""
    settings = import_module(f"{library}.utils.logging")
    with contextlib.ExitStack() as restore:
        restore.callback(settings.set_verbosity, settings.get_verbosity())
        settings.set_verbosity(logging.CRITICAL)
        if library != "huggingface_hub":  # A download keeps its bar, and its warning of a full disk.
            restore.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if settings.is_progress_bar_enabled():
                settings.disable_progress_bar()
                restore.callback(settings.enable_progress_bar)
        yield


@contextlib.contextmanager
def loading(what: str, library: str, config: dict[str, Any]) -> Iterator[None]:
    """Load a model or a tokenizer quietly, and turn the library's errors into a UsageError with advice."""
    try:
        with quiet(library):
            yield
    except Exception as error:  # A bad file can raise any type, even a plain Exception.
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        # The error does not tell a bad file from a file that is newer than the library.
        advice = upgrade_advice(library, config) or (
            f"Check its files. If the model is newer than the library, run `pip install -U {library}`."
        )
        raise UsageError(
            f"Cannot load {what} with {library} {installed(library)} ({cause_of(error)}). {advice}"
        ) from error


def upgrade_advice(library: str, config: dict[str, Any]) -> str:
    """Say what to do if a newer version of the library saved this config. Otherwise return nothing."""
    saved_by = str(config.get("_diffusers_version") or config.get("transformers_version"))
    if not (release := re.match(r"\d+\.\d+", saved_by)) or not is_older(library, release[0]):
        return ""
    return (
        f"It was saved by {library} {saved_by}, and this is {installed(library)}, "
        f"which may be too old to read it. Run `pip install -U {library}`."
    )
