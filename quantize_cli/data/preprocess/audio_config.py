"""A feature extractor's settings for sound. A key is obeyed, known to be harmless, or refused."""

import math
from dataclasses import dataclass

from quantize_cli.data.preprocess.configs import Family, ProcessorConfig
from quantize_cli.support.files import reading

RATES = range(1000, 768_001)

_MAX_CHUNK_SECONDS = 3600
_HARMLESS = {"n_samples", "nb_max_frames", "mel_filters"}  # Whisper's class works them out anew.
_ONLY = {"dither": (None, 0), "padding_side": (None, "left", "right")}

_WAVE = {"sampling_rate": 16000, "feature_size": 1, "padding_value": 0.0, "padding_side": "right"}
_UNTYPED = Family(
    "", "", _WAVE | {"sampling_rate": None, "do_normalize": False, "return_attention_mask": True}
)
_FAMILIES = (
    Family(
        "Wav2Vec2",
        "wav2vec2 wav2vec2-conformer hubert wavlm data2vec-audio unispeech unispeech-sat sew sew-d",
        _WAVE | {"do_normalize": True, "return_attention_mask": False},
    ),
    Family(
        "Whisper",
        "whisper",
        _WAVE
        | {"feature_size": 80, "n_fft": 400, "hop_length": 160, "chunk_length": 30}
        | {"dither": 0.0, "return_attention_mask": False},
    ),
)


@dataclass(frozen=True)
class SoundPadding:
    """How a clip that is too short is filled up."""

    value: float = 0.0
    left: bool = False
    normalized: bool = False
    """Along with the sound, as transformers does when it makes no mask."""


@dataclass(frozen=True)
class SoundSettings:
    rate: int | None = None
    normalize: bool = False
    features: int = 1
    mel: tuple[int, int, int] | None = None
    """Bands, window and hop."""
    seconds: float = 0
    """Of the sound in one set of mel features."""
    padding: SoundPadding = SoundPadding()


def sound_settings(config: ProcessorConfig, *, takes_mask: bool) -> SoundSettings:
    family = config.family(_FAMILIES, _UNTYPED)
    if family is None:
        raise config.refusal(
            [config.type_key],
            "For a plain waveform give --preprocess FILE.json with only sampling_rate and "
            "do_normalize",
        )
    values = {key: config.values.get(key, usual) for key, usual in family.defaults.items()}
    keys = config.unread(family, _HARMLESS, known={"do_normalize"})
    keys += [key for key, allowed in _ONLY.items() if values.get(key) not in allowed]
    if keys:
        raise config.refusal(
            keys, "If it does not, give --preprocess a copy of the file without it"
        )
    with reading(config.path, "audio settings", ValueError, TypeError, ArithmeticError):
        rate = None if values["sampling_rate"] is None else int(values["sampling_rate"])
        features, filler = int(values["feature_size"]), float(values["padding_value"] or 0)
        mel, seconds = None, float(values.get("chunk_length", 1))
        if "n_fft" in values:
            mel = features, int(values["n_fft"]), int(values["hop_length"])
        sized = min(mel or [1]) > 0 and 1 <= seconds <= _MAX_CHUNK_SECONDS
        if not (sized and math.isfinite(filler) and (rate is None or rate in RATES)):
            raise ValueError("a rate, a size or padding_value is out of range")
    normalize = bool(values.get("do_normalize"))
    masked = takes_mask or values["return_attention_mask"]
    padding = SoundPadding(filler, values["padding_side"] == "left", normalize and not masked)
    return SoundSettings(rate, normalize, features, mel, seconds, padding)
