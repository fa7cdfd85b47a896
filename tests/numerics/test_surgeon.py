import numpy as np
import pytest

from quantize_cli.numerics.surgeon import moments_of, removal_order, weakest_first, without_inputs

rng = np.random.default_rng(0)
ROWS = (rng.normal(size=(4000, 12)) @ rng.normal(size=(12, 12)) + 3).astype(np.float32)
WEIGHTS = rng.normal(size=(12, 5)).astype(np.float32)


def damped_error(seen, kept):
    change = WEIGHTS - without_inputs(seen, WEIGHTS, kept)[0]
    return np.trace(change.T @ (seen.covariance + np.diag(seen.damping)) @ change)


@pytest.mark.parametrize("units", [np.arange(12), np.arange(12) // 3, np.arange(12) % 4])
def test_the_order_is_that_of_refitting_for_every_unit_in_turn(units):
    seen, gone, expected = moments_of(ROWS, True), [], [0]
    while left := sorted(set(units) - set(gone)):
        errors = {x: damped_error(seen, ~np.isin(units, [*gone, x])) for x in left}
        gone.append(min(errors, key=errors.get))
        expected.append(errors[gone[-1]])
    order, found = removal_order(seen, WEIGHTS, units)
    assert order.tolist() == gone
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_copy_stands_in_for_an_input_and_the_bias_for_a_constant():
    rows = np.column_stack([ROWS[:, :10], ROWS[:, 0], np.full(4000, 7, np.float32)])
    seen = moments_of(rows, True)
    order, _ = removal_order(seen, WEIGHTS, np.arange(12))
    weights, shift = without_inputs(seen, WEIGHTS, np.arange(12) < 10)
    assert order[0] == 11 and not weights[10:].any()
    assert np.std(rows @ weights + shift - rows @ WEIGHTS) < 0.2 * np.std(
        rows[:, [10]] * WEIGHTS[10]
    )
    np.testing.assert_allclose((rows @ weights + shift).mean(0), (rows @ WEIGHTS).mean(0), 1e-3)


def test_the_quick_order_starts_with_the_quietest_unit():
    rows = ROWS * np.where(np.arange(12) // 3 == 2, 0.01, 1).astype(np.float32)
    assert weakest_first(moments_of(rows, True), WEIGHTS, np.arange(12) // 3)[0][0] == 2
