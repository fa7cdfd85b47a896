"""Two towers, whose vectors say which text goes with which picture."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantize_cli.data.preprocess.configs import two_tower_config
from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.drivers.towers import vector_outputs
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import drawing, tokens
from quantize_cli.tasks.labels.captions import caption_scoring
from quantize_cli.tasks.modules import unit_length
from quantize_cli.tasks.task import Tally, Task, TaskSetup, wrong_outputs


class Tower(NamedTuple):
    keys: Sequence[Hashable]
    """The same for the same picture or text."""
    vectors: Array
    best: Mapping[Hashable, Hashable] = {}
    """For each that no earlier sample has, the key of its best match in the other tower."""


class Towers(NamedTuple):
    pictures: Tower
    texts: Tower


class Match(Task[Towers]):
    measure = "same best text for each picture, and best picture for each text"
    unit = "matches"
    floor = 96.5
    relates = has_margins = reads_features = True

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        names = vector_outputs(list(answer))
        shapes = {answer[name].shape[1:] for name in names}
        if len(names) != 2 or len(shapes) != 1 or not tokens.id_rows(feed):
            expected = "pictures and texts as inputs, and the outputs image_embeds and text_embeds"
            raise wrong_outputs("--task match", expected, answer)
        # The logits of one sample say little, and follow from the vectors.
        self.outputs = (*names, *(name for name in answer if "logits" in name))

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        named = two_tower_config(setup.config) or "it has a tower for pictures and one for texts"
        return named if setup.has_towers else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Towers]:
        pictures, texts = (
            unit_length(np.nan_to_num(answer[x].astype("f"))) for x in self.outputs[:2]
        )
        pixels = drawing.pictures_in(feed)
        seen = [zlib.crc32(x[::7].tobytes()) for x in (pictures if pixels is None else pixels)]
        said = [tuple(ids.tolist()) for ids in tokens.id_rows(feed)]
        return [Towers(Tower(seen, pictures), Tower(said, texts))]

    def among(self, items: Sequence[Towers]) -> Sequence[Towers]:
        pictures, texts = (
            {key: x for tower in side for key, x in zip(tower.keys, tower.vectors, strict=True)}
            for side in zip(*items, strict=True)
        )
        left = _best(pictures, texts), _best(texts, pictures)

        def matched(tower: Tower, best: dict[Hashable, Hashable]) -> Tower:
            return tower._replace(best={key: best.pop(key) for key in tower.keys if key in best})

        return [Towers(*map(matched, item, left)) for item in items]

    def tally(self, exact: Towers, found: Towers) -> Tally:
        sides = list(zip(exact, found, strict=True))
        same = [x.best[key] == y.best[key] for x, y in sides for key in x.best]
        loss = sum(float(np.square(y.vectors - x.vectors).sum(axis=1).mean()) for x, y in sides)
        return Tally(len(same), sum(same), loss, 2)

    def panel(self, item: Towers, other: Towers, feed: Feed) -> Panel:
        def shown(key: Hashable) -> str:
            return tokens.spelled(np.array(key), self.setup)

        spans = [
            (f"Its best text: {shown(text)!r}. ", text != other.pictures.best[key])
            for key, text in item.pictures.best.items()
        ]
        moved = (key for key, best in item.texts.best.items() if best != other.texts.best[key])
        spans += [(f"{shown(key)!r} has another best picture. ", True) for key in moved]
        return Panel("", drawing.jpeg(drawing.shown(feed, self.setup.bgr)), tuple(spans))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        return caption_scoring(pool, context, self)


def _best(
    own: Mapping[Hashable, Array], others: Mapping[Hashable, Array]
) -> dict[Hashable, Hashable]:
    """With only one other, there is nothing to choose."""
    keys, held = list(others), np.array(list(others.values()))
    return {key: keys[(held @ x).argmax()] for key, x in own.items() if len(keys) > 1}


TASK = Match
