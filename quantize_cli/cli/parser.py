"""click commands built from the table of flags, with grouped help.

click only splits the line: values stay strings here, and are checked where the API checks them.
"""

from __future__ import annotations

import glob
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from quantize_cli.cli.config import CHOICES, overlay, read_config
from quantize_cli.cli.console import Console
from quantize_cli.cli.flags import GROUP_OF, Flag
from quantize_cli.recipe.files import model_path
from quantize_cli.recipe.keywords import READERS, flag_name, read_value
from quantize_cli.recipe.options import Options
from quantize_cli.version import __version__

Action: TypeAlias = Callable[[Sequence[Path], Mapping[str, Any], Console], int]
"""Takes the models and the settings, and gives the exit code."""


class Command(click.Command):
    """A command that may have subcommands, but needs none."""

    def __init__(
        self,
        action: Action,
        *,
        about: str,
        models: Sequence[str],
        flags: Sequence[Flag],
        examples: Sequence[str],
        subcommands: Mapping[str, Command] | None = None,
        not_from_config: Sequence[str] = (),
    ) -> None:
        self.action, self.flags, self.examples = action, flags, examples
        self.subcommands = subcommands or {}
        self.from_config = {flag.name for flag in flags} - set(not_from_config)
        self.models = [self._argument(metavar) for metavar in models]
        general = [
            _exiting(["--version"], "Show the version.", lambda _: f"quantize {__version__}"),
            _exiting(["-h", "--help"], "Show this help.", click.Context.get_help),
        ]
        params = [*self.models, *map(_option, flags), *general]
        super().__init__(None, params=params, help=about, add_help_option=False)

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        if args and args[0] in self.subcommands:
            name, *rest = args
            return self.subcommands[name].make_context(f"{info_name} {name}", rest, **extra)
        return super().make_context(info_name, args, parent, max_content_width=100, **extra)

    def invoke(self, ctx: click.Context) -> int:
        if ctx.command is not self:
            return int(ctx.command.invoke(ctx))
        settings = self._settings(ctx)
        console: Console = ctx.obj
        console.json, console.quiet, console.verbose = (
            settings.get(name, False) for name in ("json", "quiet", "verbose")
        )
        given = (ctx.params[str(argument.name)] for argument in self.models)
        names = [name for item in given for name in (item if isinstance(item, tuple) else [item])]
        if self.models[0].nargs == -1:
            names = [match for name in names for match in _expanded(name)]
        return self.action(list(map(model_path, names)), settings, console)

    def _settings(self, ctx: click.Context) -> dict[str, Any]:
        typed = {}
        for flag in self.flags:
            if ctx.get_parameter_source(flag.name) is ParameterSource.COMMANDLINE:
                value = ctx.params[flag.name]
                # The fields of Options are read later, when a mistake can reach the reports.
                is_field = flag.name in READERS
                typed[flag.name] = value if is_field else read_value(flag.name, value, flag.read)
        if "config" not in typed:
            return typed
        stored = read_config(Path(typed["config"]))
        wanted = {*self.from_config, *[CHOICES] * ("save_config" in self.from_config)}
        return overlay({name: stored[name] for name in stored if name in wanted}, typed)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {
            "Commands": [(n, c.get_short_help_str(90)) for n, c in self.subcommands.items()]
        }
        for title, flags in itertools.groupby(self.flags, lambda flag: GROUP_OF[flag.name]):
            sections[title] = [_help_row(flag) for flag in flags]
        sections["General"] = [
            row for param in self.params if param.is_eager and (row := param.get_help_record(ctx))
        ]
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for example in self.examples:
                formatter.write(f"  {example}\n")

    def _argument(self, metavar: str) -> click.Argument:
        return click.Argument(
            [metavar.rstrip(".").lower()],
            metavar=metavar,
            nargs=-1 if metavar.endswith("...") else 1,
            required=True,
            shell_complete=self._complete_model,
        )

    def _complete_model(
        self, ctx: click.Context, param: click.Parameter, typed: str
    ) -> list[CompletionItem]:
        # A shell offers either our words or its own file names, never both.
        first = not ctx.params.get(str(param.name))
        commands = [name for name in self.subcommands if first and name.startswith(typed)]
        if commands and not glob.glob(glob.escape(os.path.expanduser(typed)) + "*"):
            return [CompletionItem(name) for name in commands]
        return [CompletionItem(typed, type="file")]


def _expanded(name: str) -> list[str]:
    """Windows' shells leave wildcards to the program. Options keep theirs, which match nodes."""
    return [name] if os.path.lexists(name) else sorted(glob.glob(name)) or [name]


def _option(flag: Flag) -> click.Option:
    def complete(_ctx: click.Context, _param: click.Parameter, typed: str) -> list[CompletionItem]:
        if flag.takes_path:
            return [CompletionItem(typed, type="dir" if flag.metavar == "DIR" else "file")]
        return [CompletionItem(choice) for choice in flag.choices if choice.startswith(typed)]

    long = flag_name(flag.name)
    if flag.metavar is None:
        long += f"/--no-{long[2:]}"  # So that the command line can undo a settings file.
    return click.Option(
        [flag.name, long, *filter(None, [flag.short])],
        help=flag.help,
        multiple=flag.repeatable,
        shell_complete=complete,
    )


def _exiting(names: list[str], help: str, text: Callable[[click.Context], str]) -> click.Option:
    def show(ctx: click.Context, _param: click.Parameter, wanted: bool) -> None:
        if wanted and not ctx.resilient_parsing:
            ctx.obj.show(text(ctx))
            ctx.exit()

    return click.Option(
        names, is_flag=True, is_eager=True, expose_value=False, callback=show, help=help
    )


def _help_row(flag: Flag) -> tuple[str, str]:
    default = getattr(Options(), flag.name, None)
    long = flag_name(flag.name)
    if default is True:
        long = f"--[no-]{long[2:]}"
    names = ", ".join(filter(None, [flag.short, long]))
    if flag.metavar is None:
        return names, flag.help
    suffix = f" Default: {default}." if isinstance(default, str | int | float) else ""
    return f"{names} {flag.metavar}", flag.help + suffix
