"""Keeps one copy of large initializers that are identical."""

from collections import defaultdict
from collections.abc import Callable, Hashable

import onnx_ir as ir

from quantize_cli.graph.rewrite import move_initializer
from quantize_cli.graph.store import StoredTensor, fingerprint

_GLANCE_BYTES = 1024  # Tells most weights apart without reading them whole.


def merge_duplicates(model: ir.Model) -> None:
    stored = [
        value
        for graph in model.graphs()
        for value in graph.initializers.values()
        if isinstance(value.const_value, StoredTensor) and not value.is_graph_output()
    ]
    # Nearly all weights differ at a glance, and are never read in full.
    alike = (x for same in _groups(stored, lambda x: str(x.shape)) for x in same)
    for similar in _groups(list(alike), _glance):
        for first, *copies in _groups(similar, lambda value: fingerprint(_stored(value))):
            if any(copy.graph is not first.graph for copy in copies):
                move_initializer(first, model.graph)
            for copy in copies:
                copy.replace_all_uses_with(first)


def _groups(values: list[ir.Value], key: Callable[[ir.Value], Hashable]) -> list[list[ir.Value]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _stored(value: ir.Value) -> StoredTensor:
    assert isinstance(value.const_value, StoredTensor)
    return value.const_value


def _glance(value: ir.Value) -> Hashable:
    stored = _stored(value).on_disk()
    with open(stored.path, "rb") as file:
        return value.dtype, str(value.shape), file.read(_GLANCE_BYTES)
