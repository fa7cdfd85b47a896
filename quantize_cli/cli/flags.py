"""Every flag, declared once. A command lists the ones that it takes."""

from dataclasses import dataclass
from typing import Any

from quantize_cli.recipe import values
from quantize_cli.recipe.keywords import READERS
from quantize_cli.recipe.task_names import LAYOUTS
from quantize_cli.recipe.variants import VARIANTS, read_variants


@dataclass(frozen=True)
class Flag:
    name: str
    metavar: str | None
    """None for an on/off flag."""
    help: str
    short: str | None = None
    repeatable: bool = False
    choices: tuple[str, ...] = ()

    @property
    def takes_path(self) -> bool:
        return self.metavar is not None and any(
            word in self.metavar for word in ("FILE", "PATH", "DIR")
        )

    @property
    def read(self) -> values.ValueReader[Any]:
        if self.name in READERS:
            return READERS[self.name]
        if self.name == "variants":
            return read_variants
        if self.metavar is None:
            return values.flag
        return values.several(values.text) if self.repeatable else values.text


def _many(name: str, metavar: str, help: str) -> Flag:
    return Flag(name, metavar, f"{help} Repeatable.", repeatable=True)


def _one_of(name: str, help: str) -> Flag:
    read = READERS[name]
    assert isinstance(read, values.OneOf)
    choices = tuple(read.names)
    return Flag(name, "NAME", f"{help}: {', '.join(choices)}.", choices=choices)


GROUPS: dict[str, tuple[Flag, ...]] = {
    "Model": (
        Flag("revision", "REF", "For a Hugging Face name: the branch, tag or commit to fetch."),
    ),
    "Output": (
        Flag(
            "output", "PATH", "Where to write. Default: <stem>.int8.onnx, or <folder>.int8.", "-o"
        ),
        Flag("output_dir", "DIR", "Write into this folder, creating it if need be."),
        Flag("variants", "NAME,...", f"Write several formats at once: {', '.join(VARIANTS)}."),
        Flag("skip_existing", None, "Keep an output made from the same model, data and options."),
        _many("report", "FILE", "Write a .json, .html or .md report."),
        Flag("json", None, "Print JSON, and nothing else, on stdout."),
        Flag("config", "FILE", "Read options from a TOML file. The command line wins."),
        Flag("save_config", "FILE", "Save the options and the search's choices, for --config."),
        Flag("quiet", None, "Print only errors.", "-q"),
        Flag("verbose", None, "Print each step, more detail, and tracebacks.", "-v"),
    ),
    "Data": (
        _many(
            "data",
            "PATH",
            "Samples: arrays, images, text, audio, a table, FILE.py:function or 'random'. "
            "INPUT=PATH feeds one input. Default: calibration_data/<stem>/.",
        ),
        Flag("samples", "N", "Use at most N samples, the held-out ones included."),
        Flag("batch_size", "N", "Samples in each calibration run."),
        _many("input_shape", "NAME:SHAPE", "Fix an input's shape, as in images:1x3x224x224."),
        Flag("seed", "N", "Seed for the choice of samples."),
        _many("eval_data", "PATH", "Check on at most --samples of these, and hold none out."),
        Flag("labels", "PATH", "The right answers to --eval-data, for the task's score."),
        Flag("metric", "FILE.py:NAME", "A function that scores the outputs; higher is better."),
    ),
    "Images": (
        Flag("preprocess", "imagenet|FILE", "A preset, or a processor's or timm's JSON file."),
        Flag("size", "HxW", "Image size. Default: the model's."),
        _one_of("resize", "How to reach that size"),
        Flag("mean", "A,B,C", "Subtracted from each channel."),
        Flag("std", "A,B,C", "Divides each channel."),
        Flag("pixel_range", "1|255", "The value of white, before --mean and --std."),
        Flag("bgr", None, "Channels in blue, green, red order."),
        Flag("gray", None, "Convert to grey."),
    ),
    "Text": (
        Flag("tokenizer", "FILE", "A tokenizer.json. Default: the one beside the model."),
        Flag("text_column", "NAME", "The column or key that holds the text, or FIRST,SECOND."),
        Flag("max_length", "N", "Cut texts to N tokens."),
        Flag("pad_to", "N|none", "Pad texts to N tokens. Default: as the model's files say."),
        Flag("pad_token", "TOKEN", "The token to pad with. Default: the tokenizer's."),
    ),
    "Sound": (Flag("sample_rate", "HZ", "The rate that the model takes. Default: its config's."),),
    "Task": (
        _one_of("task", "What the model does, which decides how it is judged"),
        Flag("decode", "LAYOUT|FILE.py:NAME", f"How a detector gives boxes: {', '.join(LAYOUTS)}."),
        Flag("alphabet", "FILE", "The characters of a CTC model. Default: its own list."),
        _many("state", "INPUT=OUTPUT", "This output is that input of a stream's next call."),
        _many("outputs", "GLOB", "Judge only these outputs. The others stay in the file."),
        Flag("driver", "FILE.py:NAME", "A function that runs the models on one sample."),
    ),
    "Ranges": (
        _one_of("method", "How activation thresholds are chosen"),
        Flag("percentile", "PERCENT", "The share that --method percentile keeps."),
        _many("stats", "FILE", "Save calibration here, or reuse it. Several files are merged."),
    ),
    "Effort": (_one_of("effort", "How hard to work for accuracy"),),
    "Scope": (
        _many("exclude", "GLOB", "Leave nodes with these names in float."),
        _many("exclude_op", "TYPE", "Leave this operator in float."),
        _many("include", "GLOB", "Quantize only nodes with these names."),
        Flag("per_tensor", None, "One scale for each weight, not one for each channel."),
        Flag("overrides", "FILE", "Fixed ranges, shared scales and precisions; see analyze."),
    ),
    "Format": (
        _one_of("target", "Where the model will run"),
        _one_of("mode", "Ranges from data, found at run time, or storage only"),
        _one_of("weights", "Weight type"),
        Flag("block_size", "N", "int4 weights that share a scale."),
        _one_of("activations", "Activation type"),
        _one_of("form", "Plain Q/DQ, any standard operators, or onnxruntime's own too"),
        Flag("simulate_bits", "N", "Write a fake-quantized model of 2 to 16 bits, for study."),
    ),
    "Speed": (
        Flag("tune", None, "Time the model, and keep integer compute only where it wins."),
        Flag("prune_width", "SHARE", "Keep this share of the heads' and channels' work, or auto."),
        Flag("prune_tokens", "SHARE", "Keep this share of an encoder's tokens, or auto."),
        Flag("prune_layers", "N,N,...", "The layers to prune at, counted from 1."),
        _one_of("prune_score", "What ranks the tokens"),
        Flag("prune_keep_first", None, "Never prune the first token. On by default."),
        Flag("prune_keep_order", None, "Leave the kept tokens in their order."),
        Flag("prune_merge", None, "Fold each dropped token into a similar one. On by default."),
        Flag("threads", "N", "Threads to run on. Default: every core."),
        Flag("provider", "NAME", "The onnxruntime provider to calibrate and check on."),
    ),
    "Gates": (
        Flag("min_sqnr", "DB", "Fail if any output is under this SQNR. Also sets the floor."),
        Flag("min_agreement", "PERCENT", "Fail under this agreement. Also sets the task's floor."),
        Flag("max_drop", "PERCENT", "Fail if the task score loses more than this share."),
        Flag(
            "min_speedup",
            "X",
            "Make the most faithful model that is this many times faster, or fail.",
        ),
        Flag(
            "max_size",
            "SIZE",
            "Make the most faithful model within this size, as in 25MB, or fail.",
        ),
        Flag("strict", None, "Fail if there is any warning."),
    ),
}

FLAGS = {flag.name: flag for group in GROUPS.values() for flag in group}
GROUP_OF = {flag.name: title for title, group in GROUPS.items() for flag in group}


def select(*wanted: str) -> list[Flag]:
    """Flags by their own name or their group's, in the order of the table."""
    return [flag for name, flag in FLAGS.items() if name in wanted or GROUP_OF[name] in wanted]
