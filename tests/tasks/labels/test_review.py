from functools import partial

import numpy as np
import pytest

import quantize_cli
from quantize_cli.errors import InputError
from tests.harness import outputs_of
from tests.models.networks import net


@pytest.fixture
def classified():
    """A model with 12 classes, samples, and the class that it gives each."""
    n = net()
    model, _ = n.done(n.op("MatMul", n.input("x", (1, 32)), n.noise(32, 12)), (1, 12))
    rows = n.noise(240, 1, 32)
    return (
        model,
        rows,
        np.array([y[0].argmax() for y in outputs_of(model, [{"x": x} for x in rows])]),
    )


def in_folders(root, rows, names):
    for index, (row, name) in enumerate(zip(rows, names, strict=True)):
        (root / name).mkdir(exist_ok=True)
        np.save(root / name / f"{index}.npy", row)
    return root


@pytest.mark.parametrize(
    ("names", "reading"),
    [
        ([str(n) for n in range(12)], "own numbers"),
        (sorted(str(n) for n in range(12)), "sorted order"),
        (sorted(str(n) for n in range(1, 13)), "sorted order"),
    ],
)
def test_numbered_folders_get_the_reading_that_fits_the_model(classified, tmp_path, names, reading):
    model, rows, classes = classified
    folder = in_folders(tmp_path, rows, [names[c] for c in classes])
    result = quantize_cli.quantize(model, rows + 1, eval_data=folder, max_drop=10, effort="fast")
    assert result.task.float_score == 1
    assert any(reading in note for note in result.notes)


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda c: c + 1, "count from 1"), (lambda c: c[::-1], "another order")]
)
def test_labels_that_the_float_model_misses_are_refused_as_a_gate(
    classified, tmp_path, spoil, cause
):
    model, rows, classes = classified
    rows, classes = rows[classes < 11], classes[classes < 11]
    np.save(tmp_path / "labels.npy", spoil(classes))
    settings = {"eval_data": rows, "labels": tmp_path / "labels.npy", "effort": "fast"}
    for job in (partial(quantize_cli.quantize, model), partial(quantize_cli.compare, model, model)):
        with pytest.raises(InputError, match=f"near chance.*{cause}"):
            job(rows + 1, max_drop=1, **settings)
        assert any("near chance" in warning for warning in job(rows + 1, **settings).warnings)
