"""Several files as one model, so that every stage treats a whole job as it does one graph.

The graphs stand side by side, unconnected. Each name in them starts with its file's stem.
"""

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from quantize_cli.graph.edit import all_values, name_of, remove_unused
from quantize_cli.graph.passes.functions import inline_functions
from quantize_cli.graph.passes.names import name_everything

_HEADERS = "parts of a joined model"
_FIELDS = (
    "ir_version",
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
)


def joined(parts: Mapping[str, ir.Model]) -> ir.Model:
    """A lone part is returned as it is. The metadata of several is what they all share."""
    first, *others = parts.values()
    if not others:
        return first
    graph, headers = ir.Graph([], [], nodes=[], name="joined"), {}
    for stem, source in parts.items():
        part = source.clone()
        inline_functions(part)
        name_everything(part)
        headers[stem] = _header(part)
        _prefix_names(part, f"{stem}/")
        _move(part.graph, graph)
    shared = {
        key: value
        for key, value in first.metadata_props.items()
        if all(other.metadata_props.get(key) == value for other in others)
    }
    return ir.Model(
        graph,
        ir_version=max(part.ir_version for part in parts.values()),
        producer_name=first.producer_name,
        producer_version=first.producer_version,
        metadata_props={**shared, _HEADERS: json.dumps(headers)},
    )


def is_joined(model: ir.Model) -> bool:
    return _HEADERS in model.metadata_props


def parts_of(model: ir.Model) -> dict[str, ir.Model]:
    """By stem, with the inputs and outputs under their own names. A lone model's stem is empty."""
    if not is_joined(model):
        return {"": model}
    headers = json.loads(model.metadata_props[_HEADERS])
    return {stem: _part(model, stem, header) for stem, header in headers.items()}


def _header(part: ir.Model) -> dict[str, Any]:
    return {name: getattr(part, name) for name in _FIELDS} | {
        "graph": part.graph.name,
        "opsets": dict(part.opset_imports),
        "metadata": dict(part.metadata_props),
        "inputs": list(map(name_of, part.graph.inputs)),
        "outputs": list(map(name_of, part.graph.outputs)),
    }


def _prefix_names(part: ir.Model, prefix: str) -> None:
    """A name that has the prefix from an earlier joining keeps it, unless two would then clash."""
    interface = {*part.graph.inputs, *part.graph.outputs}
    groups: list[list[Any]] = [list(part.graph.all_nodes()), list(dict.fromkeys(all_values(part)))]
    for items in groups:
        wanted = {prefix + x.name for x in items if x.name and not x.name.startswith(prefix)}
        changing = [
            x
            for x in items
            if x.name and (x in interface or not x.name.startswith(prefix) or x.name in wanted)
        ]
        # The longest first, so that each name is free by the time that it is given.
        for item in sorted(changing, key=lambda x: -len(x.name)):
            item.name = prefix + item.name


def _move(source: ir.Graph, graph: ir.Graph) -> None:
    inputs, outputs, nodes = list(source.inputs), list(source.outputs), list(source)
    constants = list(source.initializers.values())
    source.inputs.clear()
    source.outputs.clear()
    source.initializers.clear()
    source.remove(nodes)
    graph.inputs.extend(inputs)
    for value in constants:
        graph.register_initializer(value)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    for domain, version in source.opset_imports.items():
        graph.opset_imports[domain] = max(version, graph.opset_imports.get(domain, 0))


def _part(model: ir.Model, stem: str, header: Mapping[str, Any]) -> ir.Model:
    part = model.clone()
    graph = part.graph
    ports = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    graph.outputs.clear()
    graph.outputs.extend(ports[f"{stem}/{name}"] for name in header["outputs"])
    remove_unused(part)
    graph.inputs.clear()
    graph.inputs.extend(ports[f"{stem}/{name}"] for name in header["inputs"])
    for name in (*header["inputs"], *header["outputs"]):
        ports[f"{stem}/{name}"].name = name
    used = {node.domain for node in graph.all_nodes()}
    opsets = {d: v for d, v in model.opset_imports.items() if d in used} | header["opsets"]
    graph.opset_imports.clear()
    graph.opset_imports.update(opsets)
    graph.name = header["graph"]
    for name in _FIELDS:
        setattr(part, name, header[name])
    del part.metadata_props[_HEADERS]
    part.metadata_props.update(header["metadata"] | part.metadata_props)
    return part
