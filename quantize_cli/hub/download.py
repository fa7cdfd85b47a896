"""Fetches what a run needs of a repository, and no more, into huggingface_hub's own cache."""

import contextlib
import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from quantize_cli.errors import InputError
from quantize_cli.folder.layouts import float_files, known_files, listed
from quantize_cli.graph.load import external_files
from quantize_cli.hub.exporters import SETTINGS
from quantize_cli.support.progress import announce, track
from quantize_cli.support.scratch import require_room

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_LARGEST_COMPANION = 100 << 20
_PATIENCE_S = 30


def downloaded(name: str, revision: str | None, every_file: bool) -> Path:
    """The snapshot's folder, with the float ONNX files or else with the safetensors."""
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError as error:
        raise InputError(
            f"{name}: no such path. To fetch it from the Hugging Face hub, run "
            '`pip install ".[hub]"` in a clone of this project.'
        ) from error
    announce(f"{name}: no such path, so asking the Hugging Face hub for a model of that name.")
    with _explaining(name, revision, hub):
        try:
            info = hub.model_info(name, revision=revision, files_metadata=True, timeout=_PATIENCE_S)
        except Exception as error:
            cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
            if _status_of(error) or not isinstance(cached, str):
                raise
            announce(f"{name}: the hub cannot be reached, so the copy in its cache is used.")
            return Path(cached).parent
        sizes = {x.rfilename: x.size or 0 for x in info.siblings or ()}
        return _Repository(hub, name, revision, sizes).needed_files(every_file)


class _Repository:
    def __init__(
        self, hub: ModuleType, name: str, revision: str | None, sizes: Mapping[str, int]
    ) -> None:
        self._hub, self._name, self._revision, self._sizes = hub, name, revision, sizes
        self._folder = Path(hub.constants.HF_HUB_CACHE)

    def needed_files(self, every_file: bool) -> Path:
        graphs = [Path(x) for x in self._sizes if x.lower().endswith(".onnx")]
        weights = list(filter(_WEIGHTS.fullmatch, self._sizes))
        if not (graphs or weights):
            raise InputError(
                f"{self._name}: has neither ONNX files nor safetensors, and other formats may run "
                f"code when they are read. It holds {listed(list(map(Path, self._sizes)))}."
            )
        small = (x for x, size in self._sizes.items() if size < _LARGEST_COMPANION)
        self._fetch(list(filter(SETTINGS.fullmatch, small)))
        try:
            files = (float_files if every_file else known_files)(self._folder, graphs).values()
        except InputError as error:
            if not weights:
                raise InputError(str(error).replace(str(self._folder), self._name)) from error
            self._fetch(weights)
            return self._folder
        self._fetch([file.as_posix() for file in files])
        data = {path for file in files for path in external_files(self._folder / file)}
        self._fetch([name for name in self._sizes if self._folder / name in data])
        return self._folder

    def _fetch(self, files: Sequence[str]) -> None:
        missing = sum(self._sizes[x] for x in files if not (self._folder / x).exists())
        require_room(self._name, self._folder, missing, "HF_HOME")
        for file in track(files, "downloading"):
            path = self._hub.hf_hub_download(self._name, file, revision=self._revision)
            self._folder = Path(path).parents[file.count("/")]
            self._revision = self._folder.name  # The branch may move meanwhile.


def _status_of(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status_of(
        error.__cause__
    )


@contextlib.contextmanager
def _explaining(name: str, revision: str | None, hub: ModuleType) -> Iterator[None]:
    errors = importlib.import_module(f"{hub.__name__}.errors")
    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name}: is gated. Accept its terms on its Hugging Face page, and run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{name}: has no revision {revision}. Give a branch, a tag or a commit."
        ) from error
    except Exception as error:  # Each release has another HTTP library, with errors of its own.
        status, start = _status_of(error), f"{name}: no such path, and the Hugging Face hub"
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            asked = "of that name" + f" at revision {revision}" * bool(revision)
            cause = f"offers no model {asked}. Check it or, if it is private, run `hf auth login`."
        elif isinstance(error, OSError) and error.filename:
            start, cause = (
                f"{name}: its download",
                f"cannot be written to {error.filename} ({error.strerror}).",
            )
        else:
            reason = f"HTTP {status}" if status else type(error).__name__
            cause = (
                f"cannot be reached ({reason}). Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
            )
        raise InputError(f"{start} {cause}") from error
