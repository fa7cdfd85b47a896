"""The tasks, one a file. A file's name is its value of `--task`, and `TASK` is its class."""
