"""Sound files, as raw waveforms, as the frames of a stream, or as Whisper's log-mel features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from quantize_cli.data.preprocess.audio_config import (
    RATES,
    SoundPadding,
    SoundSettings,
    sound_settings,
)
from quantize_cli.data.preprocess.audio_inputs import SPEECH_RATE, fill, role_of
from quantize_cli.data.preprocess.configs import CONFIG, find_config
from quantize_cli.data.preprocess.waveforms import log_mel
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample, UnfedInputs
from quantize_cli.data.sample_ids import clip_id
from quantize_cli.data.shaping.conform import conform, fixed_size, show_inputs
from quantize_cli.drivers.state import evident_states, states_by_order
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.files import hash_file, import_extra, reading
from quantize_cli.support.lazy import Lazy, chain

CLIP_SECONDS = 30  # Whisper's window. Longer clips cost attention much memory.


@dataclass(frozen=True)
class _AudioSteps:
    sound: TensorSpec
    rate: int
    length: int | None
    """Of each sample, in steps at `rate`; None for the clip's own."""
    normalize: bool
    mel: tuple[int, int, int] | None
    """Bands, window and hop."""
    padding: SoundPadding


@dataclass(frozen=True)
class _Clip:
    path: Path
    rate: int
    frames: int


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    _offer_states(files[0], context)
    clips = [_probe(path) for path in files]
    how = _choose_steps(clips, context)
    form = "log-mel features" if how.mel else "waveform"
    pieces = f"frames of {how.length}" if how.length else f"clips of at most {CLIP_SECONDS} s"
    scaling = ", normalized" if how.normalize else ""
    context.notes.append(f"Audio: mono {form} at {how.rate} Hz{scaling}, from {pieces}.")
    if context.sequences:
        return chain([_sequences(clip, how, context) for clip in clips])
    return chain([_samples(clip, how, context) for clip in clips])


def _offer_states(path: Path, context: Context) -> None:
    """Sound fills one input. If outputs evidently feed the others, the caller makes a stream."""
    others = [spec for spec in context.inputs if role_of(spec) is None][1:]
    unfed = [spec for spec in context.inputs if role_of(spec) == "state" or spec in others]
    states = evident_states(unfed, context.outputs)
    states = states or (() if others else states_by_order(unfed, context.outputs))
    if states and not context.sequences:
        message = f"{path}: sound cannot fill {show_inputs(unfed)}. Give --state INPUT=OUTPUT."
        raise UnfedInputs(message, (spec.name for spec in unfed), states)


def _probe(path: Path) -> _Clip:
    soundfile = import_extra("soundfile", "audio", path)
    with reading(path, "audio", RuntimeError, ValueError), path.open("rb") as file:
        info = soundfile.info(file)
        if not 0 < info.frames < 1 << 40 or info.samplerate not in RATES:
            raise ValueError(f"it claims {info.frames} frames at {info.samplerate} Hz")
    return _Clip(path, info.samplerate, info.frames)


def _choose_steps(clips: Sequence[_Clip], context: Context) -> _AudioSteps:
    config = find_config(context, ("feature_extractor", "audio_processor"))
    roles = set(map(role_of, context.inputs))
    given = sound_settings(config, takes_mask="mask" in roles) if config else SoundSettings()
    sound = _sound_input(context.inputs, clips[0].path, given)
    rate = _rate(given, "rate" in roles, clips[0], context)
    if given.mel:
        hop = given.mel[-1]
        length = (fixed_size(sound, -1) or int(given.seconds * rate) // hop) * hop
        return _AudioSteps(sound, rate, length, given.normalize, given.mel, given.padding)
    steps = fixed_size(sound, _time_axis(sound))
    if steps is None and ("state" in roles or context.sequences):
        sizes = [str(fixed_size(sound, axis) or 1) for axis in range(len(sound.shape or "??"))]
        sizes[_time_axis(sound)] = "N"
        raise InputError(
            f"{clips[0].path}: the model streams, and does not fix how many steps of sound it gets "
            f"in each call. Give that frame with --input-shape {sound.name}:{'x'.join(sizes)}."
        )
    return _AudioSteps(sound, rate, steps, given.normalize, None, given.padding)


def _rate(given: SoundSettings, is_told: bool, clip: _Clip, context: Context) -> int:
    """A model that `is_told` the rate in an input of its own gets the usual one for speech."""
    context.used.update(("preprocess", "sample_rate"))
    if rate := context.options.sample_rate or given.rate:
        return rate
    for settings in (context.metadata, context.config("config.json")):
        for stated in (str(settings.get(key)) for key in ("sample_rate", "sampling_rate")):
            if stated.isdecimal() and int(stated) in RATES:
                return int(stated)
    if is_told:
        return SPEECH_RATE
    raise InputError(
        f"{clip.path}: is at {clip.rate} Hz, but nothing says at which rate the model takes sound. "
        f"Give --sample-rate HZ, or put the model's {CONFIG} beside it."
    )


def _sound_input(inputs: Sequence[TensorSpec], path: Path, given: SoundSettings) -> TensorSpec:
    unknown = [spec for spec in inputs if role_of(spec) is None]
    if len(unknown) != 1:
        raise InputError(
            f"{path}: audio fills one input besides a sample rate, length, mask and state, but "
            f"the model takes {show_inputs(inputs)}. Add --data INPUT=PATH for the others, or "
            "use --data FILE.py:function."
        )
    (sound,) = unknown
    rank = len(sound.shape or "??")
    mono = rank < 3 or (rank == 3 and 1 in (fixed_size(sound, 1), fixed_size(sound, 2)))
    if given.features != 1 and not given.mel:
        raise InputError(
            f"{path}: feature_size={given.features} in the preprocessing asks for features, and "
            "only Whisper's are made. Use --data FILE.py:function."
        )
    if sound.dtype.kind != "f" or not (given.mel or mono):
        raise InputError(
            f"{path}: input {show_inputs([sound])} is not a mono float waveform. For Whisper, put "
            f"its {CONFIG} beside the model; for other features, use --data FILE.py:function."
        )
    return sound


def _time_axis(sound: TensorSpec) -> int:
    return -2 if len(sound.shape or ()) == 3 and fixed_size(sound, -1) == 1 else -1


def _samples(clip: _Clip, how: _AudioSteps, context: Context) -> Sequence[Sample]:
    short = -(-clip.frames * how.rate // clip.rate) < (how.length or 0)
    padding = how.padding if short and how.padding != SoundPadding() else None
    feed = partial(_feed, how=how, inputs=context.inputs)
    return _pieces(clip, how, how.length, feed, padding, context)


def _sequences(clip: _Clip, how: _AudioSteps, context: Context) -> Sequence[Sample]:
    def feed(wave: Array, where: str) -> Feed:
        frames = np.split(wave, range(how.length or len(wave), len(wave), how.length or 1))
        steps = [_feed(frame, how, context.inputs, where) for frame in frames]
        return {name: np.stack([step[name] for step in steps]) for name in steps[0]}

    return _pieces(clip, how, None, feed, how.padding, context)


def _pieces(
    clip: _Clip,
    how: _AudioSteps,
    length: int | None,
    feed: Callable[..., Feed],
    padding: SoundPadding | None,
    context: Context,
) -> Sequence[Sample]:
    """Of `length` steps, or else as few equal ones as will do. `padding` goes into their ids."""
    longest = -(-(length or CLIP_SECONDS * how.rate) * clip.rate // how.rate)
    count = -(-clip.frames // longest)
    span = longest if length else -(-clip.frames // count)
    content: Callable[[], str] = cache(partial(hash_file, clip.path))

    def sample(index: int) -> Sample:
        where = f"{clip.path}" + (f", at {index * span / clip.rate:.2f} s" if count > 1 else "")
        # The last piece ends with the clip, rather than in padding.
        start = max(0, min(index * span, clip.frames - span))

        def excerpt(path: Path) -> Array:
            other = _probe(path)
            first, last = (step * other.rate // clip.rate for step in (start, start + span))
            return _wave(other, first, last, how)

        def digest() -> str:
            return clip_id(
                content(),
                index,
                how,
                how.sound,
                context.inputs,
                padding,
                is_sequence=context.sequences,
            )

        return Sample(
            where,
            lambda: feed(_wave(clip, start, start + span, how), where=where),
            digest,
            clip.path,
            excerpt=excerpt,
            origin=str(clip.path),
        )

    return Lazy(count, sample)


def _wave(clip: _Clip, start: int, stop: int, how: _AudioSteps) -> Array:
    soundfile = import_extra("soundfile", "audio", clip.path)
    with reading(clip.path, "audio", RuntimeError, ValueError), clip.path.open("rb") as file:
        wave, _ = soundfile.read(file, start=start, stop=stop, dtype="float32", always_2d=True)
        if not len(wave):
            raise ValueError("it is truncated")
    soxr = import_extra("soxr", "audio", clip.path)
    mono = wave.mean(axis=1)
    return np.asarray(mono if clip.rate == how.rate else soxr.resample(mono, clip.rate, how.rate))


def _feed(wave: Array, how: _AudioSteps, inputs: Sequence[TensorSpec], where: str) -> Feed:
    wave = wave[: how.length]
    heard = len(wave)
    gap = (how.length or heard) - heard
    if how.normalize and not how.padding.normalized:
        wave = _normalized(wave)
    wave = np.pad(
        wave, (gap, 0) if how.padding.left else (0, gap), constant_values=how.padding.value
    )
    if how.padding.normalized:
        wave = _normalized(wave)
    steps = len(wave)
    if how.mel:
        sound = log_mel(wave, how.rate, *how.mel)
        # A frame counts as heard if its first step is.
        hop, steps = how.mel[-1], sound.shape[-1]
        heard = heard // hop if how.padding.left else -(-heard // hop)
    else:
        shape = [1] * len(how.sound.shape or "??")
        shape[_time_axis(how.sound)] = steps
        sound = wave.reshape(shape)
    arrays = {s.name: fill(s, how.rate, heard, steps) for s in inputs if role_of(s)}
    if how.padding.left:
        arrays |= {s.name: arrays[s.name][:, ::-1] for s in inputs if role_of(s) == "mask"}
    return conform(arrays | {how.sound.name: sound}, inputs, where)


def _normalized(wave: Array) -> Array:
    return np.asarray((wave - wave.mean()) / np.sqrt(wave.var() + 1e-7))


READER = Reader("audio", (".wav", ".flac", ".ogg", ".mp3"), read)
