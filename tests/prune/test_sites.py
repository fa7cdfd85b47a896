"""A narrowed model must give what the whole one gives with those units' weights at zero."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantize_cli.drivers.single_call import SingleCall
from quantize_cli.graph.edit import Builder, weight_count
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.rewrite import set_constant
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.probe import probe_model
from quantize_cli.prune.pruner import Pruner
from quantize_cli.prune.sites import find_sites, narrow
from quantize_cli.recipe.options import PruneOptions
from tests.models import prunable as blocks
from tests.prune.encoders import EXPORTS, MACHINE, assert_close, exported, feed_for, run

FOUND = {
    blocks.attention: ["4 heads"],
    blocks.split_attention: ["4 heads"],
    blocks.stacked_attention: ["4 heads"],
    blocks.grouped_attention: ["2 heads"],
    blocks.biased_attention: ["4 heads"] * 2,
    blocks.mlp: ["64 channels"],
    blocks.gated_mlp: ["64 channels"],
    blocks.split_mlp: ["64 channels"],
    blocks.sliced_mlp: ["64 channels"],
    blocks.bottleneck: ["64 channels", "32 channels"],
    blocks.grouped_bottleneck: ["8 groups"],
    blocks.inverted_residual: ["64 channels"],
}


def built(block):
    model, samples = blocks.residual(block)
    return prepare(ir.from_proto(model)), samples


def assert_exact(model, feed, other):
    """Returns the sites. `other` has another batch and length."""
    sites = find_sites(model, probe_model(model, feed, MACHINE))
    zeroed, cut = model.clone(), model.clone()
    for site in sites:
        kept = np.random.default_rng(3).permutation(site.count)[: site.count // 2]
        for reader in site.readers:
            node, weight = zeroed.graph.node(reader.layer.name), reader.layer.weight
            mask = np.broadcast_to(reader.rows_kept(kept)[:, None], weight.matrix().shape)
            values = node.inputs[1].const_value.numpy() * weight.from_matrix(mask)
            set_constant(Builder(zeroed), node, 1, values)
        narrow(Builder(cut), {node.name: node for node in cut.graph}, site, kept)
    cut = prepare(cut)
    onnx.shape_inference.infer_shapes(ir.to_proto(cut), strict_mode=True)
    assert_close(run(cut, other), run(zeroed, other))
    assert not np.allclose(run(cut, other), run(model, other), atol=1e-6)
    assert weight_count(cut) < weight_count(model)
    ports = ([(x.name, x.shape) for x in (*m.graph.inputs, *m.graph.outputs)] for m in (cut, model))
    assert next(ports) == next(ports)
    return sites


@pytest.mark.parametrize("block", FOUND)
def test_each_kind_of_block_is_cut_exactly(block):
    model, samples = built(block)
    other = np.concatenate([x["x"] for x in samples[1:4]])
    other = other[:, :, :5] if block in blocks.CONVOLUTIONAL else other[:, :7]
    sites = assert_exact(model, samples[0], {"x": other})
    assert [f"{x.count} {x.unit}" for x in sites] == FOUND[block]


@pytest.mark.parametrize("name", sorted(x.stem for x in EXPORTS.glob("*.onnx")))
def test_every_exporter_s_heads_are_cut_exactly(name):
    model = exported(name)
    sites = assert_exact(model, feed_for(model, (9,)), feed_for(model))
    assert [x.count for x in sites if x.unit == "heads"] == [2, 2, 2]


def test_channels_that_a_norm_or_an_output_sees_are_no_site():
    model, samples = built(blocks.normed_mlp)
    assert not find_sites(model, probe_model(model, samples[0], MACHINE))
    model, samples = built(blocks.mlp)
    model.graph.outputs.append(model.graph[0].outputs[0])
    assert not find_sites(model, probe_model(model, samples[0], MACHINE))


def pruner_of(block):
    model, samples = built(block)
    return Pruner(model, PruneOptions(), SingleCall(MACHINE), samples[0], samples), samples


@pytest.mark.parametrize(
    "block",
    [blocks.attention, blocks.mlp, blocks.scaled_mlp, blocks.gated_mlp, blocks.inverted_residual],
)
def test_a_block_with_nothing_left_becomes_its_mean(block):
    pruner, samples = pruner_of(block)
    model = pruner.pruned(Cuts(dict.fromkeys(pruner.sites, 0))).model
    assert [node.op_type for node in model.graph] == ["Add"]
    feed = {"x": np.concatenate([x["x"] for x in samples])}
    axes = (0, 2, 3) if block in blocks.CONVOLUTIONAL else (0, 1)
    # A layer with no bias gets none.
    mean = (run(pruner.model, feed) - feed["x"]).mean(axes) * (block is not blocks.gated_mlp)
    # The rows are a sample of these, so their mean has an error of its own.
    spread = (run(pruner.model, feed) - feed["x"]).std(axes)
    assert np.all(abs((run(model, feed) - feed["x"]).mean(axes) - mean) < 0.15 * spread + 1e-4)


@pytest.mark.parametrize("block", [blocks.bottleneck, blocks.inverted_residual, blocks.gated_mlp])
def test_the_work_and_the_error_are_those_of_the_narrowed_model(block):
    pruner, samples = pruner_of(block)
    name = list(pruner.sites)[-1]
    pruned = pruner.pruned(cuts := Cuts({name: 16}))
    after = Pruner(pruned.model, PruneOptions(), pruner.driver, samples[0]).work.total
    assert after / pruner.work.total == pytest.approx(pruner.work.share(cuts), rel=0.01)
    feed = {"x": np.concatenate([x["x"] for x in samples])}
    error = np.square(run(pruned.model, feed) - run(pruner.model, feed)).mean() * blocks.WIDTH
    assert error == pytest.approx(pruner.surgery.errors(name)[16], rel=0.4)


@pytest.mark.parametrize("count", [48, 100, 1536, 3072, 14336])
def test_widths_suit_the_integer_kernels(count):
    (site,) = pruner_of(blocks.mlp)[0].sites.values()
    whole, *others = type(site)(**vars(site) | {"count": count}).widths
    assert whole == count and others and not any(x % (64 if count > 1000 else 16) for x in others)
