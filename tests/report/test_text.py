import dataclasses
import re
import subprocess
import sys

import pytest

from quantize_cli.errors import printable
from quantize_cli.report import words
from quantize_cli.report.analysis import analysis_text
from quantize_cli.report.text import render_text
from quantize_cli.result import Gate, LayerSensitivity, OutputQuality, Size, Speed
from tests.report.results import (
    ANALYSIS,
    DATA,
    awkward_result,
    failure,
    float_layer,
    full_result,
    layer,
    result,
    tensor,
)


def text(*results, color=False, verbose=False):
    return render_text(results, color=color, verbose=verbose)


def test_the_summary_is_short_and_aligned_with_the_verdict_first():
    assert text(result()).splitlines() == [
        "Done: net.onnx -> net.int8.onnx in 4.2 s",
        "  Size        4.00x smaller, 46.8 MB -> 11.7 MB",
        "  Speed       1.75x faster, 20.0 ms -> 11.4 ms (speed-up 1.71-1.80, CPU, 2 threads)",
        "  Accuracy    30.0 dB SQNR on logits (centred logits; 31.5 dB over all values), "
        "93.8% agreement (top-1)",
        "  Kernels     2 of 3 weighted layers run in integer kernels",
        "  Thresholds  KL: 2 of 3; abs-max for 1 where clipping was worse",
        "  Refined     bias correction on 2",
        "  Data        128 images from photos/, 1x3x224x224, -2.12 to 2.64",
        "              calibrated on 112, checked on 16 samples held out",
        "  Float       1 layer not quantized (excluded by --exclude): head",
    ]


def test_warnings_change_the_verdict_but_are_left_to_stderr():
    summary = text(result(warnings=("It is slower.",)))
    assert summary.startswith("Done with 1 warning:")
    assert "It is slower" not in summary


def test_a_missed_gate_comes_before_everything_else():
    gates = (
        Gate("max-size", 2, 1, True, "fits"),
        Gate("min-sqnr", 40, 30, False, "10 dB under", "missed"),
    )
    lines = text(result(status="gate_missed", output=None, gates=gates)).splitlines()
    assert lines[0].startswith("Gate missed: net.onnx (no model written)")
    assert lines[1:3] == ["  Missed      --min-sqnr: 10 dB under", "  Passed      --max-size: fits"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"size": Size(100, 200)}, "2.00x larger, 100 B -> 200 B"),
        ({"speed": Speed(1, 2, 0.5, 0.4, 0.6, 9, 1, "CPU")}, "2.00x slower"),
        ({"speed": Speed(1, 1, 1.02, 0.9, 1.1, 9, 1, "CPU")}, "1.02x, within the noise"),
        ({"outputs": ()}, "not measured"),
        ({"data": dataclasses.replace(DATA, held_out=False)}, "none held out"),
        ({"method": None}, "  checked on 16 samples"),
        ({"method": "auto"}, "auto: KL for 2, abs-max for 1"),
        ({"tensors": (tensor("a"), tensor("b", "override"))}, "KL: 1 of 2; overrides for 1"),
        ({"layers": (layer("a", kernel=None, integer_kernel=False),)}, "not known on this machine"),
        ({"layers": (layer("a", kernel="Conv", integer_kernel=False),)}, "as float Conv: a"),
        ({"layers": (layer("a"), layer("b", precision="per-token"))}, "1 int8, 1 per-token"),
        (
            {"layers": (float_layer("a", "12 dB alone", precision="weights", raised=True),)},
            "Raised      1 layer to float with 8-bit weights (12 dB alone): a",
        ),
    ],
)
def test_the_summary_says_what_happened(changes, expected):
    assert expected in text(result(**changes))


def test_embedding_tables_are_counted_apart():
    summary = text(result(layers=(layer("a"), layer("b", op_type="Gather", kernel="Gather"))))
    assert "1 of 1 weighted layers" in summary
    assert "1 of 1 embedding tables" in summary


def test_pruning_is_reported_apart_from_quantization():
    summary = text(full_result())
    assert "pruning alone: 1.50x faster" in summary
    assert "pruning alone: 18.0 dB" in summary
    assert "quantization alone: 27.0 dB" in summary


def test_long_lists_are_cut_unless_verbose_and_keep_the_worst_output():
    large = result(
        layers=tuple(float_layer(f"layer{i}.", f"reason {i % 50}") for i in range(1000)),
        outputs=tuple(OutputQuality(f"out{i}", 90 - i, "all values", 90) for i in range(60)),
    )
    short, whole = text(large), text(large, verbose=True)
    assert len(short.splitlines()) <= 20
    assert all(part in short for part in ("out59", "56 more outputs", "and 920 more layers"))
    assert all(item.name in whole for item in (*large.layers, *large.outputs))


def test_many_results_end_with_one_aligned_table():
    assert text(result(model="\u6a21\u578b.onnx"), failure()).splitlines()[-3:] == [
        "Model      Result        Size  Smaller  Speed-up     SQNR",
        "\u6a21\u578b.onnx  Done       11.7 MB    4.00x     1.75x  30.0 dB",
        "gone.onnx  Bad input        -        -         -        -",
    ]


def test_colour_adds_only_escape_codes():
    coloured = text(full_result(), failure(), color=True)
    assert "\x1b[1;31mBad input" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == text(full_result(), failure())


def test_names_cannot_steer_the_terminal():
    lines = text(awkward_result(), awkward_result(), verbose=True).split("\n")
    assert all(line.isprintable() for line in lines)
    assert printable("caf\xe9\x1b[0m\u202e\r\udc80") == "caf\xe9\\x1b[0m\\u202e\\r\\udc80"


def test_figures_do_not_round_into_something_else():
    assert [words.percent(share) for share in (1, 0.99999)] == ["100%", "99.9%"]
    assert [words.file_size(n) for n in (999, 999_999, 2_500_000_000)] == [
        "999 B",
        "1.00 MB",
        "2.50 GB",
    ]
    assert [words.duration(ms) for ms in (0.0123, 999.9)] == ["0.0123 ms", "1.00 s"]


def test_an_analysis_says_how_many_layers_the_floor_costs():
    summary = analysis_text(ANALYSIS)
    assert "20 dB, met with 2 layers in float (5.0% of the compute)" in summary
    assert "head Gemm 13.0 dB 18.0 dB 1.0%" in " ".join(summary.split())


def test_importing_the_reports_loads_nothing_heavy():
    heavy = {"numpy", "onnx", "onnxruntime"}
    code = f"import sys, quantize_cli.report; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_long_analysis_is_cut_unless_verbose():
    harmless = tuple(LayerSensitivity(f"layer{i}", "Conv", 50, 50, 0) for i in range(100))
    analysis = dataclasses.replace(ANALYSIS, layers=ANALYSIS.layers + harmless)
    assert "and 83 more" in analysis_text(analysis)
    assert "layer99" in analysis_text(analysis, verbose=True)
