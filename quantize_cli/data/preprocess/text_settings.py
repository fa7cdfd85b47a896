"""What the files beside a text model say about how its texts are cut, padded and begun."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantize_cli.data.formats.text_columns import DOCUMENTS, QUERIES
from quantize_cli.data.preprocess.configs import named_architecture
from quantize_cli.data.preprocess.embedder import Embedder, embedder_of
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import Context, column_key
from quantize_cli.errors import InputError
from quantize_cli.support.files import read_config

LONGEST = 512  # BERT's limit. Longer texts cost time and change few ranges.

_NO_LIMIT = 1 << 24  # transformers writes a far larger number for none.
_PADDED_TO_THE_END = ("siglip", "clip")
"""Model types whose pipelines pad each text to the last position, and give no mask."""
_USUAL_PAD_TOKENS = ("[PAD]", "<pad>")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Tokenizer
    model: Mapping[str, Any]
    """`config.json`, with a text tower's own settings at the top level."""
    tokens: Mapping[str, Any]
    """`tokenizer_config.json`."""
    embedder: Embedder

    @property
    def longest(self) -> int:
        positions = self.model.get("max_position_embeddings") or self.model.get("n_positions")
        stated = self.tokens.get("model_max_length")
        limits = [LONGEST, self.tokenizer.max_length, stated]
        if own := self.embedder.settings:  # Its limit is followed however long it is.
            limits = [own.get("document_length") or own.get("max_seq_length") or stated]
        usable = (x for x in (*limits, positions) if isinstance(x, int) and 0 < x < _NO_LIMIT)
        return min(usable, default=LONGEST)

    @property
    def is_siglip(self) -> bool:
        return str(self.model.get("model_type")).startswith("siglip")

    @property
    def pad_token(self) -> str | None:
        token = self.tokens.get("pad_token")
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else self.tokenizer.padding.get("pad_token")

    @property
    def pair_evidence(self) -> str | None:
        """Why the model is known to read two texts at once."""
        classifies = named_architecture(self.model, "ForSequenceClassification")
        if classifies and "entailment" in str(self.model.get("id2label")).lower():
            return "config.json names the label entailment"
        marks = {"sbert_ce_default_activation_function", "sentence_transformers"}
        if classifies and marks & self.model.keys():
            return "config.json describes a cross-encoder"
        return named_architecture(self.model, "ForQuestionAnswering")

    def length_without_mask(self, where: object) -> int | None:
        """What texts are padded to, for a model that cannot tell padding from text."""
        strategy = self.tokenizer.padding.get("strategy")
        if str(self.model.get("model_type")).startswith(_PADDED_TO_THE_END):
            return int(self.model.get("max_position_embeddings") or (64 if self.is_siglip else 77))
        if isinstance(strategy, dict) and isinstance(strategy.get("Fixed"), int):
            return int(strategy["Fixed"])
        if self.pad_token is None and self.model.get("pad_token_id") is None:
            return None  # Nothing could pad its texts.
        raise InputError(
            f"{where}: the model takes no attention mask, so padding changes its answers, and its "
            "files do not say how far texts are padded in use. Give --pad-to LENGTH, or "
            "--pad-to none if each text runs unpadded."
        )

    def pad_id(self, asked: str | None, is_masked: bool, where: object) -> int:
        if (token := asked or self.pad_token) is not None:
            if (found := self.tokenizer.id_of(token)) is None:
                raise InputError(
                    f"{where}: the tokenizer has no token {token!r} to pad with. "
                    "Name one of its tokens with --pad-token."
                )
            return found
        given = self.tokenizer.padding.get("pad_id"), self.model.get("pad_token_id")
        known = *given, *map(self.tokenizer.id_of, _USUAL_PAD_TOKENS), 0 if is_masked else None
        if (found := next((x for x in known if isinstance(x, int)), None)) is None:
            raise InputError(
                f"{where}: the model reads its padding, and no file names the token for it. Give "
                "--pad-token TOKEN, or put the model's tokenizer_config.json beside it."
            )
        return found

    def mask_id(self, asked: str | None, where: object) -> int:
        token = self.tokens.get("mask_token")
        names = (
            asked,
            token.get("content") if isinstance(token, dict) else token,
            "[MASK]",
            "<mask>",
        )
        known = (self.tokenizer.id_of(name) for name in names if isinstance(name, str))
        if (found := next((x for x in known if x is not None), None)) is None:
            raise InputError(
                f"{where}: the model fills up its queries with a mask token, and no file names "
                "one. Put its tokenizer_config.json beside it."
            )
        return found

    def prompts(self, role: str | None) -> list[str]:
        """Those that may begin a text with this role, which is a column's name or None."""
        named, default = self.embedder.prompts, self.embedder.settings.get("default_prompt_name")
        key = column_key(role or "")
        keys = ("query",) if key in QUERIES else _DOCUMENT_PROMPTS if key in DOCUMENTS else (key,)
        if own := [named[name] for name in keys if name in named]:
            return own[:1]
        if default or role:
            return [named.get(str(default), "")]
        # Nothing says which of them a text gets in use, so the samples take turns.
        has_all = any(name in named for name in _DOCUMENT_PROMPTS)
        return list(dict.fromkeys([*named.values(), *[""] * (not has_all)]))


def text_settings(tokenizer: Tokenizer, context: Context) -> TextSettings:
    def of_tokenizer(name: str) -> dict[str, Any]:
        path = tokenizer.path.with_name(name)
        return read_config(path) if path.is_file() else context.config(name)

    model = context.config("config.json")
    tower = model.get("text_config")
    tokens = of_tokenizer("tokenizer_config.json")
    if not tokens.get("pad_token"):
        tokens["pad_token"] = of_tokenizer("special_tokens_map.json").get("pad_token")
    if isinstance(tower, dict):
        model |= {key: value for key, value in tower.items() if value is not None}
    return TextSettings(tokenizer, model, tokens, embedder_of(context))
