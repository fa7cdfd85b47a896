"""The settings file: TOML whose keys are the long flags, without their dashes."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from quantize_cli.cli.flags import FLAGS, GROUP_OF, Flag
from quantize_cli.errors import InputError
from quantize_cli.recipe.task_names import LAYOUTS
from quantize_cli.recipe.values import suggestion
from quantize_cli.support.files import parse_toml

CHOICES = "choices"
_KEYS = {name.replace("_", "-"): flag for name, flag in FLAGS.items() if name != "config"}
_KEYWORDS = {("data", "random"), ("eval_data", "random"), ("preprocess", "imagenet")}
_KEYWORDS |= {("decode", layout) for layout in LAYOUTS}
_RIVALS = ({"output", "output_dir"}, {"quiet", "verbose"})
_TOML_TYPES = {
    str: "a string",
    bool: "a boolean",
    int: "an integer",
    float: "a float",
    list: "an array",
    dict: "a table",
}
_LARGEST_BYTES = 10**7


def read_config(path: Path) -> dict[str, Any]:
    """The file's settings, checked, with relative paths taken from the file's folder."""
    settings: dict[str, Any] = {}
    for key, value in _load(path).items():
        if key == CHOICES and isinstance(value, dict):  # The run that uses them checks them.
            settings[key] = value
            continue
        flag = _flag_for(key, value, path)
        if flag.name in settings:
            raise InputError(f"{path}: '{key}' is set twice, under two spellings. Keep one.")
        try:
            checked = flag.read(value)
        except ValueError as error:
            kind = _TOML_TYPES.get(type(value), "a date or time")
            raise InputError(f"{path}: '{key}' is {kind}, {value!r}: {error}") from None
        settings[flag.name] = _anchored(flag, checked, path.parent)
    return settings


def config_text(settings: Mapping[str, Any], choices: Mapping[str, Any], folder: Path) -> str:
    """For a file in `folder`. It says what to make, and not where to put it or what to print."""

    def relative(path: str) -> str:
        with contextlib.suppress(ValueError):  # On Windows, there is no way to another drive.
            return Path(os.path.relpath(path, os.path.realpath(folder))).as_posix()
        return os.path.abspath(path)

    options = {
        key: _with_paths(flag, flag.read(settings[flag.name]), Path(), relative)
        for key, flag in _KEYS.items()
        if flag.name in settings and (GROUP_OF[flag.name] != "Output" or key == "variants")
    }
    return tomli_w.dumps(options | {CHOICES: dict(choices)})


def overlay(stored: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """The file's settings under the command line's, which also displace their rivals."""
    displaced = {name for rivals in _RIVALS if rivals & typed.keys() for name in rivals}
    return {**{name: value for name, value in stored.items() if name not in displaced}, **typed}


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"{path}: cannot read the settings file ({error.strerror}). Check --config."
        ) from error
    if len(content) > _LARGEST_BYTES:
        raise InputError(f"{path}: too large for a settings file (over 10 MB). Check --config.")
    try:
        return parse_toml(content)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not a text file in UTF-8. Save the settings as that.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path}: not valid TOML: {error}. Settings are lines such as method = "kl".'
        ) from error


def _flag_for(key: str, value: object, path: Path) -> Flag:
    spelled = key.replace("_", "-")
    if spelled in _KEYS and (spelled in ("input-shape", "state") or not isinstance(value, dict)):
        return _KEYS[spelled]
    if isinstance(value, dict):
        raise InputError(
            f"{path}: unknown section [{key}]. Put the settings at the top level, with no heading."
        )
    hint = suggestion(spelled, _KEYS) or " The keys are the long options of `quantize --help`."
    raise InputError(f"{path}: unknown key '{key}'.{hint}")


def _anchored(flag: Flag, value: object, folder: Path) -> object:
    return _with_paths(flag, value, folder, lambda path: str(folder / os.path.expanduser(path)))


def _with_paths(flag: Flag, value: object, folder: Path, change: Callable[[str], str]) -> object:
    """`folder` is where the value's paths start from."""
    if not flag.takes_path:
        return value
    if isinstance(value, tuple):
        return tuple(_with_paths(flag, item, folder, change) for item in value)
    written = str(value)
    if (flag.name, written) in _KEYWORDS:
        return written
    prefix = ""
    if flag.name in ("data", "eval_data") and not os.path.exists(folder / written):
        name, equals, rest = written.partition("=")
        if equals:
            prefix, written = name + equals, rest
    return prefix + change(written)
