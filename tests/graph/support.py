"""Builds small models, and compares what they compute."""

from collections import Counter

import numpy as np

from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.save import staged
from quantize_cli.runtime.session import Machine, Session
from quantize_cli.stages.load import load_model
from tests.models.traps import Net


def net():
    return Net("test", np.random.default_rng(0))


def run(model, feeds):
    session = Session(model, Machine(), "none")
    return [session.run(feed) for feed in feeds]


def assert_same(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert list(ours) == list(theirs)
        for name, values in theirs.items():
            assert (ours[name].dtype, ours[name].shape) == (values.dtype, values.shape)
            share = 1e-2 if values.dtype == np.float16 else 2e-5
            tolerance = share * np.abs(values[np.isfinite(values)]).max(initial=0)
            np.testing.assert_allclose(ours[name], values, rtol=0, atol=tolerance)


def prepared(case, opset=13, **options):
    """The prepared model, once it is seen to compute what its source does, from a saved file."""
    proto, feeds = case
    source = load_model(proto).model
    model = prepare(source, opset, **options)
    with staged(model, None) as file:
        assert_same(run(file.path, feeds[:4]), run(source, feeds[:4]))
    return model


def ops(model):
    return [node.op_type for node in model.graph.all_nodes()]


def op_counts(model):
    return Counter(ops(model))


def only(model, op_type):
    (node,) = (node for node in model.graph.all_nodes() if node.op_type == op_type)
    return node
