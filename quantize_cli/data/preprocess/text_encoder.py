"""From a text, or a pair of texts, to one model's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantize_cli.data.preprocess.text_settings import text_settings
from quantize_cli.data.preprocess.token_inputs import fill, role_of, token_roles
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import Context, is_embedder
from quantize_cli.data.shaping.conform import conform, fixed_batch, fixed_size, show_inputs
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed, TensorSpec

WINDOW = 128  # Shorter runs give more samples, with less context each.


class TextEncoder:
    def __init__(self, source: Path, context: Context) -> None:
        self._inputs, self._roles = context.inputs, token_roles(context.inputs)
        ids, options = self._ids_input(source), context.options
        self.tokenizer = _load_tokenizer(source, context)
        self.settings = settings = text_settings(self.tokenizer, context)
        self.is_causal = _is_causal(context, closes_text=bool(self.tokenizer.closing))
        # SigLIP reads its last position, and is given no mask even by an export that takes one.
        self._sees_padding = settings.is_siglip
        is_masked = "mask" in self._roles.values() and not self._sees_padding
        asked, fixed = options.max_length, fixed_size(ids, -1)
        if options.pad_to is not None:
            if context.continues_text or fixed not in (None, options.pad_to):
                raise InputError(f"--pad-to does not suit {show_inputs([ids])}. Leave it out.")
            fixed = options.pad_to or None
        elif not (fixed or is_masked or self.is_causal or context.loop):
            fixed = settings.length_without_mask(source)
        if asked and fixed and asked > fixed:
            raise InputError(f"--max-length {asked} is more than the {fixed} tokens of a sample.")
        self.length: int = fixed or asked or settings.longest
        self.window = fixed or asked or min(self.length, WINDOW)
        self.pad_id = None
        if fixed or fixed_batch(ids) > 1:
            self.pad_id = settings.pad_id(options.pad_token, is_masked or self.is_causal, source)
            context.used.add("pad_token")
        self._kept = asked or self.length
        if self._kept <= len(self.tokenizer.opening + self.tokenizer.closing):
            raise InputError(
                f"A length of {self._kept} leaves no room for text. Raise --max-length."
            )
        self._encode = self.tokenizer.cutting_at(self._kept)
        context.used.update(("tokenizer", "max_length", "pad_to"))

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

    def encode(self, texts: Sequence[str], where: str, prompt: str = "") -> Feed:
        embedder = self.settings.embedder
        # ColBERT's markers are tokens, which a tokenizer may not find in a text.
        marker = self.tokenizer.id_of(prompt) if embedder.by_token else None
        texts = [prompt * (marker is None) + texts[0], *texts[1:]]
        # Far more characters than can be kept, yet few enough to be quick on a huge line.
        clipped = [text[: 256 * self._kept] for text in texts]
        if embedder.settings.get("do_lower_case"):
            clipped = [text.lower() for text in clipped]
        try:
            encoding = self._encode(clipped)
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(
                f"{where}: cannot be tokenized ({error}). Check --tokenizer."
            ) from error
        if not encoding.ids:
            raise InputError(f"{where}: gives no tokens. Remove it, or check --tokenizer.")
        if embedder.by_token:
            return self._marked(list(encoding.ids), prompt, marker, where)
        return self.feed(encoding.ids, encoding.type_ids, where)

    def _marked(self, ids: list[int], prompt: str, marker: int | None, where: str) -> Feed:
        embedder, start = self.settings.embedder, len(self.tokenizer.opening)
        expansion = embedder.expansion if prompt == embedder.prompts.get("query", "") else None
        length = min(self._kept, expansion.length) if expansion else self._kept
        ids[start:start] = [] if marker is None else [marker]
        del ids[length - len(self.tokenizer.closing) : len(ids) - len(self.tokenizer.closing)]
        if expansion is None:
            return self.feed(ids, [0] * len(ids), where)
        added = [self.settings.mask_id(expansion.token, where)] * (length - len(ids))
        return self.feed(ids + added, [0] * length, where, len(added) * (not expansion.is_attended))

    def feed(self, ids: Sequence[int], types: Sequence[int], where: str, hidden: int = 0) -> Feed:
        """Attention does not see the last so many of the tokens."""
        seen = np.arange(len(ids)) < len(ids) - hidden
        gap = 0 if self.pad_id is None else self.length - len(ids)
        missing = (gap, 0) if self.settings.tokens.get("padding_side") == "left" else (0, gap)
        tokens = {
            "ids": np.pad(ids, missing, constant_values=self.pad_id or 0),
            "types": np.pad(types, missing),
            "mask": np.pad(seen.astype(int), missing, constant_values=int(self._sees_padding)),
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


def _is_causal(context: Context, *, closes_text: bool) -> bool:
    """Whether it continues a text. With nothing else to tell, an encoder closes its texts."""
    if context.loop:
        return context.continues_text
    if context.splits_pairs or (context.model_path and is_embedder(context.model_path)):
        return False
    architectures = str(context.config("config.json").get("architectures") or "")
    if "Classification" not in architectures and "cache" in map(role_of, context.inputs):
        return True
    if architectures:
        return "CausalLM" in architectures or "LMHead" in architectures
    per_text = any(spec.shape and len(spec.shape) < 3 for spec in context.outputs[:1])
    return not closes_text and not per_text
