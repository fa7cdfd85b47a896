"""What each kind of folder is scored by. The first folder is the float one."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.folders.loops import Decoder, EncoderDecoder
from benchmarks.hub_feeds import RATE
from benchmarks.workspace import Record
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.runtime.timing import time_interleaved

WINDOWS, AT_ONCE, CACHED, PROMPT = 4, 352, 32, 256
TIMING_SECONDS = 15
Folders = Mapping[str, Path]


def language_speeds(folders: Folders, ids: Sequence[int]) -> dict[str, Record]:
    models = [Decoder(folder) for folder in folders.values()]
    prompts = _speedups([partial(x.step, ids[:PROMPT], {}, 0) for x in models])
    states = [x.step(ids[:PROMPT], {}, 0)[1] for x in models]

    def some_tokens(model: Decoder, state: Feed) -> None:
        for seen in range(PROMPT, PROMPT + 8):
            _, state = model.step(ids[seen : seen + 1], state, seen)

    steps = _speedups([partial(some_tokens, *pair) for pair in zip(models, states, strict=True)])
    speeds = zip(folders, prompts, steps, strict=True)
    return {title: {"prompt": prompt, "each token": step} for title, prompt, step in speeds}


def language_models(folders: Folders, text: str) -> Iterator[Record]:
    from scipy.special import log_softmax

    ids = _tokenizer(folders).encode(text).ids[: WINDOWS * (AT_ONCE + CACHED)]
    windows, speeds = np.reshape(ids, (WINDOWS, -1)).tolist(), language_speeds(folders, ids)
    exact: Array | None = None
    for title, folder in folders.items():
        model = Decoder(folder)
        found = np.concatenate([log_softmax(model.fed(x, AT_ONCE), axis=1) for x in windows])
        exact = found if exact is None else exact
        yield {
            "file": title,
            "KL": float((np.exp(exact) * (exact - found)).sum(axis=1).mean()),
            "same next token %": 100 * float(np.mean(exact.argmax(1) == found.argmax(1))),
        } | speeds[title]


def whisper(folders: Folders, clips: Sequence[Path], said: Sequence[str]) -> Iterator[Record]:
    import jiwer
    import soundfile
    from transformers import WhisperFeatureExtractor

    source = next(iter(folders.values()))
    hear = partial(WhisperFeatureExtractor.from_pretrained(source), sampling_rate=RATE)
    feeds = [{"input_features": hear(soundfile.read(x)[0]).input_features[0][None]} for x in clips]
    config = json.loads((source / "generation_config.json").read_text())
    start = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
    prompt = list(map(_tokenizer(folders).token_to_id, start))
    rules = prompt, config["eos_token_id"], config["suppress_tokens"]
    for row, texts in _written(folders, feeds, *rules):
        yield row | {"wrong words %": 100 * jiwer.wer(list(map(_plain, said)), texts)}


def t5(folders: Folders, questions: Sequence[str]) -> Iterator[Record]:
    ids = (np.array([x.ids]) for x in map(_tokenizer(folders).encode, questions))
    feeds = [{"input_ids": x, "attention_mask": np.ones_like(x)} for x in ids]
    return (row for row, _ in _written(folders, feeds, [0], 1, ()))


def _written(
    folders: Folders, feeds: Sequence[Feed], prompt: list[int], end: int, banned: Sequence[int]
) -> Iterator[tuple[Record, list[str]]]:
    import jiwer

    calls = [
        partial(EncoderDecoder(x).generate, prompt=prompt, end=end, banned=banned)
        for x in folders.values()
    ]
    answers = [list(map(call, feeds)) for call in calls]
    typical = int(np.argsort(list(map(len, answers[0])))[len(feeds) // 2])
    speedups = _speedups([partial(x, feeds[typical], script=answers[0][typical]) for x in calls])
    texts = [list(map(_plain, _tokenizer(folders).decode_batch(x))) for x in answers]
    for title, own, speedup in zip(folders, texts, speedups, strict=True):
        changed = 100 * jiwer.wer(texts[0], own)
        yield {"file": title, "changed words %": changed, "speedup": speedup}, own


def _plain(text: str) -> str:
    return " ".join(re.findall(r"[\w']+", text.lower())) or "-"


def _tokenizer(folders: Folders) -> Tokenizer:
    return Tokenizer.from_file(str(next(iter(folders.values())) / "tokenizer.json"))


def _speedups(jobs: Sequence[Callable[[], object]]) -> list[float]:
    times = time_interleaved(jobs, TIMING_SECONDS)
    return list(np.median(times[:, :1] / times, axis=0))
