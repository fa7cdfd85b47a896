"""Fetches public models by name and exports them to ONNX, as their users would."""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

TOKENS = {0: "batch", 1: "length"}
BATCH = {0: "batch"}
_CONFIGS = "config.json", "tokenizer_config.json"
_TOKEN_INPUTS = "input_ids", "attention_mask", "token_type_ids"


@dataclass(frozen=True)
class Export:
    repo: str
    loader: str  # a transformers class, or "timm", or "onnx" for the hub's own file
    inputs: str = "text"
    output: str = "logits"  # several are separated by spaces
    output_axes: int = 1  # how many leading axes of the output are dynamic
    extras: tuple[str, ...] = ()  # files that an export has beside the model


EXPORTS = {
    "resnet18": Export("timm/resnet18.a1_in1k", "timm", "image"),
    "efficientnet": Export("timm/efficientnet_b0.ra_in1k", "timm", "image"),
    "mobilenet": Export("timm/mobilenetv3_large_100.ra_in1k", "timm", "image"),
    "modernbert": Export(
        "answerdotai/ModernBERT-base", "AutoModel", output="last_hidden_state", output_axes=2
    ),
    "minilm": Export("Xenova/all-MiniLM-L6-v2", "onnx"),
    "distilbert": Export(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "vit": Export("google/vit-base-patch16-224", "AutoModelForImageClassification", "image"),
    "distilgpt2": Export("distilbert/distilgpt2", "AutoModelForCausalLM", output_axes=2),
    "resnet50": Export("microsoft/resnet-50", "AutoModelForImageClassification", "image"),
    "whisper-tiny": Export("openai/whisper-tiny", "WhisperModel", "mel", "last_hidden_state"),
    "wav2vec2": Export(
        "facebook/wav2vec2-base-960h",
        "AutoModelForCTC",
        "wave",
        output_axes=2,
        extras=("config.json", "vocab.json"),
    ),
    "detr": Export(
        "facebook/detr-resnet-50",
        "AutoModelForObjectDetection",
        "scene",
        "logits pred_boxes",
        extras=("config.json",),
    ),
    "reranker": Export(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        "pair",
        extras=_CONFIGS,
    ),
    "ner": Export(
        "dslim/bert-base-NER", "AutoModelForTokenClassification", "pair", "logits", 2, _CONFIGS
    ),
    "squad": Export(
        "distilbert/distilbert-base-cased-distilled-squad",
        "AutoModelForQuestionAnswering",
        output="start_logits end_logits",
        output_axes=2,
        extras=_CONFIGS,
    ),
    "siglip": Export(
        "google/siglip-base-patch16-224",
        "AutoModel",
        "towers",
        "logits_per_image logits_per_text text_embeds image_embeds",
        extras=(*_CONFIGS, "tokenizer.json"),
    ),
    "smollm2": Export("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", output_axes=2),
}

# Input name: (example shape, dynamic axes).
INPUTS: dict[str, dict[str, tuple[tuple[int, ...], dict[int, str]]]] = {
    "image": {"pixel_values": ((2, 3, 224, 224), BATCH)},
    "scene": {"pixel_values": ((1, 3, 480, 640), {0: "batch", 2: "height", 3: "width"})},
    "text": {"input_ids": ((2, 16), TOKENS), "attention_mask": ((2, 16), TOKENS)},
    "pair": dict.fromkeys(_TOKEN_INPUTS, ((2, 16), TOKENS)),
    "towers": {
        "input_ids": ((2, 64), {0: "texts", 1: "length"}),
        "pixel_values": ((3, 3, 224, 224), {0: "pictures"}),
    },
    "mel": {"input_features": ((1, 80, 3000), BATCH)},
    "wave": {"input_values": ((2, 16000), {0: "batch", 1: "samples"})},
}


def export(name: str, folder: Path) -> None:
    """Writes `model.onnx` last, so that its presence means that the folder is complete."""
    spec = EXPORTS[name]
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / "model.partial"
    if spec.loader == "onnx":
        shutil.copyfile(hf_hub_download(spec.repo, "tokenizer.json"), folder / "tokenizer.json")
        shutil.copyfile(hf_hub_download(spec.repo, "onnx/model.onnx"), partial)
    else:
        load = _timm if spec.loader == "timm" else _transformers
        _trace(spec, *load(spec, folder), partial)
    partial.rename(folder / "model.onnx")


def _timm(spec: Export, folder: Path) -> tuple[Any, Callable[..., Any]]:
    import timm

    network = timm.create_model(f"hf-hub:{spec.repo}", pretrained=True)
    settings = network.pretrained_cfg
    side = settings["input_size"][-1]
    config = {
        "do_resize": True,
        "size": {"shortest_edge": int(side / settings["crop_pct"])},
        "resample": 3,
        "do_center_crop": True,
        "crop_size": {"height": side, "width": side},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": settings["mean"],
        "image_std": settings["std"],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(config, indent=2))
    return network, network


def _transformers(spec: Export, folder: Path) -> tuple[Any, Callable[..., Any]]:
    import torch
    import transformers

    if spec.inputs in ("text", "pair"):  # some repositories hold only a vocabulary
        tokenizer = transformers.AutoTokenizer.from_pretrained(spec.repo)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    else:
        config = "preprocessor_config.json"
        shutil.copyfile(hf_hub_download(spec.repo, config), folder / config)
    for extra in spec.extras:
        shutil.copyfile(hf_hub_download(spec.repo, extra), folder / extra)
    network = getattr(transformers, spec.loader).from_pretrained(
        spec.repo, attn_implementation="eager", dtype=torch.float32
    )
    network.config.use_cache = False
    if spec.inputs == "mel":
        network = network.encoder
    names = INPUTS[spec.inputs]

    def call(*inputs: Any) -> Any:
        outputs = network(**dict(zip(names, inputs, strict=True)))
        return tuple(outputs[name] for name in spec.output.split())

    return network, call


def _trace(spec: Export, network: Any, call: Callable[..., Any], path: Path) -> None:
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = network

        def forward(self, *inputs: Any) -> Any:
            return call(*inputs)

    inputs = INPUTS[spec.inputs]
    examples = {
        name: torch.ones(shape, dtype=torch.int64 if name in _TOKEN_INPUTS else torch.float32)
        for name, (shape, _) in inputs.items()
    }
    if "attention_mask" in examples:
        examples["attention_mask"][1, -4:] = 0  # an all-ones mask may be traced away
    axes = {name: dynamic for name, (_, dynamic) in inputs.items()}
    for output in spec.output.split():
        axes[output] = {axis: TOKENS[axis] for axis in range(spec.output_axes)}
    if spec.inputs == "towers":
        pictures, texts = {0: "pictures"}, {0: "texts"}
        axes |= {"image_embeds": pictures, "logits_per_image": pictures | {1: "texts"}}
        axes |= {"text_embeds": texts, "logits_per_text": texts | {1: "pictures"}}
    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            tuple(examples.values()),
            str(path),
            input_names=list(inputs),
            output_names=spec.output.split(),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    for model in sys.argv[2:]:
        export(model, Path(sys.argv[1]) / model)
