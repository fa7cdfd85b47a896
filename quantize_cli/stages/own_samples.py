"""A language model writes its own samples, so that it needs no data and fits no single genre."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize_cli.blocks.cut import is_large
from quantize_cli.data.openings import GENRES, Genre
from quantize_cli.data.preprocess.chat_template import find_template
from quantize_cli.data.preprocess.text_encoder import WINDOW
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import Context, Sample
from quantize_cli.drivers.decoder import Decoding
from quantize_cli.drivers.driver import unusable_sample
from quantize_cli.drivers.loops.causal import Causal
from quantize_cli.drivers.sampling import continued, rows_at_once
from quantize_cli.graph.edit import is_op
from quantize_cli.graph.load import Source
from quantize_cli.graph.prepare import prepare
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.choose import first_choices
from quantize_cli.plan.draft import Draft
from quantize_cli.plan.layers import find_layers
from quantize_cli.plan.overrides import read_overrides
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.targets import TARGETS, Format
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.runtime.session import RunError
from quantize_cli.stages.calibrate import rounded_blindly
from quantize_cli.stages.resume import checkpoint_for
from quantize_cli.support.progress import track

_IN_8_BITS_UP_TO = 1e9  # Weights of the scribe. A larger model loses little in 4 bits.
_LEAST_LONG_TEXTS = 4  # So that one is among those that check.
_SCRIBES_BLOCK = 128  # The kernel's fastest.


def with_scribe(driver: Causal, source: Source, recipe: Recipe, context: Context) -> Causal:
    """A large model goes by blocks, unless its words are judged or it has two decoders."""
    is_merged = any(x.name == "use_cache_branch" for x in source.model.graph.inputs)
    is_lone = len(driver.files) == 1 and not is_merged
    if not (is_lone and is_large(source.model)) or recipe.task.task == "generate":
        return driver
    context.notes.append("The float model was run and timed block by block, to spare memory.")
    return replace(driver, scribe=functools.cache(lambda: _rounded(source.model, driver)))


def _rounded(source: ir.Model, driver: Causal) -> ir.Model:
    model = prepare(source)
    layers = find_layers(model)
    is_small = sum(x.parameters for x in layers.values()) < _IN_8_BITS_UP_TO
    precision = PRECISIONS["int8-blocks" if is_small else "int4"]
    fmt = Format(TARGETS["cpu"], precision, False, _SCRIBES_BLOCK, None, own_operators=True)
    choices = first_choices(model, layers, fmt, {})
    draft = Draft(model, layers, choices, frozenset(), read_overrides(None), fmt, ())
    return rounded_blindly(draft, driver.machine.threads)


def own_samples(
    driver: Causal, source: Source, recipe: Recipe, context: Context, count: int, needed: bool
) -> Sequence[Sample]:
    """Unless they are `needed`, only the genres that its tokenizer can spell."""
    if (path := context.tokenizer_file()) is None:
        return ()
    tokenizer, seed = Tokenizer(path), context.options.seed
    known = [(x, found) for x in GENRES if (found := _openings(x, tokenizer, context))]
    if needed and not known:
        tokens = [*tokenizer.opening, *tokenizer.bare_ids("The")][:1]
        known = [(Genre("free text", 1, ()), [tokens])] if tokens else []
    if not known:
        return ()
    context.used.add("max_length")
    longest = min(context.options.max_length or driver.greedy.longest, driver.greedy.longest)
    ends = np.rint(np.cumsum(shares := [x.share for x, _ in known]) / sum(shares) * count)

    @functools.cache
    def start() -> Decoding:
        return driver.decoding(
            driver.callees(driver.scribe() if driver.scribe else source.model, driver.open_alone)
        )

    checkpoint, samples = checkpoint_for(source, recipe), list[Sample]()
    for (genre, openings), end in track(list(zip(known, ends, strict=True)), "writing samples"):
        numbers = range(len(samples), int(end))
        some = [openings[(number - len(samples)) % len(openings)] for number in numbers]
        if not some:
            continue
        # What all openings share, such as a system prompt, tells nothing new.
        length = max(min(WINDOW + min(map(len, some)) - 1, longest), 2)
        banned = () if genre.is_chat else sorted(driver.greedy.ends)
        write = functools.partial(
            _written, start, some, [(seed, x) for x in numbers], length, banned
        )
        texts = checkpoint.once((some, numbers, length, driver.scribe is None), write)
        samples += (_sample(genre.name, *x) for x in enumerate(texts, 1))
    start.cache_clear()
    has_positions = _learns_positions(source.model, driver.greedy.longest)
    return _with_long_texts(samples, longest) if has_positions else samples


def _learns_positions(model: ir.Model, longest: int) -> bool:
    """Whether a table has a row for each position, and perhaps two spare ones, as in GPT-2."""
    tables = (x.inputs[0] for x in model.graph.all_nodes() if is_op(x, "Gather"))
    shapes = [x.const_value.shape.numpy() for x in tables if x and x.const_value is not None]
    widths = [shape[1] for shape in shapes if len(shape) == 2]
    # A table of rotary angles has as many rows, and is narrower than that of the tokens.
    return len(widths) > 1 and any(
        x[1:] == (max(widths),) and 0 <= x[0] - longest <= 2 for x in shapes
    )


def _with_long_texts(samples: Sequence[Sample], length: int) -> Sequence[Sample]:
    """Ranges and rounding suit only the positions that they have seen, so half are joined."""
    ids = np.concatenate([x.read()["input_ids"][0] for x in samples[1::2] or samples])
    count = max(len(ids) // length, min(len(samples) // 2, _LEAST_LONG_TEXTS))
    if length <= 2 * WINDOW or not count:
        return samples
    joined = (np.resize(part, length) for part in np.array_split(ids, count))
    return [*samples[::2], *(_sample("long texts", *x) for x in enumerate(joined, 1))]


def _openings(genre: Genre, tokenizer: Tokenizer, context: Context) -> list[list[int]]:
    """A model knows no language whose words its tokenizer loses."""
    spelled = (
        x for x in genre.openings if tokenizer.text(tokenizer.bare_ids(x)).split() == x.split()
    )
    if not genre.is_chat:
        return [tokenizer.opening + tokenizer.bare_ids(text) for text in spelled]
    if (template := find_template(context)) is None:
        return []
    chats = ([{"role": "user", "content": text}] for text in spelled)
    return [tokenizer.bare_ids(template.render(x, "A question of quantize's")) for x in chats]


def _written(
    start: Callable[[], Decoding],
    openings: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    length: int,
    banned: Sequence[int],
) -> Array:
    try:
        calls = -(-len(openings) // rows_at_once(start(), openings[0][0], length))
        batches = (slice(x[0], x[-1] + 1) for x in np.array_split(range(len(openings)), calls))
        return np.vstack(
            [continued(start(), openings[x], seeds[x], length, banned) for x in batches]
        )
    except RunError as error:
        raise unusable_sample(error) from error


def _sample(genre: str, number: int, ids: Array) -> Sample:
    return Sample(f"its own {genre}, {number}", lambda: {"input_ids": ids[None]}, genre=genre)
