"""The formats that `--variants` writes, under transformers.js's names. Adding one adds a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quantize_cli.errors import InputError
from quantize_cli.recipe.keywords import flag_name, read_value
from quantize_cli.recipe.values import OneOf, several


@dataclass(frozen=True)
class Variant:
    suffix: str
    options: Mapping[str, str]
    follows: str | None = None
    """A variant with the same weights, from whose choices this one starts."""

    def path_of(self, file: Path) -> Path:
        return file.with_name(f"{file.stem}{self.suffix}.onnx")


VARIANTS: Mapping[str, Variant] = {
    # Of those that are asked for, the first calibrates: it needs all that the later ones do.
    "q8": Variant("_quantized", {}),
    "q4": Variant("_q4", {"weights": "int4"}),
    "q4f16": Variant("_q4f16", {"weights": "int4", "activations": "float16"}, follows="q4"),
    "fp16": Variant("_fp16", {"weights": "float16", "activations": "float16"}),
}
read_variants = several(OneOf(VARIANTS), ", ")


def place_of(file: Path, variant: str | None) -> Path:
    """Where in a folder transformers.js looks for a model."""
    return Path("onnx", (VARIANTS[variant].path_of(file) if variant else file).name)


def variant_options(asked: object, given: Mapping[str, object]) -> dict[str, dict[str, object]]:
    """The options of each variant, in the order in which they are made."""
    names = read_value("variants", asked, read_variants)
    if not names:
        raise InputError(f"--variants names nothing. Choose from {', '.join(VARIANTS)}.")
    for name in ("weights", "activations", "mode", "simulate_bits"):
        if given.get(name) is not None:
            raise InputError(f"--variants sets each file's format: leave out {flag_name(name)}.")
    return {name: {**given, **row.options} for name, row in VARIANTS.items() if name in names}
