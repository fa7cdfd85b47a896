"""Gives a chat model's export the settings with which onnxruntime-genai runs it on the CPU."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from quantize_cli.drivers.greedy import greedy_from
from quantize_cli.folder.layouts import GENAI_CONFIG
from quantize_cli.support.files import read_config

_USUAL_CONTEXT = 4096
_TOKENS = ("bos_token", "eos_token")


def suit_genai(folder: Path, checkpoint: Mapping[str, Any]) -> None:
    path = folder / GENAI_CONFIG
    config = read_config(path) if path.exists() else _from_graph(folder / "model.onnx", checkpoint)
    if not config:
        return
    model, search = config["model"], config.setdefault("search", {})
    model["decoder"].setdefault("session_options", {})["provider_options"] = []
    # genai refuses a family that it does not know, and expects another cache of GPT-2's.
    # Only Phi's name matters, for the angles that it switches on a long text.
    if not str(model.get("type")).startswith("phi"):
        model["type"] = "decoder"
    longest = min(model.get("context_length", 1 << 30), greedy_from(checkpoint).longest)
    model["context_length"] = search["max_length"] = (
        _USUAL_CONTEXT if longest >= 1 << 30 else longest
    )
    path.write_text(json.dumps(config, indent=2) + "\n")
    _name_special_tokens(folder, model)


def _from_graph(file: Path, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Empty unless its cache has genai's usual names."""
    if not file.exists():
        return {}
    inputs = onnx.load_model(file, format="protobuf", load_external_data=False).graph.input
    if not (
        keys := [
            x for x in inputs if x.name.startswith("past_key_values.") and x.name.endswith(".key")
        ]
    ):
        return {}
    shape = [size.dim_value for size in keys[0].type.tensor_type.shape.dim]
    ends = sorted(greedy_from(checkpoint).ends) or [0]
    decoder = {"filename": file.name, "num_hidden_layers": len(keys)}
    decoder |= {"num_key_value_heads": shape[1], "head_size": shape[-1]}
    tokens = {
        "bos_token_id": checkpoint.get("bos_token_id") or 0,
        "eos_token_id": ends,
        "pad_token_id": ends[0],
    }
    model = {"decoder": decoder, "vocab_size": checkpoint.get("vocab_size"), **tokens}
    return {"model": model, "search": {"past_present_share_buffer": False}}


def _name_special_tokens(folder: Path, model: Mapping[str, Any]) -> None:
    """genai's tokenizer needs what older checkpoints leave to transformers' defaults."""
    path, tokenizer = folder / "tokenizer_config.json", folder / "tokenizer.json"
    settings = read_config(path) if path.exists() else {}
    if "tokenizer_class" in settings or not tokenizer.exists():
        return
    added = {
        x["id"]: x["content"] for x in json.loads(tokenizer.read_bytes()).get("added_tokens", ())
    }
    ids = {name: model.get(f"{name}_id") for name in _TOKENS}
    named = {name: added.get(x[0] if isinstance(x, list) else x) for name, x in ids.items()}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | named | settings
    path.write_text(
        json.dumps({key: x for key, x in settings.items() if x is not None}, indent=2) + "\n"
    )
