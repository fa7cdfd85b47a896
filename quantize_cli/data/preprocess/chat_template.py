"""A model's chat template, rendered in Jinja's sandbox with the names that transformers gives."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.support.files import MAX_CONFIG_BYTES, import_extra, read_limited, reading

_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")
_TRAINING_MARK = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")
_DATE = datetime.date(2025, 1, 1)  # Some templates print today's, which would change the samples.


class ChatTemplate:
    def __init__(self, path: Path, text: str, settings: Mapping[str, Any]) -> None:
        self.path = path
        sandbox = import_extra("jinja2.sandbox", "text", path)
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(
            x, **{"ensure_ascii": False} | how
        )
        tokens = {name: settings[name] for name in _SPECIAL if settings.get(name)}
        names = {n: x.get("content") if isinstance(x, dict) else x for n, x in tokens.items()}
        names |= {"raise_exception": _refuse, "strftime_now": lambda form: _DATE.strftime(form)}
        plain = _TRAINING_MARK.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", text)
        with reading(path, "a chat template", Exception):
            self._template = environment.from_string(plain, names)

    def render(self, messages: Sequence[Mapping[str, Any]], where: str) -> str:
        """A chat that the user had the last word in ends with the start of the answer."""
        asks = messages[-1]["role"] != "assistant"
        try:
            return str(self._template.render(messages=messages, add_generation_prompt=asks))
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"{where}: the template in {self.path} refuses this chat ({error}). "
                "Mend the line, or remove it."
            ) from error


def find_template(context: Context) -> ChatTemplate | None:
    settings = context.config("tokenizer_config.json")
    if path := context.beside_model("chat_template.jinja"):
        with reading(path, "a chat template", ValueError):
            return ChatTemplate(path, read_limited(path, MAX_CONFIG_BYTES).decode(), settings)
    for name in ("chat_template.json", "tokenizer_config.json"):
        text = context.config(name).get("chat_template")
        if isinstance(text, list):
            named = (x for x in text if isinstance(x, dict) and x.get("name") == "default")
            text = next(named, {}).get("template")
        if isinstance(text, str) and (path := context.beside_model(name)):
            return ChatTemplate(path, text, settings)
    return None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
