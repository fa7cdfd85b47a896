"""The summary for a terminal. Warnings and errors are not in it: they go to stderr."""

from collections.abc import Sequence

from quantize_cli.errors import printable
from quantize_cli.report import summary, terminal
from quantize_cli.result import Result


def render_text(results: Sequence[Result], *, color: bool, verbose: bool) -> str:
    """A block for each result and, after several, one table. There is no final newline."""
    blocks = [_block(result, color, verbose) for result in results]
    if len(results) > 1:
        blocks.append(_overview(results, color))
    return "\n\n".join("\n".join(block) for block in blocks)


def _block(result: Result, color: bool, verbose: bool) -> list[str]:
    verdict, tone = summary.verdict(result)
    title = (
        f"{terminal.paint(verdict, tone, color, bold=True)}: {printable(summary.subject(result))}"
    )
    if result.seconds and result.size:
        title += f" in {result.seconds:.1f} s"
    return [title, *terminal.labelled(summary.rows(result, verbose=verbose), color)]


def _overview(results: Sequence[Result], color: bool) -> list[str]:
    header, *lines = terminal.table(*summary.overview(results), numeric=range(2, 7))
    tones = (summary.verdict(result)[1] for result in results)
    painted = (terminal.paint(line, tone, color) for line, tone in zip(lines, tones, strict=True))
    return [terminal.paint(header, "plain", color, bold=True), *painted]
