import itertools

import numpy as np
import pytest

from quantize_cli.search.frontier import Menu, frontier_of


def figures_of(menus, picks):
    total, in_integers = np.zeros(3), False
    for menu, pick in zip(menus, picks, strict=True):
        total += menu.options[pick]
        if menu.conversion:
            total[1] += menu.conversion * (menu.in_integers[pick] != in_integers)
            in_integers = menu.in_integers[pick]
    return total


def menus_of(rng, layers):
    falling = np.array([[1, 1, 1], [0.3, 1.5, 1], [0.1, 3, 1], [0, 3, 4]])
    return [
        Menu(
            falling * rng.lognormal(0, [2, 1, 1]) * rng.uniform(0.7, 1.3, (4, 3)),
            np.arange(4) < 2,
            rng.uniform(0, 2) * (rng.random() < 0.7),
        )
        for _ in range(layers)
    ]


@pytest.mark.parametrize("prices", [(1, 1), (1, 0.02), (0.02, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_the_cheapest_within_any_harm_is_that_of_brute_force(seed, prices):
    menus = menus_of(np.random.default_rng(seed), 6)
    every = np.array([figures_of(menus, x) for x in itertools.product(range(4), repeat=6)])
    found = frontier_of(menus, prices)
    np.testing.assert_allclose([figures_of(menus, x) for x in found.picks], found.figures)
    for harm in np.quantile(every[:, 0], np.linspace(0.001, 1, 40)):
        ours, best = (
            (x[x[:, 0] <= harm + 1e-9, 1:] @ prices).min() for x in (found.figures, every)
        )
        assert ours == pytest.approx(best)


def test_a_long_model_loses_under_a_percent_to_thinning(monkeypatch):
    menus = menus_of(np.random.default_rng(0), 100)
    thinned = frontier_of(menus, (1, 1)).figures
    monkeypatch.setattr("quantize_cli.search.frontier._MOST_POINTS", 10**6)
    exact = frontier_of(menus, (1, 1)).figures
    assert len(thinned) < len(exact) / 4
    for harm in exact[:, 0].max() * np.array([0.5, 0.1, 0.01]):
        ours, best = (x[x[:, 0] <= harm, 1:].sum(axis=1).min() for x in (thinned, exact))
        assert ours < 1.01 * best
