import numpy as np
import pytest

from tests.harness import outputs_of, run, session_of, sqnr_db
from tests.models.networks import net


def with_gain(lists_weights, name="gain", ir=8):
    n = net()
    y = n.dense(n.op("Mul", n.dense(n.input("x", (4, 32))), n.const(np.ones(32, "f"), name)))
    for tensor in n.inits:
        if lists_weights or tensor.name == name:
            n.input(tensor.name, tensor.dims)
    return n.done(y, (4, 32), ir=ir, opset=8 if ir == 3 else 17)


def overridable(done):
    return [x.name for x in session_of(done.model).get_overridable_initializers()]


@pytest.mark.parametrize("case", [with_gain(False), with_gain(True, "lora_scale")])
@pytest.mark.parametrize("options", [{}, {"activations": "float16"}])
def test_an_input_with_a_default_can_still_be_fed(case, options):
    done = run(case, **options)
    (name,) = overridable(done)
    assert "float" not in done.precisions and done.sqnr_db() > 30
    done.samples = [feed | {name: np.full(32, -0.5, "f")} for feed in done.samples]
    assert done.sqnr_db() > 25


@pytest.mark.parametrize("ir", [3, 8])
def test_weights_that_an_exporter_lists_as_inputs_are_constants(ir):
    done = run(with_gain(True, ir=ir))
    assert (overridable(done), done.precisions) == ([], ["int8"] * 2)


def test_samples_that_have_an_optional_input_calibrate_with_it():
    model, samples = with_gain(False)
    loud = [feed | {"gain": np.full(32, 20, "f")} for feed in samples]
    done = run((model, loud))
    assert sqnr_db(*(outputs_of(x, loud) for x in (model, done.model))) > 30
