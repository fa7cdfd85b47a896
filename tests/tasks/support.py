from quantize_cli.tasks.choose import task_named
from quantize_cli.tasks.judge import Judge
from quantize_cli.tasks.task import TaskSetup


def judge_of(name, exact, feeds=None, **facts):
    """`exact` holds each sample's outputs, or its one output."""
    setup, exact = TaskSetup(**facts), named(exact)
    feeds = feeds or [{}] * len(exact)
    return Judge(exact, feeds, None, setup, task_named(name)(setup, exact[0], feeds[0]))


def named(answers):
    return [y if isinstance(y, dict) else {"y": y} for y in answers]


def agreement(name, exact, found, feeds=None, **facts):
    judge = judge_of(name, exact, feeds, **facts)
    return judge.verdict(named(found), [""] * len(found), None)[0]
