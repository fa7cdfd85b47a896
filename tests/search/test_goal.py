import pytest

from quantize_cli.search.goal import Aim, Goal
from quantize_cli.tasks.judge import Standing
from quantize_cli.verdict.intervals import Estimate
from quantize_cli.verdict.requirement import Requirement

AIMS = [Aim(Requirement("min-agreement", 95))]


def standing(closeness_db, *figures):
    return Standing(closeness_db, {"min-agreement": Estimate(*figures)})


def test_one_change_among_a_few_answers_does_not_end_a_trial():
    goal = Goal(AIMS, "")
    assert not goal.is_missed(standing(37, 83, 32, 100))
    assert goal.is_missed(standing(12, 40, 20, 60))


def test_a_second_try_needs_its_closeness_and_no_better_count_than_the_first():
    goal = Goal(AIMS, "", least_db=36)
    assert goal.excess(standing(33, 99, 98, 100)) == pytest.approx(2, rel=0.01)
    assert goal.excess(standing(36.5, 96.2, 95.4, 97)) < 1
