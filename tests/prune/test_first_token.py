import onnx_ir as ir
import pytest

from quantize_cli.prune import first_token
from quantize_cli.prune.first_token import keep_first_token_only
from tests.prune.encoders import (
    AVERAGERS,
    CLASSIFIERS,
    DECODER,
    MACHINE,
    MASKS,
    assert_close,
    assert_well_formed,
    encoder,
    exported,
    feed_for,
    prune,
    run,
    weighted_rows,
)


def narrow(model, lengths=(9,)):
    return keep_first_token_only(model, feed_for(model, lengths), MACHINE)


def single_token_layers(model, lengths=(9,)):
    """Narrow the model, check it at other sizes, and count the MatMuls that get one token."""
    before = ir.to_proto(model)
    result = narrow(model, lengths)
    assert ir.to_proto(model) == before
    assert_well_formed(result)
    for feed in (feed_for(model, (1,)), feed_for(model, (12, 7, 2))):
        assert_close(run(result, feed), run(model, feed))
    old, new = weighted_rows(model, feed), weighted_rows(result, feed)
    assert list(new) == list(old)
    return sum(new[name] == 1 < old[name] for name in old)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_query_projection_and_feed_forward_get_one_token_in_exports(name):
    assert single_token_layers(exported(name)) == 4


@pytest.mark.parametrize("name", ["vit-dynamo-sdpa-18", "bert-script-sdpa-17"])
def test_it_applies_after_pruning(name):
    model = exported(name)
    pruned = prune(model, 0.7)
    assert single_token_layers(pruned.model) == 4


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("head", ["first", "slice"])
def test_it_is_exact_for_every_mask_and_head(mask, head):
    assert single_token_layers(encoder(mask, head)) == 3


@pytest.mark.parametrize("lengths", [(1,), (2, 2), (4, 4, 4, 4)])
def test_sizes_that_coincide_in_the_feed_do_not_mislead_it(lengths):
    assert single_token_layers(encoder("square"), lengths) == 3


@pytest.mark.parametrize(
    "mixing",
    [
        "f2 = Softmax<axis=1>(h)",
        "f2 = CumSum<reverse=1>(h, i1)",
        "mean = ReduceMean(h, i1) f2 = Sub(h, mean)",
        "across = Transpose<perm=[0,2,1]>(h) gram = MatMul(across, h) f2 = MatMul(h, gram)",
    ],
)
def test_what_feeds_a_mixing_of_tokens_stays_whole(mixing):
    head = "z = MatMul(x3, wq0) y = Gather<axis=1>(z, zero)"
    edit = ("f2 = MatMul(r2, wf2)", f"h = MatMul(r2, wf2) {mixing}")
    assert single_token_layers(encoder(head=head, edit=edit)) == 1


def test_a_reader_of_the_length_still_sees_the_whole_length():
    head = (
        "s = Shape<start=1, end=2>(x3) n = Cast<to=1>(s) g = Gather<axis=1>(x3, zero) y = Mul(g, n)"
    )
    assert single_token_layers(encoder(head=head)) == 3


def test_tokens_merged_with_a_batch_of_one_are_not_taken_for_a_token_axis():
    flat = (
        "flat = Constant<value=int64[2]{-1, 8}>() rows = Reshape(r2, flat) "
        "h = MatMul(rows, wf2) f2 = Reshape(h, whole2)"
    )
    head = "z = MatMul(x3, wq0) y = Gather<axis=1>(z, zero)"
    assert single_token_layers(encoder(head=head, edit=("f2 = MatMul(r2, wf2)", flat))) == 1


def test_a_reader_in_a_subgraph_keeps_the_layer_whole():
    branch = "() => (float[?,?] {0}) {{ {0} = ReduceSum<keepdims=0>(x3, i1) }}"
    head = (
        "s = ReduceSum<keepdims=0>(mask) c = Greater(s, one) g = Gather<axis=1>(x3, zero) "
        f"a = If<then_branch=t{branch.format('u')}, else_branch=e{branch.format('w')}>(c) "
        "y = Add(a, g)"
    )
    assert narrow(encoder(head=head)) is None


def test_the_first_feature_is_not_taken_for_the_first_token():
    assert narrow(encoder(head="y = Gather<axis=2>(x3, zero)")) is None


def test_a_feed_that_does_not_run_gives_none():
    assert keep_first_token_only(encoder(), {}, MACHINE) is None


@pytest.mark.parametrize(
    "build",
    [
        *(lambda name=name: exported(name) for name in (*AVERAGERS, DECODER)),
        lambda: encoder(outputs="float[b,8] y, float[b,t,8] x3"),
        lambda: encoder(head="s = Gather<axis=1>(x3, i1) y = Squeeze(s, i1)"),
        lambda: encoder(edit=("Softmax", "Sigmoid")),
    ],
)
def test_models_that_it_does_not_suit_are_declined_without_being_run(build, monkeypatch):
    monkeypatch.setattr(first_token, "probe_model", lambda *_: pytest.fail("the model was run"))
    assert narrow(build()) is None
