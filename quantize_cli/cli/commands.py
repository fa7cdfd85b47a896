"""The four commands: what each says of itself, and which flags it takes."""

import dataclasses

from quantize_cli.cli import actions, batch
from quantize_cli.cli.flags import FLAGS, GROUPS, select
from quantize_cli.cli.parser import Command

_READING = ("Model", "Data", "Images", "Text", "Sound", "Task", "threads", "provider")
_PRINTING = ("json", "config", "quiet", "verbose")

_OVERRIDES_OUTPUT = dataclasses.replace(
    FLAGS["output"],
    metavar="FILE",
    help="The overrides file. Default: <stem>.overrides.toml beside the model.",
)
_FLOORS = [
    dataclasses.replace(FLAGS[name], help=f"The {figure} that the overrides should reach.")
    for name, figure in (("min_sqnr", "SQNR"), ("min_agreement", "agreement"))
]
_RULES = dataclasses.replace(
    FLAGS["target"], help=f"Check the rules of a target: {', '.join(FLAGS['target'].choices)}."
)

SUBCOMMANDS = {
    "inspect": Command(
        actions.show_model,
        about="Show inputs, outputs, layers, what is quantized and which kernels run.",
        models=["MODEL"],
        flags=[*select("Model", "json", "verbose"), _RULES, *select("provider")],
        examples=[
            "quantize inspect model.int8.onnx",
            "quantize inspect model.int8.onnx --target tensorrt --json",
        ],
    ),
    "compare": Command(
        actions.compare_models,
        about="Measure the accuracy, speed and size of any tool's output.",
        models=["FLOAT", "OTHER"],
        flags=select("report", *_PRINTING, *_READING, "target", "Gates"),
        examples=[
            "quantize compare model.onnx theirs.onnx --data samples.npy",
            "quantize compare model.onnx theirs.onnx --min-sqnr 25 --report report.html",
        ],
    ),
    "analyze": Command(
        actions.analyze_model,
        about="Rank the layers by the accuracy they lose, and write an overrides file.",
        models=["MODEL"],
        flags=[
            _OVERRIDES_OUTPUT,
            *select(*_PRINTING, *_READING, "Ranges", "Effort", "Scope", "Format"),
            *_FLOORS,
        ],
        not_from_config=["output"],  # There it names the quantized model.
        examples=[
            "quantize analyze model.onnx --data samples.npy --min-sqnr 30",
            "quantize model.onnx --data samples.npy --overrides model.overrides.toml",
        ],
    ),
}

ROOT = Command(
    batch.quantize_models,
    about="Make ONNX models smaller and faster, and check that they are still right.\n\n"
    "Exit codes: 0 done, 1 a gate was missed or nothing could be quantized, 2 bad usage or "
    "input, 3 a fault in the tool, 130 interrupted.",
    models=["MODEL..."],
    flags=select(*GROUPS),
    subcommands=SUBCOMMANDS,
    examples=[
        "quantize model.onnx --method kl",
        "quantize whisper-tiny/ --data speech/ --min-agreement 97",
        "quantize HuggingFaceTB/SmolLM2-360M-Instruct --weights int4",
        "quantize smolvlm/ --data photos/",
        "quantize resnet.onnx --data photos/ --preprocess imagenet",
        "quantize encoder.onnx --data sentences.txt --tokenizer tokenizer.json",
        "quantize model.onnx --data samples.npy --min-sqnr 25 --report report.html",
        "quantize yolo.onnx --data photos/ --pixel-range 1 --decode yolov8 --min-agreement 90",
        "quantize models/*.onnx --output-dir out/ --skip-existing",
    ],
)
