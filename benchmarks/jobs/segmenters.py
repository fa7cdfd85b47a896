"""A small head on ResNet-18's features, trained here on 100 of COCO's pictures and masks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.hub import EXPORTS
from benchmarks.hub_feeds import IMAGENET, nchw
from benchmarks.jobs.fit import tallier
from benchmarks.jobs.job import Job
from benchmarks.workspace import Workspace
from quantize_cli.numerics.tensors import Array

SIDE, WIDTH, STEPS, BATCH, UNLABELLED = 224, 48, 300, 16, 255
# COCO's ids for each class. All others make class 0.
PEOPLE = [[1]]
SCENES = [[1], range(2, 10), range(16, 26), range(52, 62), [187], [184, 193]]


def people(space: Workspace, sources: Path) -> Job:
    return _job(space.work / "people", sources, PEOPLE, "val2017")


def scenes(space: Workspace, sources: Path) -> Job:
    """People, vehicles, animals, food, sky and greenery."""
    return _job(space.work / "scenes", sources, SCENES, "val2017")


def seen_scenes(space: Workspace, sources: Path) -> Job:
    """On its training pictures it stands in for an accurate model, which has more to lose."""
    return _job(space.work / "scenes", sources, SCENES, "train2017")


def _job(folder: Path, sources: Path, groups: Sequence[Sequence[int]], part: str) -> Job:
    coco, model, classes = sources / "coco128_yolo", folder / "model.onnx", len(groups) + 1
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _train(*_read(coco, "train2017", groups), classes, model)
    pictures, masks = _read(coco, part, groups)
    return Job(
        model,
        ["--task", "segment", "--preprocess", "imagenet", "--resize", "stretch"],
        coco / "images/train2017",
        ["--eval-data", coco / "images" / part],
        feeds=lambda: [{"pixels": pictures[:1]}],
        tallies=tallier(model, [{"pixels": x[None]} for x in pictures], list(masks), classes),
    )


def _read(coco: Path, part: str, groups: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    table, pictures, masks = np.zeros(256, int), [], []
    for number, ids in [(UNLABELLED, [0]), *enumerate(groups, 1)]:
        table[list(ids)] = number
    for path in sorted((coco / "semantic_segmentation/masks" / part).iterdir()):
        image = Image.open(coco / "images" / part / f"{path.stem}.jpg").convert("RGB")
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        pictures.append(nchw(image, *(255 * np.array(IMAGENET)))[0])
        masks.append(table[Image.open(path).resize((SIDE, SIDE), Image.Resampling.NEAREST)])
    return np.array(pictures), np.array(masks)


def _train(pictures: Array, masks: Array, classes: int, path: Path) -> None:
    import timm
    import torch
    from torch import nn

    class Segmenter(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            name = f"hf-hub:{EXPORTS['resnet18'].repo}"
            self.body = timm.create_model(name, True, features_only=True, out_indices=(2, 3, 4))
            self.sides = nn.ModuleList(
                nn.Sequential(nn.Conv2d(128 * n, WIDTH, 1), nn.Upsample(None, n, "bilinear"))
                for n in (1, 2, 4)
            )
            mix, last = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, classes, 1)
            self.top = nn.Sequential(nn.ReLU(), mix, nn.ReLU(), last)

        def head(self, levels: Sequence[Any]) -> Any:
            first, second, third = (side(x) for side, x in zip(self.sides, levels, strict=True))
            return self.top(first + second + third)

        def forward(self, pixels: Any) -> Any:
            return nn.functional.interpolate(self.head(self.body(pixels)), None, 8, "bilinear")

    torch.manual_seed(0)
    network = Segmenter().eval()
    pixels, truth = (torch.tensor(np.concatenate([x, x[..., ::-1]])) for x in (pictures, masks))
    with torch.no_grad():
        levels = [torch.cat(x) for x in zip(*map(network.body, pixels.split(BATCH)), strict=True)]
    optimizer = torch.optim.AdamW([*network.sides.parameters(), *network.top.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS)
    for chosen in torch.randint(len(truth), (STEPS, BATCH)):
        scores, wanted = network.head([x[chosen] for x in levels]), truth[chosen, 4::8, 4::8]
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, wanted, ignore_index=UNLABELLED).backward()
        optimizer.step()
        schedule.step()
    torch.onnx.export(network, pixels[:1], path, input_names=["pixels"], dynamo=False)
