"""Options about the data that no reader took up. To ignore one is to feed the wrong data."""

from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.recipe.keywords import flag_name
from quantize_cli.recipe.options import Reading

PICTURE_OPTIONS = ("preprocess", "size", "resize", "mean", "std", "pixel_range", "bgr", "gray")

_APPLIES_TO = {
    **dict.fromkeys(PICTURE_OPTIONS, "picture files"),
    "preprocess": "picture and sound files",
    "sample_rate": "sound files",
    **dict.fromkeys(("tokenizer", "max_length", "pad_to"), "text that is tokenized"),
    "pad_token": "text that is padded",
    "text_column": "tables and JSON Lines of text",
}


def refuse_idle_options(context: Context) -> None:
    for name, kind in _APPLIES_TO.items():
        if name not in context.used and getattr(context.options, name) != getattr(Reading(), name):
            raise InputError(
                f"{flag_name(name)} would have no effect on this data: it applies only to {kind}. "
                "Leave it out, and give samples that are already as the model takes them."
            )
