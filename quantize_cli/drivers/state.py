"""Which output of a streaming model is which input of its next call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, TensorSpec

_DIRECTION = re.compile(r"(input|output|in|out|new|next|prev|past|present|init|initial|last|final)")
_STATE = re.compile(r"state|cache|past|hidden|memory|^[hc](_?(\d+|in|x))?$", re.IGNORECASE)
_GROWING = re.compile(r"past|seq|len|time|cache", re.IGNORECASE)


@dataclass(frozen=True)
class State:
    input: TensorSpec
    output: str

    def __str__(self) -> str:
        return f"{self.input.name}={self.output}"

    def zeros(self, batch: int) -> Array:
        """At a sequence's start. An axis that grows is empty, and any other free one is a batch."""
        shape = [
            size if _is_fixed(size) else 0 if _GROWING.search(str(size)) else batch
            for size in self.input.shape or ()
        ]
        return np.zeros(np.array(shape, int), self.input.dtype)


def named_states(
    pairs: Sequence[str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[State, ...]:
    """Those of `--state INPUT=OUTPUT`."""
    known = {f"{x.name}={y.name}": (x, y) for x in inputs for y in outputs}
    states: dict[str, State] = {}
    for pair in dict.fromkeys(pairs):
        if pair not in known:
            names = (", ".join(spec.name for spec in side[:12]) for side in (inputs, outputs))
            raise InputError(
                "--state {}: expected INPUT=OUTPUT. The model's inputs are {}, and its outputs "
                "are {}.".format(pair, *names)
            )
        given, made = known[pair]
        if not _can_feed(made, given):
            raise InputError(
                f"--state {pair}: the output is {made.dtype} {made.shape}, which cannot feed an "
                f"input of {given.dtype} {given.shape}."
            )
        if states.setdefault(given.name, State(given, made.name)).output != made.name:
            raise InputError(f"--state {pair}: {states[given.name]} already feeds that input.")
    if len(states) == len(inputs) or {x.output for x in states.values()} >= {
        y.name for y in outputs
    }:
        raise InputError("--state leaves no input to feed or no output to judge. Name only states.")
    return tuple(states.values())


def evident_states(
    wanted: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[State, ...]:
    """A state for each of these inputs if names or shapes leave no doubt, and otherwise none."""
    found = []
    for given in wanted:
        able = [made for made in outputs if _can_feed(made, given)]
        named = [made for made in able if _stem(made.name) == _stem(given.name)]
        sized = [y for y in able if len(y.shape or ()) > 1 and any(map(_is_large, y.shape or ()))]
        if len(named or sized) != 1:
            return ()
        found.append(State(given, (named or sized)[0].name))
    distinct = len({state.output for state in found})
    return tuple(found) if len(found) == distinct < len(outputs) else ()


def is_named_as_state(name: str, outputs: Sequence[TensorSpec]) -> bool:
    stem = _stem(name)
    return bool(_STATE.search(name) or (stem and any(_stem(y.name) == stem for y in outputs)))


def states_by_order(
    wanted: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[State, ...]:
    """For inputs known to be states: models return them last, in the order that they take them."""
    unused, found = list(outputs), list[State]()
    for given in reversed(wanted):
        if able := [made for made in unused[1:] if _can_feed(made, given)]:
            found.insert(0, State(given, able[-1].name))
            unused.remove(able[-1])
    return tuple(found) if len(found) == len(wanted) else ()


def _stem(name: str) -> tuple[str, ...]:
    """What `h0` and `hn`, `state` and `stateN`, or `cache_in` and `new_cache` have in common."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", re.sub(r"^([hc])_?[0nx]$|N$", r"\1", name))
    kept = (word.lower() for word in words if not _DIRECTION.fullmatch(word.lower()))
    return tuple(kept) if not name.startswith("past_key_values") else _stem(name[15:])


def _can_feed(made: TensorSpec, given: TensorSpec) -> bool:
    if made.shape is None or given.shape is None:
        return made.dtype == given.dtype
    sizes = zip(made.shape, given.shape, strict=False)
    agree = all(a == b for a, b in sizes if _is_fixed(a) and _is_fixed(b))
    return made.dtype == given.dtype and len(made.shape) == len(given.shape) and agree


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size >= 0


def _is_large(size: object) -> bool:
    return isinstance(size, int) and size > 1
