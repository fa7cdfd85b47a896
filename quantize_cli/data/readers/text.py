"""Text files, through a tokenizer.json."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.chats import Chat, read_chats
from quantize_cli.data.formats.passages import Passage, read_passages
from quantize_cli.data.preprocess.chat_template import find_template
from quantize_cli.data.preprocess.token_inputs import fill, role_of, token_roles
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample, hash_text
from quantize_cli.data.selection import HOLD_OUT_FROM
from quantize_cli.data.shaping.conform import conform, fixed_batch, fixed_size, show_inputs
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed, TensorSpec
from quantize_cli.support.files import reading
from quantize_cli.support.lazy import Lazy, chain

LONGEST = 512  # BERT's limit. Longer texts cost time and change few ranges.
WINDOW = 128  # Shorter runs give more samples, with less context each.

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
    encoder = _Encoder(files[0], context)
    chats = {path: found for path in files if (found := read_chats(path, context))}
    if chats:
        others = [path for path in files if path not in chats]
        spoken = (_chats(path, found, encoder, context) for path, found in chats.items())
        return chain([*spoken, read(others, context) if others else ()])
    passages = {path: read_passages(path, context) for path in files}
    if encoder.is_causal and all(path.suffix.lower() == ".txt" for path in files):
        windows = chain([_windows(path, passages[path], encoder, context) for path in files])
        if len(windows) >= min(HOLD_OUT_FROM, sum(map(len, passages.values()))):
            context.notes.append(f"Running text was cut into runs of {encoder.window} tokens.")
            return windows
    padding = "padded or cut to" if encoder.pads else "unpadded, at most"
    context.notes.append(f"Text: one sample a row, {padding} {encoder.length} tokens.")
    split = context.splits_pairs
    return chain([_rows(path, passages[path], encoder, split) for path in files])


class _Encoder:
    """A tokenizer, set up for one model's inputs."""

    def __init__(self, source: Path, context: Context) -> None:
        self._inputs, self._roles = context.inputs, token_roles(context.inputs)
        ids = self._ids_input(source)
        self.tokenizer = _load_tokenizer(source, context)
        asked, fixed = context.options.max_length, fixed_size(ids, -1)
        if asked and fixed and asked > fixed:
            raise InputError(f"--max-length {asked} is more than {show_inputs([ids])} takes.")
        self.length: int = fixed or asked or _longest(self.tokenizer, context)
        self.window = fixed or asked or min(self.length, WINDOW)
        self.pads = bool(fixed) or fixed_batch(ids) > 1
        self.is_causal = _is_causal(context, closes_text=bool(self.tokenizer.closing))
        self._kept = asked or self.length
        if self._kept <= len(self.tokenizer.opening + self.tokenizer.closing):
            raise InputError(
                f"A length of {self._kept} leaves no room for text. Raise --max-length."
            )
        self._encode = self.tokenizer.cutting_at(self._kept)

    def _ids_input(self, source: Path) -> TensorSpec:
        ids = [spec for spec in self._inputs if self._roles[spec.name] == "ids"]
        unknown = [spec for spec in self._inputs if self._roles[spec.name] is None]
        if len(ids) != 1 or unknown:
            raise InputError(
                f"{source}: text cannot fill {show_inputs(unknown or ids or self._inputs)}: only "
                "token ids, masks, token types, positions and an empty cache are known. "
                "Add --data INPUT=PATH for the others, or use --data FILE.py:function."
            )
        return ids[0]

    def encode(self, texts: Sequence[str], where: str) -> Feed:
        # Far more characters than can be kept, yet few enough to be quick on a huge line.
        clipped = [text[: 256 * self._kept] for text in texts]
        try:
            encoding = self._encode(clipped)
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(
                f"{where}: cannot be tokenized ({error}). Check --tokenizer."
            ) from error
        if not encoding.ids:
            raise InputError(f"{where}: gives no tokens. Remove it, or check --tokenizer.")
        return self.feed(encoding.ids, encoding.type_ids, where)

    def feed(self, ids: Sequence[int], types: Sequence[int], where: str) -> Feed:
        missing = (0, self.length - len(ids) if self.pads else 0)
        tokens = {
            "ids": np.pad(ids, missing, constant_values=self.tokenizer.pad_id),
            "types": np.pad(types, missing),
            "mask": np.pad([1] * len(ids), missing),
        }
        arrays = {spec.name: fill(spec, self._roles[spec.name], tokens) for spec in self._inputs}
        return conform(arrays, self._inputs, where)


def _load_tokenizer(source: Path, context: Context) -> Tokenizer:
    path = context.tokenizer_file()
    if path is None:
        raise InputError(
            f"{source}: text needs the model's tokenizer. "
            "Put its tokenizer.json beside the model, or give --tokenizer FILE."
        )
    return Tokenizer(path)


def _longest(tokenizer: Tokenizer, context: Context) -> int:
    config = context.config("config.json")
    limits = (
        tokenizer.max_length,
        context.config("tokenizer_config.json").get("model_max_length"),
        config.get("max_position_embeddings") or config.get("n_positions"),
    )
    return min([LONGEST, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])


def _is_causal(context: Context, *, closes_text: bool) -> bool:
    """Without a cache or a config to tell, an encoder is known by its closing special token."""
    if context.loop:
        return context.loop == "causal"
    if "cache" in map(role_of, context.inputs):
        return True
    if architectures := str(context.config("config.json").get("architectures") or ""):
        return "CausalLM" in architectures or "LMHead" in architectures
    per_text = any(spec.shape and len(spec.shape) < 3 for spec in context.outputs[:1])
    return not closes_text and not per_text


def _rows(
    path: Path, passages: Sequence[Passage], encoder: _Encoder, splits_pairs: bool
) -> Sequence[Sample]:
    each = len(passages[0].texts) if passages and splits_pairs else 1

    def sample(index: int) -> Sample:
        line, texts, cells = passages[index // each]
        where = f"{path}, line {line}"
        if each == 1:
            return Sample(where, lambda: encoder.encode(texts, where), file=path, cells=cells)
        # Both texts have the row's identity, so that no division of the samples parts them.
        own, identity = [texts[index % each]], partial(hash_text, texts, encoder.length)
        return Sample(where, lambda: encoder.encode(own, where), identity, path, cells)

    return Lazy(each * len(passages), sample)


def _chats(
    path: Path, chats: Sequence[Chat], encoder: _Encoder, context: Context
) -> Sequence[Sample]:
    template = find_template(context)
    if template is None:
        context.notes.append(f"{path}: the model has no chat template, so the turns were joined.")
    else:
        context.notes.append(
            f"{path}: each chat went through the template in {template.path.name}."
        )

    def sample(index: int) -> Sample:
        line, messages = chats[index]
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
    path: Path, passages: Sequence[Passage], encoder: _Encoder, context: Context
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
        return Sample(where, lambda: encoder.feed(ids, [0] * len(ids), where), file=path)

    return Lazy(-(-len(tokens) // step), sample)


def _takes_strings(context: Context) -> bool:
    return len(context.inputs) == 1 and context.inputs[0].dtype.kind in "OSU"


def _strings(path: Path, context: Context) -> Sequence[Sample]:
    """For a model that has its tokenizer inside."""
    (spec,) = context.inputs
    passages = read_passages(path, context)

    def sample(index: int) -> Sample:
        line, texts, cells = passages[index]
        where = f"{path}, line {line}"
        arrays = {spec.name: np.array(" ".join(texts), object, ndmin=len(spec.shape or ()))}
        return Sample(where, lambda: conform(arrays, [spec], where), file=path, cells=cells)

    return Lazy(len(passages), sample)


READER = Reader("text", (".txt", ".csv", ".tsv", ".jsonl"), read, only_for=_takes_text)
