import itertools
from fractions import Fraction

import numpy as np
import onnx_ir as ir
import pytest

from quantize_cli.graph.edit import Builder
from quantize_cli.prune.lengths import size_of
from quantize_cli.prune.selection import Policy, select_tokens
from tests.prune.encoders import choose, run, softmax

POLICIES = list(itertools.product(("received", "first-token"), (True, False), (True, False)))


def selected(weights, real, share, *policy):
    feed = {"weights": weights.astype(np.float32)} | ({} if real is None else {"real": real})
    inputs = [ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape) for name, x in feed.items()]
    model = ir.Model(ir.Graph(inputs, [], nodes=[], opset_imports={"": 13}, name="g"), ir_version=8)
    builder = Builder(model)
    mask = None if real is None else inputs[1]
    length = size_of(builder, inputs[0], 3)
    selection = select_tokens(builder, inputs[0], mask, length, Policy([Fraction(share)], *policy))
    model.graph.outputs.append(selection.indices)
    return run(model, feed)


def attention(batch, length):
    return softmax(np.random.default_rng(0).normal(0, 2, (batch, 3, length, length)))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("share", ["0.01", "0.28", "0.7", "1"])
def test_indices_equal_numpy(share, policy):
    weights = attention(4, 25)
    expected = [choose(sample, share, *policy) for sample in weights]
    np.testing.assert_array_equal(selected(weights, None, share, *policy), expected)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("share", ["0.3", "0.7", "1"])
def test_padding_anywhere_neither_votes_nor_takes_a_real_tokens_place(share, policy):
    rows = ["1111111111", "1111110000", "0000111111", "1011001101", "1000000000", "0000000000"]
    real = np.array([[digit == "1" for digit in row] for row in rows])
    weights = attention(*real.shape)
    weights = np.where(real[:, None, None, :], weights, 50)
    weights = np.where(real[:, None, :, None], weights, np.nan)
    results = selected(weights, real, share, *policy)
    for indices, sample, is_real in zip(results, weights, real, strict=True):
        alone = sample[:, is_real][:, :, is_real]
        expected = np.flatnonzero(is_real)[choose(alone, share, *policy)] if alone.size else []
        np.testing.assert_array_equal(indices[is_real[indices]], expected)
        assert len(set(indices)) == len(indices)


def test_a_tie_goes_to_the_earlier_token():
    weights = np.full((1, 2, 8, 8), 1 / 8)
    assert selected(weights, None, "0.5", "received", False, False).tolist() == [[0, 1, 2, 3]]
