import pytest

from quantize_cli.errors import InputError
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import idle_options, resolve
from tests.harness import run
from tests.models.networks import net


def large_dense():
    n = net()
    return n.done(n.dense(n.input("x", (1, 64, 256)), 256, 256), (1, 64, 256))


@pytest.mark.parametrize(
    ("options", "free"),
    [
        ({}, True),
        ({"method": "kl"}, False),
        ({"form": "qdq"}, False),
        ({"method": "kl", "form": "standard"}, True),
    ],
)
def test_the_form_decides_the_operators_and_the_method_only_its_default(options, free):
    strategy = resolve(Options(**options)).strategy
    assert (strategy.fuse_bias, strategy.float_where_faster) == (free, free)
    assert strategy.per_token  # Plain Q/DQ can express it too.
    assert strategy.choose_method == ("method" not in options)
    assert ("MatMulInteger" in run(large_dense(), effort="fast", **options).op_types) == free


def test_naming_the_default_form_changes_no_byte():
    named, unnamed = (run(large_dense(), method="kl", form=form) for form in ("qdq", None))
    assert named.model == unnamed.model


def test_dynamic_ranges_cannot_be_plain_qdq():
    with pytest.raises(InputError, match="--mode dynamic cannot go with --form qdq"):
        resolve(Options(mode="dynamic", form="qdq"))


def test_a_form_that_has_no_activations_to_shape_is_warned_of():
    (warning,) = idle_options(resolve(Options(mode="weights", form="qdq")))
    assert warning.startswith("--form has no effect")
