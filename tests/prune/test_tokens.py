import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantize_cli.errors import InputError
from quantize_cli.graph.prepare import prepare
from quantize_cli.prune.tokens import default_layers
from quantize_cli.recipe.keywords import make_options
from tests.prune.encoders import (
    AVERAGERS,
    CLASSIFIERS,
    DECODER,
    HEAD,
    MASKS,
    assert_close,
    assert_well_formed,
    encoder,
    exported,
    feed_for,
    prune,
    reference,
    run,
    weighted_rows,
)

LENGTHS = (11, 7, 2)


@pytest.fixture(params=[True, False], ids=["merged", "dropped"])
def merge(request):
    return request.param


def assert_matches_numpy(model, head, layers, *policy, lengths=LENGTHS):
    feed = feed_for(model, lengths)
    samples = (x[:length] for x, length in zip(feed["x0"], lengths, strict=True))
    assert_close(run(model, feed), [reference(x, head, layers, 0.6, *policy) for x in samples])


@pytest.mark.parametrize("head", ["first", "mean"])
@pytest.mark.parametrize(
    ("score", "first", "order"),
    list(itertools.product(("received", "first-token"), (True, False), (True, False))),
)
def test_a_padded_batch_equals_numpy_on_each_sample_alone(head, score, first, order, merge):
    pruned = prune(encoder(head=head), score=score, keep_first=first, keep_order=order, merge=merge)
    assert_matches_numpy(pruned.model, head, (1, 2), score, first, order, merge)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("size", ["b,t", "3,11"])
def test_every_form_of_mask_is_followed_at_fixed_and_free_sizes(mask, size, merge):
    pruned = prune(encoder(mask, size=size), score="received", merge=merge)
    assert_well_formed(pruned.model)
    lengths = (11, 11, 11) if mask == "none" else LENGTHS
    assert_matches_numpy(
        pruned.model, "first", (1, 2), "received", True, False, merge, lengths=lengths
    )


@pytest.mark.parametrize("layers", [(1,), (3,), (3, 1), (1, 2, 3)])
def test_the_named_layers_are_pruned(layers, merge):
    pruned = prune(encoder(head="mean"), layers=layers, merge=merge)
    assert pruned.layers == tuple(sorted(layers))
    assert_matches_numpy(pruned.model, "mean", layers, "received", True, False, merge)


@pytest.mark.parametrize(
    ("head", "score"),
    [
        ("first", "first-token"),
        ("slice", "first-token"),
        ("mean", "received"),
        ("attended", "received"),
    ],
)
def test_the_default_score_follows_what_the_output_reads(head, score, merge):
    pruned = prune(encoder(head=head), merge=merge)
    assert pruned.score == score
    assert_matches_numpy(pruned.model, head, (1, 2), score, True, False, merge)


@pytest.mark.parametrize("seen", [(1,), (2, 2), (4, 1, 1, 1)])
@pytest.mark.parametrize("lengths", [(1,), (2, 1), (30, 3)])
def test_the_size_of_the_feed_it_was_pruned_on_does_not_matter(seen, lengths, merge):
    model = prune(encoder("square"), lengths=seen, merge=merge).model
    assert_matches_numpy(model, "first", (1, 2), "first-token", True, False, merge, lengths=lengths)


@pytest.mark.parametrize("name", CLASSIFIERS + AVERAGERS)
def test_keeping_all_tokens_in_order_changes_no_output(name, merge):
    model = exported(name)
    feed = feed_for(model)
    assert_close(run(prune(model, 1, keep_order=True, merge=merge).model, feed), run(model, feed))


@pytest.mark.parametrize("name", CLASSIFIERS + AVERAGERS)
def test_exports_keep_their_layers_and_give_them_fewer_tokens(name, merge):
    model = exported(name)
    feed, before = feed_for(model), ir.to_proto(model)
    pruned = prune(model, 0.5, merge=merge).model
    assert ir.to_proto(model) == before
    assert_well_formed(pruned)
    old, new = weighted_rows(model, feed), weighted_rows(pruned, feed)
    assert list(new) == list(old)
    expected = {11: [11, 6, 3], 17: [17, 9, 5]}[max(old.values())]
    assert list(new.values())[:18] == np.repeat(expected, [3, 6, 9]).tolist()


@pytest.mark.parametrize("name", ["bert-dynamo-sdpa-23", "roformer-script-eager-17", *AVERAGERS])
def test_reordering_all_tokens_changes_no_output(name, merge):
    model = exported(name)
    feed = feed_for(model)
    assert_close(run(prune(model, 1, merge=merge).model, feed), run(model, feed))


@pytest.mark.parametrize(
    "name",
    [n for n in CLASSIFIERS + AVERAGERS if ("bert" in n or "former" in n) and "static" not in n],
)
def test_an_exported_model_answers_a_padded_sample_as_it_does_alone(name, merge):
    model = prune(exported(name), score="received", merge=merge).model
    lengths = (12, 7, 1)  # At 11, two scores are equal but for rounding, which the batch changes.
    feed = feed_for(model, lengths)
    for row, (together, length) in enumerate(zip(run(model, feed), lengths, strict=True)):
        alone = {key: values[row : row + 1, :length] for key, values in feed.items()}
        assert_close(run(model, alone)[0], together)


def test_the_attention_operator_is_pruned_like_the_operators_it_stands_for(merge):
    fused, plain = exported("bert-dynamo-sdpa-23"), exported("bert-dynamo-eager-18")
    assert any(node.op_type == "Attention" for node in fused.graph)
    feed = feed_for(plain)
    assert_close(*(run(prune(model, merge=merge).model, feed) for model in (fused, plain)))


@pytest.mark.parametrize("head", HEAD)
def test_merging_copies_changes_no_output_where_dropping_does(head):
    model = encoder(head=head)
    feed = feed_for(model, (12, 12))
    feed["x0"] = feed["x0"][:, [0] + [1] * 11]
    merged, dropped = (prune(model, 0.9, merge=merge).model for merge in (True, False))
    assert_close(run(merged, feed), run(model, feed))
    assert np.abs(run(dropped, feed) - run(model, feed)).max() > 0.01


def test_a_mean_of_all_but_the_first_token_counts_merged_copies():
    head = "s = Slice(x3, i1, far, i1) y = ReduceMean<keepdims=0>(s, i1)"
    edit = ("int64[1] i0", "int64[1] far = {9223372036854775807}, int64[1] i0")
    model = encoder("none", head, edit=edit)
    feed = feed_for(model, (12, 12))
    feed["x0"] = feed["x0"][:, [0] + [1] * 3 + [2] * 8]
    assert_close(run(prune(model, 0.9).model, feed), run(model, feed))


@pytest.mark.parametrize("factor", [1, 1.00001])
def test_a_rare_token_stays_while_a_more_attended_one_has_a_copy(factor):
    model = encoder("none")
    feed = feed_for(model, (12,) * 8)
    feed["x0"][:, 7:] = feed["x0"][:, 2:7] * factor
    pruned = prune(model, 0.58, layers=(1,)).model
    assert_close(run(pruned, feed), run(model, feed))


def test_freeing_the_first_token_warns_only_where_the_output_reads_it():
    assert "first token" in prune(encoder(), keep_first=False).warnings[0]
    assert not prune(encoder(head="mean"), keep_first=False).warnings
    assert not prune(encoder()).warnings


def test_default_layers_follow_each_quarter_of_the_depth():
    layers = [default_layers(depth) for depth in (1, 2, 6, 12, 24)]
    assert layers == [(1,), (1,), (2, 4, 5), (4, 7, 10), (7, 13, 19)]


def test_a_causal_decoder_is_refused():
    with pytest.raises(InputError, match="causal"):
        prune(exported(DECODER))


def test_an_attention_operator_marked_causal_is_refused():
    model = exported("bert-dynamo-sdpa-23").clone()
    last = [node for node in model.graph if node.op_type == "Attention"][-1]
    last.attributes.add(ir.AttrInt64("is_causal", 1))
    with pytest.raises(InputError, match="causal"):
        prune(model)


def test_an_output_for_each_token_is_refused():
    with pytest.raises(InputError, match="'x3' has a value for each token"):
        prune(encoder(outputs="float[b,8] y, float[b,t,8] x3"))


@pytest.mark.parametrize(
    ("head", "culprit"),
    [
        ("s = Gather<axis=1>(x3, i1) y = Squeeze(s, i1)", "Gather"),
        ("s = CumSum(x3, i1) y = Gather<axis=1>(s, zero)", "CumSum"),
        ("y = Flatten(x3)", "Flatten"),
    ],
)
def test_a_head_that_depends_on_positions_is_refused(head, culprit):
    with pytest.raises(InputError, match=f"{culprit} node .* positions"):
        prune(encoder(head=head))


def test_a_model_without_attention_is_refused():
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[b,4] x) => (float[b,4] y)'
    model = prepare(ir.from_proto(onnx.parser.parse_model(text + "{ y = Softmax(x) }")))
    with pytest.raises(InputError, match="no attention was recognised"):
        prune(model)


def test_a_share_that_leaves_nothing_to_average_is_refused():
    with pytest.raises(InputError, match="leaves only the first token"):
        prune(exported("dinov2-script-eager-17"), 0.1)


@pytest.mark.parametrize("layers", [(0,), (2, 4), ()])
def test_layers_that_the_model_lacks_are_refused(layers):
    with pytest.raises(InputError, match="Choose from 1 to 3"):
        prune(encoder(), layers=layers)


@pytest.mark.parametrize("share", [0, 1.5, float("nan")])
def test_a_share_out_of_range_is_refused(share):
    with pytest.raises(InputError, match="above 0 and up to 1"):
        make_options({"prune_tokens": share})
