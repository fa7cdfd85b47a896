"""Results to render."""

import dataclasses

from quantize_cli.result import (
    Agreement,
    Analysis,
    DataSummary,
    Gate,
    LayerReport,
    LayerSensitivity,
    OutputQuality,
    PartReport,
    Pruning,
    Result,
    Size,
    Speed,
    TaskScore,
    TensorReport,
)

AWKWARD = "<img src=x onerror=alert(1)>|*a*\x1b[2J\n\u202e`@b"
DATA = DataSummary("128 images from photos/, 1x3x224x224, -2.12 to 2.64", 112, 16, True, False)
LOGITS = OutputQuality("logits", 30.04, "centred logits", 31.5, 0.9375, "top-1")
TASK = TaskScore("top-1", 0.8, 0.796, 500)
PRUNING = Pruning(
    keep=0.7,
    layers=(4, 7, 10),
    score="first-token",
    outputs=(OutputQuality("logits", 18.0, "all values", 18.0),),
    task=TaskScore("top-1", 0.8, 0.798, 500),
    speedup=1.5,
    quantization_outputs=(OutputQuality("logits", 27.0, "all values", 27.0),),
)
ANALYSIS = Analysis(
    model="net.onnx",
    data=DATA,
    sqnr_db=12.0,
    floor_db=20.0,
    layers=(
        LayerSensitivity("head", "Gemm", 13.0, 18.0, 0.01),
        LayerSensitivity("stem", "Conv", 19.0, 31.0, 0.04),
        LayerSensitivity("body", "Conv", 31.0, 200.0, 0.95),
    ),
    overrides="",
)


def layer(name, **changes):
    return dataclasses.replace(
        LayerReport(name, "Conv", 1000, "int8", "QLinearConv", True, sqnr_db=35.0), **changes
    )


def float_layer(name, reason, **changes):
    changes = {"precision": "float", "kernel": "Conv", "sqnr_db": None} | changes
    return layer(name, integer_kernel=False, reason=reason, **changes)


def tensor(name, method="kl"):
    curve = ((2.0, 0.5), (4.0, 0.01), (8.0, 0.1)) if method == "kl" else ()
    return TensorReport(name, method, -1.0, 8.0, -1.0, 4.0, 38.0, (5, 900, 40, 0, 1), curve)


def result(**changes):
    typical = Result(
        status="ok",
        model="net.onnx",
        output="net.int8.onnx",
        target="cpu",
        method="kl",
        data=DATA,
        size=Size(46_800_000, 11_700_000),
        speed=Speed(20.0, 11.4, 1.75, 1.71, 1.8, 30, 2, "CPUExecutionProvider"),
        outputs=(LOGITS,),
        layers=(layer("stem"), layer("body"), float_layer("head", "excluded by --exclude")),
        tensors=(tensor("a"), tensor("b"), tensor("c", "absmax")),
        refinements={"bias correction": 2, "smoothing": 0},
        seconds=4.2,
    )
    return dataclasses.replace(typical, **changes)


def full_result():
    """One in which every optional part is present."""
    gate = Gate("min-sqnr", 25.0, 30.04, True, "5 dB above the limit")
    return result(task=TASK, pruning=PRUNING, gates=(gate,), notes=("A note.",))


def judged_result():
    """One that a task judged."""
    found = Agreement(
        "lm", "same next token", 92.6, 91.7, 93.5, 3126, "tokens", 90.0, {"KL divergence": 0.011}
    )
    score = dataclasses.replace(TASK, name="perplexity", higher_is_better=False)
    return result(
        agreement=found, task=score, search_runs=24, unmet=("faster",), quantized_share=0.99
    )


def folder_result():
    """One of a generation loop's variants."""
    plain = judged_result()
    phases = {"prompt": plain.speed, "each token": plain.speed}
    parts = [PartReport(x, f"onnx/{x}_q4.onnx", Size(4000, 800)) for x in ("encoder", "decoder")]
    speed = dataclasses.replace(plain.speed, phases=phases)
    return dataclasses.replace(plain, model="t5", speed=speed, parts=tuple(parts), variant="q4")


def failure():
    return Result(status="bad_input", model="gone.onnx", error="gone.onnx: no such file.")


def awkward_result():
    """One that has AWKWARD wherever a model or its data can put text."""
    return result(
        model=AWKWARD,
        output=AWKWARD,
        data=dataclasses.replace(DATA, description=AWKWARD),
        outputs=(dataclasses.replace(LOGITS, name=AWKWARD),),
        task=dataclasses.replace(TASK, name=AWKWARD),
        gates=(Gate("min-sqnr", 1, 2, True, AWKWARD),),
        layers=(float_layer(AWKWARD, AWKWARD, op_type=AWKWARD, kernel=AWKWARD, sqnr_db=9.0),),
        tensors=(tensor(AWKWARD),),
        notes=(AWKWARD,),
        warnings=(AWKWARD,),
        error=AWKWARD,
    )
