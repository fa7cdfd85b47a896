"""Text files, through a tokenizer.json."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.chats import Chat, read_chats
from quantize_cli.data.formats.conll import CONLL_SUFFIXES
from quantize_cli.data.formats.passages import Passage, read_passages
from quantize_cli.data.formats.text_columns import DOCUMENTS, QUERIES
from quantize_cli.data.preprocess.chat_template import find_template
from quantize_cli.data.preprocess.text_encoder import TextEncoder
from quantize_cli.data.preprocess.token_inputs import role_of, token_roles
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample, column_key
from quantize_cli.data.sample_ids import hash_text
from quantize_cli.data.selection import HOLD_OUT_FROM
from quantize_cli.data.shaping.conform import conform
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed
from quantize_cli.support.files import reading
from quantize_cli.support.lazy import Lazy, chain

_BLOCK_CHARACTERS = 1 << 16
_MAX_BLOCKS = 128  # More reads a long text more fully, and takes longer to tokenize.


def _takes_text(context: Context) -> bool:
    """Whether the model takes text, which decides how a CSV file is read."""
    roles = set(map(role_of, context.inputs))
    has_tokenizer = context.tokenizer_file() is not None
    takes_ids = "ids" in token_roles(context.inputs).values()
    lone_ids = roles == {"ids"} and len(context.inputs) == 1
    return _takes_strings(context) or lone_ids or (takes_ids and (has_tokenizer or "mask" in roles))


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    if _takes_strings(context):
        return chain([_strings(path, context) for path in files])
    encoder = TextEncoder(files[0], context)
    chats = {path: found for path in files if (found := read_chats(path, context))}
    if chats:
        others = [path for path in files if path not in chats]
        spoken = (_chats(path, found, encoder, context) for path, found in chats.items())
        return chain([*spoken, read(others, context) if others else ()])
    passages = {path: read_passages(path, context) for path in files}
    if encoder.is_causal and all(x.cells is None for some in passages.values() for x in some[:1]):
        windows = chain([_windows(path, passages[path], encoder, context) for path in files])
        if len(windows) >= min(HOLD_OUT_FROM, sum(map(len, passages.values()))):
            context.notes.append(f"Running text was cut into runs of {encoder.window} tokens.")
            return windows
    padding = "padded or cut to" if encoder.pad_id is not None else "unpadded, at most"
    context.notes.append(f"Text: one sample a row, {padding} {encoder.length} tokens.")
    return chain([_rows(path, passages[path], encoder, context) for path in files])


def _rows(
    path: Path, passages: Sequence[Passage], encoder: TextEncoder, context: Context
) -> Sequence[Sample]:
    if not passages:
        return ()
    columns, settings = passages[0].columns, encoder.settings
    if len(columns) == 1 and settings.pair_evidence and not context.options.text_column:
        raise InputError(
            f"{path}: has one text in each row, but the model reads pairs: "
            f"{settings.pair_evidence}. Give a table with both, and --text-column FIRST,SECOND. "
            f"If it really gets single texts, give --text-column {columns[0]}."
        )
    each = len(columns) if context.splits_pairs else 1
    # Where there are labels to rank by, the texts are the documents.
    role = context.text_role or ("document" if context.options.labels and each == 1 else None)
    prompts = [settings.prompts(role or _role_of(name, each)) for name in columns]
    if shown := ", ".join(dict.fromkeys(repr(x[:40]) for some in prompts for x in some if x)):
        context.notes.append(f"Texts begin with the model's prompts: {shown}.")

    def sample(index: int) -> Sample:
        (line, texts, cells, _), part = passages[index // each], index % each
        where, prompt = f"{path}, line {line}", prompts[part][index % len(prompts[part])]
        own = [texts[part], *(texts[1:] if each == 1 else ())]
        # Both texts have the row's identity, so that no division of the samples parts them.
        identity = partial(hash_text, texts, encoder.length, *[prompts] * bool(shown))
        read, query = (
            partial(encoder.encode, own, where, prompt),
            texts[0] if len(own) > 1 else None,
        )
        digest, given = identity if each > 1 else None, tuple(own)
        return Sample(where, read, digest, path, cells, origin=query, texts=given)

    return Lazy(each * len(passages), sample)


def _role_of(column: str, texts_in_row: int) -> str | None:
    """A lone column of plain `text` may hold queries, documents or both."""
    return column if texts_in_row > 1 or column_key(column) in (*QUERIES, *DOCUMENTS) else None


def _chats(
    path: Path, chats: Sequence[Chat], encoder: TextEncoder, context: Context
) -> Sequence[Sample]:
    template = find_template(context)
    if template is None:
        context.notes.append(f"{path}: the model has no chat template, so the turns were joined.")
    else:
        context.notes.append(
            f"{path}: each chat went through the template in {template.path.name}."
        )

    def sample(index: int) -> Sample:
        line, messages, _ = chats[index]
        where = f"{path}, line {line}"

        def feed() -> Feed:
            if template is None:
                return encoder.encode(["\n".join(turn["content"] for turn in messages)], where)
            # A template writes the special tokens itself.
            ids = encoder.tokenizer.bare_ids(template.render(messages, where))[: encoder.length]
            return encoder.feed(ids, [0] * len(ids), where)

        return Sample(where, feed, file=path)

    return Lazy(len(chats), sample)


def _windows(
    path: Path, passages: Sequence[Passage], encoder: TextEncoder, context: Context
) -> Sequence[Sample]:
    text = "\n".join(passage.texts[0] for passage in passages)
    starts = range(0, len(text), _BLOCK_CHARACTERS)
    if (stride := -(-len(starts) // _MAX_BLOCKS)) > 1:
        context.notes.append(f"{path}: is long, so one part in {stride} was read, evenly spread.")
    blocks = (text[start : start + _BLOCK_CHARACTERS] for start in starts[:: max(stride, 1)])
    with reading(path, "text for this tokenizer", Exception):
        encoded = map(encoder.tokenizer.bare_ids, blocks)
        tokens = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
    step = encoder.window - len(encoder.tokenizer.opening)

    def sample(index: int) -> Sample:
        where = f"{path}, from token {index * step}"
        ids = encoder.tokenizer.opening + tokens[index * step : (index + 1) * step].tolist()
        return Sample(
            where, lambda: encoder.feed(ids, [0] * len(ids), where), file=path, origin=str(path)
        )

    return Lazy(-(-len(tokens) // step), sample)


def _takes_strings(context: Context) -> bool:
    return len(context.inputs) == 1 and context.inputs[0].dtype.kind in "OSU"


def _strings(path: Path, context: Context) -> Sequence[Sample]:
    """For a model that has its tokenizer inside."""
    (spec,) = context.inputs
    passages = read_passages(path, context)

    def sample(index: int) -> Sample:
        line, texts, cells, _ = passages[index]
        where = f"{path}, line {line}"
        arrays = {spec.name: np.array(" ".join(texts), object, ndmin=len(spec.shape or ()))}
        return Sample(where, lambda: conform(arrays, [spec], where), file=path, cells=cells)

    return Lazy(len(passages), sample)


_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", *CONLL_SUFFIXES)
READER = Reader("text", _SUFFIXES, read, only_for=_takes_text, if_named=(".json",))
