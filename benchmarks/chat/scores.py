"""KL divergence from the float folder, which comes first. One model is open at a time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import log_softmax
from tokenizers import Tokenizer

from benchmarks.folders.loops import Decoder, model_file
from benchmarks.folders.scores import Folders, language_speeds
from benchmarks.jobs.job import session
from benchmarks.workspace import Record
from quantize_cli.numerics.tensors import Array

QUESTIONS = ("What do you see here?", "Tell me about this photo.", "What is the main subject?")
IMAGE, END, TILE, ANSWER = 49190, 49279, 512, 64


def divergence(exact: Sequence[Array], found: Sequence[Array]) -> float:
    ours, theirs = (log_softmax(np.concatenate(x), axis=1) for x in (exact, found))
    return float((np.exp(ours) * (ours - theirs)).sum(axis=1).mean())


def chat_models(
    folders: Folders, texts: Mapping[str, Sequence[str]], at_once: int, cached: int
) -> Iterator[Record]:
    tokenizer, exact = _tokenizer(folders), {}
    speeds = language_speeds(folders, tokenizer.encode(texts["prose"][0]).ids)
    for title, folder in folders.items():
        model, row = Decoder(folder), {"file": title}
        for kind, some in texts.items():
            found = [model.fed(tokenizer.encode(x).ids[: at_once + cached], at_once) for x in some]
            row[f"KL, {kind}"] = divergence(exact.setdefault(kind, found), found)
        yield row | speeds[title]


def smolvlm(folders: Folders, photos: Sequence[Path]) -> Iterator[Record]:
    """On the float model's answers. Every fourth picture is also cut into four tiles."""
    tokenizer, scripts, exact = _tokenizer(folders), {}, {}
    for title, folder in folders.items():
        stems = "vision_encoder", "embed_tokens"
        answer = partial(_answer, *(session(model_file(folder, x)) for x in stems), Decoder(folder))
        found: dict[str, list[Array]] = {"one tile": [], "five tiles": []}
        for number, photo in enumerate(photos):
            pixels, marks = _tiles(photo, side := 2 * (number % 4 == 3))
            text = f"<|im_start|>User:{marks}{QUESTIONS[number % 3]}<end_of_utterance>\nAssistant:"
            logits, scripts[photo] = answer(pixels, tokenizer.encode(text).ids, scripts.get(photo))
            found["five tiles" if side else "one tile"].append(logits)
        yield {"file": title} | {
            f"KL, {n}": divergence(exact.setdefault(n, x), x) for n, x in found.items()
        }


def _tiles(photo: Path, side: int) -> tuple[Array, str]:
    picture, features = Image.open(photo).convert("RGB"), "<image>" * 64
    large, tiles, marks = picture.resize((max(side, 1) * TILE,) * 2, Image.LANCZOS), [], ""
    for row, column in np.ndindex(side, side):
        tiles.append(large.crop(tuple(TILE * x for x in (column, row, column + 1, row + 1))))
        marks += f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>{features}"
        marks += "\n" * (column == side - 1)
    tiles.append(picture.resize((TILE, TILE), Image.LANCZOS))
    marks += (
        "\n" * bool(side)
        + f"<fake_token_around_image><global-img>{features}<fake_token_around_image>"
    )
    return np.array(tiles, np.float32).transpose(0, 3, 1, 2)[None] / 127.5 - 1, marks


def _answer(vision, table, decoder, pixels, prompt, script) -> tuple[Array, list[int]]:
    (features,) = vision.run(None, {"pixel_values": pixels})
    tokens, written, rows, state, seen = prompt, [], [], {}, 0
    while len(written) < ANSWER and written[-1:] != [END]:
        (vectors,) = table.run(None, {"input_ids": np.array([tokens])})
        if not seen:
            vectors[0, np.equal(tokens, IMAGE)] = features.reshape(-1, vectors.shape[-1])
        logits, state = decoder.step(tokens, state | {"inputs_embeds": vectors}, seen)
        rows.append(logits[-1])
        seen += len(tokens)
        written += (tokens := [script[len(written)] if script else int(logits[-1].argmax())])
    return np.array(rows), written


def _tokenizer(folders: Folders) -> Tokenizer:
    return Tokenizer.from_file(str(next(iter(folders.values())) / "tokenizer.json"))
