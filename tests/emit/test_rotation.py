import numpy as np
import onnx_ir as ir
import pytest

import quantize_cli
from quantize_cli.numerics.rotation import ROTATION, RUN
from quantize_cli.runtime.kernels import layers_of
from tests.harness import outputs_of, run, sqnr_db
from tests.models.networks import net

WIDTH = 1024


def wandering_peaks(shape=(1, 24), width=WIDTH, count=24):
    """Each token has one huge value, in a channel of its own, so that no factor can tame it."""
    n, axes = net(), ("batch", "tokens")[-len(shape) :]
    x = n.input("x", (*axes, width))
    y = n.op("Tanh", n.dense(n.op("Relu", x), width, 256))

    def sample(_):
        values = n.noise(*shape, width)
        places = n.rng.integers(width, size=(*shape, 1))
        np.put_along_axis(values, places, 40, axis=-1)
        return {x: values / 4}

    return n.done(y, (*axes, 256), sample)[0], list(map(sample, range(count)))


def only(precision, case, tmp_path, **options):
    name = run(case, effort="fast").result.layers[0].name
    (tmp_path / "o.toml").write_text(f'[precision]\n"{name}" = "{precision}"')
    return run(case, overrides=tmp_path / "o.toml", **options)


def test_the_rotation_is_orthogonal_and_spreads_both_a_peak_and_a_mean():
    assert np.allclose(ROTATION @ ROTATION.T, np.eye(RUN), atol=1e-6)
    assert np.allclose(np.abs(ROTATION), RUN**-0.5)
    assert np.abs(np.ones(RUN) @ ROTATION).max() < 2.6


@pytest.mark.parametrize("options", [{}, {"form": "qdq"}, {"target": "web"}, {"effort": "fast"}])
@pytest.mark.parametrize("shape", [(1, 24), (24,)])
def test_it_beats_a_scale_for_each_token_and_stays_in_integers(shape, options, tmp_path):
    case = wandering_peaks(shape)
    plain, turned = (only(x, case, tmp_path, **options) for x in ("per-token", "rotated"))
    assert turned.sqnr_db() > plain.sqnr_db() + 2
    assert all(layer.integer_kernel for layer in turned.result.layers)


def test_the_floor_takes_it_before_float_compute():
    done = run(wandering_peaks(count=128), min_sqnr=34, form="qdq")
    assert done.precisions == ["rotated"] and done.sqnr_db() > 34


def test_it_takes_any_batch_and_length_and_is_no_layer_to_inspect(tmp_path):
    done = only("rotated", wandering_peaks(), tmp_path)
    feeds = [{"x": np.resize(done.samples[0]["x"], (*x, WIDTH))} for x in ((3, 5), (1, 1), (2, 0))]
    exact, found = (outputs_of(x, feeds) for x in (done.source, done.model))
    assert all(sqnr_db(a[0], b[0]) > 30 for a, b in zip(exact, found, strict=True))
    assert done.result.quantized_share == 1
    assert len(layers_of(ir.from_proto(done.model))) == 1


def test_a_width_that_no_run_divides_is_refused(tmp_path):
    with pytest.raises(quantize_cli.InputError, match="cannot be rotated"):
        only("rotated", wandering_peaks(width=200), tmp_path)
