"""Sound files, as raw waveforms, as the frames of a stream, or as Whisper's log-mel features."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from quantize_cli.data.preprocess.audio_inputs import (
    SPEECH_RATE,
    STREAM_FRAME_SECONDS,
    fill,
    next_state,
    role_of,
)
from quantize_cli.data.preprocess.images import CONFIG
from quantize_cli.data.preprocess.waveforms import log_mel, resample
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample, hash_text
from quantize_cli.data.shaping.conform import conform, fixed_size, show_inputs
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.runtime.session import Machine, RunError, Session
from quantize_cli.support.files import hash_file, import_extra, read_config, reading
from quantize_cli.support.lazy import Lazy, chain

CLIP_SECONDS = 30  # Whisper's window. Longer clips cost attention much memory.
LEAD_IN_FRAMES = 32  # More settle the state further, at a model run each.

_RATES = range(1000, 768_001)


@dataclass(frozen=True)
class _AudioSteps:
    sound: TensorSpec
    rate: int
    length: int | None
    """Of each sample, in steps at `rate`; None for the clip's own."""
    normalize: bool
    mel: tuple[int, int, int] | None
    """Bands, window and hop."""

    def __repr__(self) -> str:
        """Part of each sample's id, which statistics files store, so it must not change."""
        return f"_Recipe({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


@dataclass(frozen=True)
class _Clip:
    path: Path
    rate: int
    frames: int


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    clips = [_probe(path) for path in files]
    how = _choose_steps(clips, context)
    form = "log-mel features" if how.mel else "waveform"
    pieces = f"frames of {how.length}" if how.length else f"clips of at most {CLIP_SECONDS} s"
    scaling = ", normalized" if how.normalize else ""
    context.notes.append(f"Audio: mono {form} at {how.rate} Hz{scaling}, from {pieces}.")
    session = _streaming_session(clips[0], how, context)
    return chain([_samples(clip, how, context, session) for clip in clips])


def _probe(path: Path) -> _Clip:
    soundfile = import_extra("soundfile", "audio", path)
    with reading(path, "audio", RuntimeError, ValueError), path.open("rb") as file:
        info = soundfile.info(file)
        if not 0 < info.frames < 1 << 40 or info.samplerate not in _RATES:
            raise ValueError(f"it claims {info.frames} frames at {info.samplerate} Hz")
    return _Clip(path, info.samplerate, info.frames)


def _choose_steps(clips: Sequence[_Clip], context: Context) -> _AudioSteps:
    named = context.options.preprocess
    config = read_config(Path(named)) if named else context.config(CONFIG)
    whisper = "Whisper" in str(config.get("feature_extractor_type"))
    sound = _sound_input(context.inputs, clips[0].path, whisper, config)
    roles = set(map(role_of, context.inputs))
    usual = SPEECH_RATE if whisper or "rate" in roles else statistics.mode(c.rate for c in clips)
    with reading(Path(named or CONFIG), "audio settings", ValueError, TypeError):
        rate = int(config.get("sampling_rate", usual))
        mel = [int(config.get(k, v)) for k, v in (("feature_size", 80), ("n_fft", 400))]
        bands, window, hop = *mel, int(config.get("hop_length", 160))
        if rate not in _RATES or min(bands, window, hop) < 1:
            raise ValueError("a rate or a size is out of range")
    normalize = bool(config.get("do_normalize"))
    if whisper:
        length = (fixed_size(sound, -1) or CLIP_SECONDS * rate // hop) * hop
        return _AudioSteps(sound, rate, length, normalize, (bands, window, hop))
    steps = fixed_size(sound, _time_axis(sound))
    if steps is None and "state" in roles:
        steps = round(STREAM_FRAME_SECONDS * rate)
        context.warnings.append(
            f"The model streams and does not fix its frame, so {steps} steps were assumed. "
            f"Give its real frame with --input-shape {sound.name}:1xN."
        )
    if not config:
        context.notes.append(f"No {CONFIG} gives the model's sample rate or normalization.")
    return _AudioSteps(sound, rate, steps, normalize, None)


def _sound_input(
    inputs: Sequence[TensorSpec], path: Path, whisper: bool, config: dict[str, Any]
) -> TensorSpec:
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
    if sound.dtype.kind != "f" or not (whisper or (mono and config.get("feature_size", 1) == 1)):
        raise InputError(
            f"{path}: input {show_inputs([sound])} is not a mono float waveform. For Whisper, put "
            f"its {CONFIG} beside the model; for other features, use --data FILE.py:function."
        )
    return sound


def _time_axis(sound: TensorSpec) -> int:
    return -2 if len(sound.shape or ()) == 3 and fixed_size(sound, -1) == 1 else -1


def _streaming_session(clip: _Clip, how: _AudioSteps, context: Context) -> Session | None:
    """The float model, if it has state that can be carried from frame to frame."""
    if "state" not in map(role_of, context.inputs):
        return None
    session = None
    if context.model_path is not None:
        feed = _feed(_wave(clip, 0, 1, how), how, context.inputs, str(clip.path))
        try:
            session = Session(context.model_path, Machine())
            carried = _advance(session, feed, context.inputs)
        except RunError:
            carried = None
        session = session if carried else None
    if session is None:
        context.warnings.append(
            "The model's state could not be carried between frames and is zero in every sample, "
            "which understates its range. For real state use --data FILE.py:function."
        )
    return session


def _advance(session: Session, feed: Feed, inputs: Sequence[TensorSpec]) -> Feed | None:
    state = {spec.name: feed[spec.name] for spec in inputs if role_of(spec) == "state"}
    return next_state(state, list(session.run(feed).values()))


def _samples(
    clip: _Clip, how: _AudioSteps, context: Context, session: Session | None
) -> Sequence[Sample]:
    longest = -(-(how.length or CLIP_SECONDS * how.rate) * clip.rate // how.rate)
    count = -(-clip.frames // longest)
    span = longest if how.length else -(-clip.frames // count)
    content: Callable[[], str] = cache(partial(hash_file, clip.path))

    def feed(index: int, where: str) -> Feed:
        # The last piece ends with the clip, rather than in padding.
        start = max(0, min(index * span, clip.frames - span))
        lead_in = min(start // span, LEAD_IN_FRAMES) if session else 0
        wave = _wave(clip, start - lead_in * span, start + span, how)
        *earlier, last = np.array_split(wave, lead_in + 1)
        state: Feed = {}
        for frame in earlier:
            assert session is not None
            step = _feed(frame, how, context.inputs, where) | state
            state = _advance(session, step, context.inputs) or {}
        return _feed(last, how, context.inputs, where) | state

    def sample(index: int) -> Sample:
        where = f"{clip.path}" + (f", at {index * span / clip.rate:.2f} s" if count > 1 else "")
        made = index, how, context.inputs, session is None
        return Sample(
            where, lambda: feed(index, where), lambda: hash_text(content(), made), clip.path
        )

    return Lazy(count, sample)


def _wave(clip: _Clip, start: int, stop: int, how: _AudioSteps) -> Array:
    soundfile = import_extra("soundfile", "audio", clip.path)
    with reading(clip.path, "audio", RuntimeError, ValueError), clip.path.open("rb") as file:
        wave, _ = soundfile.read(file, start=start, stop=stop, dtype="float32", always_2d=True)
        if not len(wave):
            raise ValueError("it is truncated")
    return resample(wave.mean(axis=1), clip.rate, how.rate)


def _feed(wave: Array, how: _AudioSteps, inputs: Sequence[TensorSpec], where: str) -> Feed:
    wave = wave[: how.length]
    heard = len(wave)
    if how.normalize:
        wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
    wave = np.pad(wave, (0, (how.length or heard) - heard))
    steps = len(wave)
    if how.mel:
        sound = log_mel(wave, how.rate, *how.mel)
        heard, steps = -(-heard // how.mel[-1]), sound.shape[-1]
    else:
        shape = [1] * len(how.sound.shape or "??")
        shape[_time_axis(how.sound)] = steps
        sound = wave.reshape(shape)
    arrays = {s.name: fill(s, how.rate, heard, steps) for s in inputs if role_of(s)}
    return conform(arrays | {how.sound.name: sound}, inputs, where)


READER = Reader("audio", (".wav", ".flac", ".ogg", ".mp3"), read)
