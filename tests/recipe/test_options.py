import dataclasses
from pathlib import Path

import numpy as np
import pytest

from quantize_cli.errors import InputError
from quantize_cli.recipe.files import default_output
from quantize_cli.recipe.keywords import READERS, make_options
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import idle_options, resolve


def test_every_option_has_a_reader_that_accepts_its_default():
    defaults = dataclasses.asdict(Options())
    assert READERS.keys() == defaults.keys()
    assert make_options(defaults) == Options()


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("samples", "64", 64),
        ("samples", np.int64(64), 64),
        ("method", "KL", "kl"),
        ("size", "240x320", (240, 320)),
        ("size", 224, (224, 224)),
        ("mean", "0.5, 0.25,-1", (0.5, 0.25, -1.0)),
        ("mean", 127.5, (127.5,)),
        ("std", np.array([1, 2]), (1.0, 2.0)),
        ("pixel_range", "0-255", 255),
        ("input_shape", ("input:0:1x3", "b:2,0"), {"input:0": (1, 3), "b": (2, 0)}),
        ("input_shape", {"a": [1, 3]}, {"a": (1, 3)}),
        ("exclude", "/a, b/*", ("/a, b/*",)),
        ("exclude_op", ["Conv,Gemm", "Add"], ("Conv", "Gemm", "Add")),
        ("stats", "a.stats", (Path("a.stats"),)),
        ("preprocess", Path("p.json"), "p.json"),
        ("max_size", "500KB", 500_000),
        ("max_size", "4.35 mb", 4_350_000),
        ("max_size", "1.5GiB", 3 * 2**29),
        ("max_size", 1234, 1234),
        ("max_drop", "1%", 1.0),
        ("min_speedup", "1.5x", 1.5),
        ("min_sqnr", 30, 30.0),
    ],
)
def test_values_are_read_however_they_are_written(name, given, expected):
    assert getattr(make_options({name: given}), name) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"samples": 0}, "--samples 0: expected a whole number of 1 or more"),
        ({"samples": True}, "--samples"),
        ({"samples": 2.5}, "--samples"),
        ({"seed": -1}, "--seed"),
        ({"method": "percentil"}, "Did you mean 'percentile'"),
        ({"metod": "kl"}, "Did you mean 'method'"),
        ({"percentile": 0.9999}, "such as 99.99"),
        ({"block_size": 48}, "power of two"),
        ({"block_size": 8}, "16 or more"),
        ({"simulate_bits": 17}, "from 2 to 16"),
        ({"prune_tokens": 70}, "up to 1"),
        ({"prune_tokens": 0.5, "prune_layers": "0,1"}, "1 or more"),
        ({"prune_layers": "4,7"}, "without --prune-tokens"),
        ({"prune_keep_first": False}, "without --prune-tokens"),
        ({"min_sqnr": "nan"}, "decibels"),
        ({"max_size": "big"}, "25MB"),
        ({"max_size": 0}, "25MB"),
        ({"std": "1,0,1"}, "above 0"),
        ({"size": "0x4"}, "HEIGHTxWIDTH"),
        ({"input_shape": "1x3x8x8"}, "name and shape"),
        ({"input_shape": "x:-1x3"}, "name and shape"),
        ({"input_shape": ("x:1x3", "x:1x4")}, "one shape for 'x'"),
        ({"bgr": "no"}, "true or false"),
        ({"labels": ""}, "a path"),
    ],
)
def test_a_bad_value_is_refused_with_what_was_expected(given, message):
    with pytest.raises(InputError, match=message):
        make_options(given)


def test_an_option_with_nothing_to_do_is_warned_of():
    (warning,) = idle_options(resolve(Options(percentile=99.9)))
    assert "--method percentile" in warning
    assert idle_options(resolve(Options(percentile=99.9, method="percentile"))) == ()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (Options(), "net.v2.int8.onnx"),
        (Options(weights="int4"), "net.v2.int4.onnx"),
        (Options(simulate_bits=6), "net.v2.sim6.onnx"),
    ],
)
def test_the_default_output_names_its_format(options, name):
    assert default_output(Path("models/net.v2.onnx"), options) == Path("models", name)
