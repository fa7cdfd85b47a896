"""Finding a Hugging Face processor's settings, the class they are for, and the keys it reads."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.folder.layouts import GENAI_CONFIG
from quantize_cli.support.files import read_config

CONFIG = "preprocessor_config.json"
NESTED_CONFIG = "processor_config.json"

_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
_TYPE_ENDING = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
_BOOKKEEPING = {
    *_TYPE_KEYS,
    *("processor_class", "_processor_class", "_valid_processor_keys", "transformers_version"),
}


@dataclass(frozen=True)
class Family:
    """Processor classes that prepare their input alike."""

    classes: str
    """Their names, less the ending."""
    model_types: str
    """The models that use them, for settings that name no class."""
    defaults: Mapping[str, Any]
    """Every key that they read, with the value that it has when absent."""


_Row = TypeVar("_Row", bound=Family)


@dataclass(frozen=True)
class ProcessorConfig:
    path: Path
    values: dict[str, Any]

    @property
    def type_key(self) -> str:
        """The key that names the class, or nothing."""
        return next((key for key in _TYPE_KEYS if self.values.get(key)), "")

    def family(self, rows: Sequence[_Row], untyped: _Row) -> _Row | None:
        """None for a class that no row has."""
        if self.type_key:
            name = _TYPE_ENDING.sub("", str(self.values[self.type_key]))
            return next((row for row in rows if name in row.classes.split()), None)
        model = self.path.with_name("config.json")
        kind = read_config(model).get("model_type") if model.is_file() else None
        return next((row for row in rows if kind in row.model_types.split()), untyped)

    def unread(
        self, family: Family, harmless: Collection[str], known: Collection[str]
    ) -> list[str]:
        """The keys that ask for something that the family does not do.

        False asks for nothing only under a `known` key: another might turn off a usual step.
        """
        return [
            key
            for key, value in self.values.items()
            if not (key in family.defaults or key in harmless or key in _BOOKKEEPING)
            and not (value is None or (value is False and key in known))
        ]

    def show(self, keys: Sequence[str]) -> str:
        shown = [f"{key[:60]}={json.dumps(self.values.get(key))[:60]}" for key in keys[:8]]
        return ", ".join(shown) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")

    def refusal(self, keys: Sequence[str], remedy: str) -> InputError:
        return InputError(
            f"{self.path}: {self.show(keys)} cannot be followed, and may change what the model is "
            f"fed. {remedy}, or use --data FILE.py:function."
        )


def find_config(context: Context, sections: Sequence[str]) -> ProcessorConfig | None:
    """From --preprocess, or else beside the model. transformers 5 nests it in one of `sections`."""
    if named := context.options.preprocess:
        path = Path(named)
        values = read_config(path)
        found = _section(path, values, sections)
        if found is None and path.name == NESTED_CONFIG:
            raise InputError(
                f"{path}: has no {' or '.join(sections)} section. Give --preprocess {CONFIG}."
            )
        return found or ProcessorConfig(path, values)
    nested, plain = map(context.beside_model, (NESTED_CONFIG, CONFIG))
    # Within a folder the nested one wins, as in transformers; else the one nearer the model.
    nearer = plain and nested and len(plain.absolute().parts) > len(nested.absolute().parts)
    if nested and not nearer and (found := _section(nested, read_config(nested), sections)):
        return found
    return ProcessorConfig(plain, read_config(plain)) if plain else None


def _section(path: Path, values: dict[str, Any], sections: Sequence[str]) -> ProcessorConfig | None:
    for name in sections:
        if isinstance(values.get(name), dict):
            return ProcessorConfig(path, values[name])
    return None


def named_architecture(config: Mapping[str, Any], *endings: str) -> str | None:
    """As evidence for the user: the architecture in `config.json`, if it ends in one of these."""
    names = config.get("architectures")
    for name in map(str, names if isinstance(names, list) else ()):
        if name.endswith(endings):
            return f"config.json names the architecture {name}"
    return None


def two_tower_config(config: Mapping[str, Any]) -> str | None:
    """As evidence for the user: that it is a CLIP or a SigLIP, or one of their towers."""
    kind = str(config.get("model_type"))
    is_plain = not named_architecture(config, "Classification", "Segmentation")
    fits = is_plain and re.fullmatch(r"(\w*clip|siglip)(_?2)?(_(text|vision)_model)?", kind)
    return f"config.json names the model type {kind}" if fits else None


def model_settings(context: Context) -> dict[str, Any]:
    """From both kinds of config, with the decoder's own settings at the top level."""
    settings: dict[str, Any] = {}
    for config in (context.config("config.json"), context.config(GENAI_CONFIG).get("model")):
        own = config if isinstance(config, dict) else {}
        for section in (own.get("text_config"), own.get("decoder"), own):
            if isinstance(section, dict):
                settings |= {key: value for key, value in section.items() if value is not None}
    return settings
