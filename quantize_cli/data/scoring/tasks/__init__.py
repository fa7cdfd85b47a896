"""The labels of each task that has its own kind. A file is named as its task is.

It has a function `scoring(pool, context, task)`. A task with no file here takes class labels.
"""
