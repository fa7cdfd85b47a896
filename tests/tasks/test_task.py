import numpy as np
import pytest

from quantize_cli.data.sample import Metric
from quantize_cli.tasks.judge import Judge


@pytest.mark.parametrize(("higher_is_better", "drop"), [(True, -10), (False, 10)])
def test_a_score_knows_its_direction(higher_is_better, drop):
    metric = Metric("mean", lambda answers: answers[0]["y"].item(), higher_is_better)
    task = Judge([{"y": np.array(50.0)}], [{}], metric)
    assert task.score([{"y": np.array(55.0)}]).drop_percent == pytest.approx(drop)
