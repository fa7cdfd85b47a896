"""What a sentence-transformers folder says about the model in it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.support.files import read_config, read_limited, reading

_SETTINGS = "config_sentence_transformers.json"
_MOST_BYTES = 1 << 20
_QUERY_LENGTH = 32  # ColBERT's own.


class Module(NamedTuple):
    kind: str
    config: Mapping[str, Any]
    folder: Path = Path()


class Expansion(NamedTuple):
    """ColBERT fills up a query with tokens whose vectors are read like those of its words."""

    length: int
    is_attended: bool
    token: str | None = None


@dataclass(frozen=True)
class Embedder:
    settings: Mapping[str, Any] = field(default_factory=dict)
    modules: Sequence[Module] = ()
    """Those that follow the transformer."""

    @property
    def by_token(self) -> bool:
        """Whether a text keeps a vector for each token, as in ColBERT."""
        likeness = str(self.settings.get("similarity_fn_name")).lower()
        is_masked = any(module.kind == "MultiVectorMask" for module in self.modules)
        return is_masked or likeness == "maxsim" or "query_prefix" in self.settings

    @property
    def prompts(self) -> dict[str, str]:
        markers = {role: self.settings.get(f"{role}_prefix") for role in ("query", "document")}
        named = dict(self.settings.get("prompts") or {})
        return named | {role: str(x) for role, x in markers.items() if x and not named.get(role)}

    @property
    def expansion(self) -> Expansion | None:
        """From PyLate's settings, or else from those of sentence-transformers."""
        own = self.settings
        if "query_prefix" in own and own.get("do_query_expansion") is not False:
            length = own.get("query_length") or _QUERY_LENGTH
            return Expansion(int(length), bool(own.get("attend_to_expansion_tokens")))
        if isinstance(given := own.get("query_expansion"), dict):
            length = given.get("length") or _QUERY_LENGTH
            return Expansion(int(length), bool(given.get("attend")), given.get("token"))
        return None


def embedder_of(context: Context) -> Embedder:
    settings = context.config("sentence_bert_config.json") | context.config(_SETTINGS)
    prompts = settings.get("prompts") or {}
    if not (isinstance(prompts, dict) and all(isinstance(x, str) for x in prompts.values())):
        raise InputError(
            f"{context.beside_model(_SETTINGS)}: its prompts are not texts. Mend the file."
        )
    path, pooling = context.beside_model("modules.json"), context.config("1_Pooling/config.json")
    listed = [_module(kind, path.parent / place) for kind, place in _listed(path)] if path else []
    return Embedder(settings, listed or [Module("Pooling", pooling)] * bool(pooling))


def _listed(path: Path) -> list[tuple[str, Path]]:
    with reading(path, "a list of modules", ValueError, TypeError, KeyError, RecursionError):
        listed = json.loads(read_limited(path, _MOST_BYTES))
        named = [(str(x["type"]).rpartition(".")[2], Path(x["path"])) for x in listed[1:]]
        if any(place.is_absolute() or ".." in place.parts for _, place in named):
            raise ValueError("a module lies outside the folder")
    return named


def _module(kind: str, folder: Path) -> Module:
    path = folder / "config.json"
    return Module(kind, read_config(path) if path.is_file() else {}, folder)
