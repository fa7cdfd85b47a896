import numpy as np
import pytest

from quantize_cli.data.sample import Metric
from quantize_cli.tasks.judge import Judge


def mean_of(answers):
    return float(np.mean([x["y"] for x in answers]))


@pytest.mark.parametrize(("unchanged", "is_count"), [(0, False), (1, False), (16, True)])
def test_one_unchanged_fold_does_not_make_a_smooth_score_a_count(unchanged, is_count):
    exact = [{"y": np.ones(1)} for _ in range(160)]
    found = [{"y": np.ones(1) - 1e-4 * (place % 16 >= unchanged)} for place in range(160)]
    score = Judge(exact, exact, Metric("mean", mean_of)).score(found, with_interval=True)
    assert (score.high > 1) == is_count
