"""Samples whose state is always zero are frames of a stream, each cut off from the one before."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantize_cli.data.load import Pools
from quantize_cli.data.sample import Sample
from quantize_cli.data.sample_ids import hash_text
from quantize_cli.data.sources import Pool
from quantize_cli.drivers.decoder import is_cache
from quantize_cli.drivers.state import State, evident_states, is_named_as_state
from quantize_cli.numerics.tensors import Feed
from quantize_cli.support.lazy import Lazy, evenly

_SEQUENCES = 8  # Some calibrate and some judge.
_FEWEST_STEPS, _MOST_STEPS = 8, 256
_LOOKED_AT = 256


def fresh_states(pools: Pools) -> tuple[State, ...]:
    """Those that the samples can be joined to exercise. Labels tie a sample to its one call."""
    context, options = pools.context, pools.context.options
    every = [pool for pool in (pools.data, pools.evaluation) if pool is not None]
    if options.labels or options.metric or options.needs_score or not every:
        return ()
    if any(pool.synthetic or len(pool.samples) < _SEQUENCES * _FEWEST_STEPS for pool in every):
        return ()
    zero = [spec for spec in context.inputs if is_named_as_state(spec.name, context.outputs)]
    zero = [spec for spec in zero if not is_cache(spec.name)]
    shapes = set()
    for sample in (x for pool in every for x in evenly(pool.samples, _LOOKED_AT)):
        if not zero:
            break
        feed = sample.read()
        zero = [spec for spec in zero if feed[spec.name].size and not feed[spec.name].any()]
        shapes.add(tuple(values.shape for values in feed.values()))
    is_stream = len(shapes) == 1 and 0 < len(zero) < len(context.inputs)
    return evident_states(zero, context.outputs) if is_stream else ()


def in_sequences(pools: Pools, states: Sequence[State]) -> Pools:
    """Each run of neighbouring samples becomes one, without its states."""
    carried = {state.input.name for state in states}
    fed = tuple(spec for spec in pools.context.inputs if spec.name not in carried)

    def sequence(frames: Sequence[Sample]) -> Sample:
        def read() -> Feed:
            feeds = [frame.read() for frame in frames]
            names = (name for name in feeds[0] if name not in carried)
            return {name: np.stack([x[name] for x in feeds]) for name in names}

        where = f"{frames[0].where} and the next {len(frames) - 1}"
        return Sample(where, read, lambda: hash_text(*map(Sample.identity, frames)))

    def joined(pool: Pool) -> Pool:
        steps = min(len(pool.samples) // _SEQUENCES, _MOST_STEPS)
        runs = Lazy(
            len(pool.samples) // steps,
            lambda index: sequence(pool.samples[index * steps : (index + 1) * steps]),
        )
        return replace(pool, samples=runs)

    data = pools.data and joined(pools.data)
    is_shared = pools.evaluation is pools.data
    evaluation = data if is_shared else pools.evaluation and joined(pools.evaluation)
    return Pools(data, evaluation, replace(pools.context, inputs=fed, sequences=True))
