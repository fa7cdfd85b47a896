"""The programs that turn safetensors into ONNX. Adding one adds a row.

Each runs in a process of its own, offline, on a folder that holds no code and no pickle.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from quantize_cli.folder.companions import companions_of
from quantize_cli.support.files import list_files, read_config

SETTINGS = re.compile(
    r"[^/]+\.(json|txt|jinja|model|spm|md)|(LICEN[CS]E|NOTICE)[^/]*"
    r"|\d+_\w+/[^/]+\.(json|safetensors)"
)
"""Configs, tokenizers and terms, and the modules of sentence-transformers. Never code."""
_TASKS = {
    # Optimum's, by the end of an architecture's name.
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "MarianMTModel": "text2text-generation-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
}
_CAUSAL = "text-generation-with-past"


class ExportFailure(Exception):
    """The last thing that the program said."""


@dataclass(frozen=True)
class Safetensors:
    folder: Path
    config: Mapping[str, Any]
    is_embedder: bool

    @classmethod
    def linked(
        cls, source: Path, folder: Path, is_embedder: bool, unwanted: Collection[Path]
    ) -> "Safetensors":
        """A view of the source with only its weights and settings, and no samples."""
        config, (companions, _) = (
            read_config(source / "config.json"),
            companions_of(source, (), (), unwanted),
        )
        weights = (x.relative_to(source) for x in source.glob("*.safetensors*"))
        for file in {*weights, *(x for x in companions if SETTINGS.fullmatch(x.as_posix()))}:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).symlink_to((source / file).absolute())
        return cls(folder, config, is_embedder)

    @property
    def task(self) -> str:
        names = "" if self.is_embedder else " ".join(self.config.get("architectures") or ())
        return next((x for end, x in _TASKS.items() if names.endswith(end)), "feature-extraction")

    @property
    def is_causal(self) -> bool:
        return self.task == _CAUSAL

    @property
    def has_16_bits(self) -> bool:
        return "16" in str(self.config.get("dtype") or self.config.get("torch_dtype"))

    @property
    def in_half(self) -> bool:
        """Whether to export in float16, which takes a GPU's graph. Only experts differ there."""
        return self.has_16_bits and not any("expert" in key for key in self.config)

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))


class Exporter(NamedTuple):
    name: str
    module: str
    arguments: Callable[[Safetensors, Path], Sequence[object]]
    only_causal: bool = True

    def suits(self, weights: Safetensors) -> bool:
        return weights.is_causal or not self.only_causal

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None

    def export(self, weights: Safetensors, output: Path) -> None:
        # Exporters write their arguments into the file, which must hold no path of this machine.
        arguments = self.arguments(weights, Path(output.name))
        run_offline(["-m", self.module, *arguments], output.parent)
        for file in list_files(weights.folder):  # Exporters drop some, and loaders need them.
            copy = output / file.relative_to(weights.folder)
            is_weights = file.parent == weights.folder and ".safetensors" in file.name
            if not is_weights and not (file.name == "config.json" and copy.exists()):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


def _mobius(weights: Safetensors, output: Path) -> Sequence[object]:
    provider, kind = ("cuda", "f16") if weights.in_half else ("cpu", "f32")
    how = "--ep", provider, "--dtype", kind, "--runtime", "ort-genai"
    return "build", "--config", weights.folder.name, *how, output


def _builder(weights: Safetensors, output: Path) -> Sequence[object]:
    provider, kind = ("cuda", "fp16") if weights.in_half else ("cpu", "fp32")
    how = "-e", provider, "-p", kind, "--extra_options", "hf_token=false", "hf_remote=false"
    return "-i", weights.folder.name, "-o", output, *how


def _optimum(weights: Safetensors, output: Path) -> Sequence[object]:
    how = "--task", weights.task, "--library-name", "transformers"
    return "export", "onnx", "--model", weights.folder.name, *how, output


EXPORTERS = (
    # The lightest on memory first.
    Exporter("mobius", "mobius", _mobius),
    Exporter("onnxruntime-genai's builder", "onnxruntime_genai.models.builder", _builder),
    Exporter("Optimum", "optimum.commands.optimum_cli", _optimum, only_causal=False),
)


def run_offline(arguments: Sequence[object], folder: Path) -> None:
    """Python, which imports nothing from the folder that it runs in."""
    quiet = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1", "PYTHONSAFEPATH": "1"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | quiet,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        said = [x for x in done.stderr.splitlines() if "Error" in x] or done.stderr.splitlines()
        killed = "it was killed, probably for lack of memory"
        raise ExportFailure(killed if done.returncode < 0 or not said else said[-1].strip()[:200])
