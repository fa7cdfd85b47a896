"""Trains a small YOLOv8 for each task on drawn pictures, and prints a line of JSON for each file.

No published weights are used, so this shows that the decoding and the mAP are Ultralytics' own,
and that it opens the result. It says little about the accuracy of a real model.
"""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.heads.shapes import SIZE, write_dataset
from benchmarks.workspace import QUANTIZE, Record, work_option

TASKS = {"pose": "pose", "instances": "segment", "oriented": "obb"}
_EPOCHS = 12
_SCALE = [0.33, 0.125, 1024]  # Half as wide as the smallest that they publish.


def trained(task: str, data: Path) -> Path:
    from ultralytics import YOLO
    from ultralytics.nn.tasks import yaml_model_load

    if not (model := data.with_name("model.onnx")).exists():
        design = yaml_model_load(f"yolov8n-{task.removesuffix('ment')}.yaml")
        (path := data.with_name("small.yaml")).write_text(
            json.dumps(design | {"scales": {"n": _SCALE}})
        )
        plain = dict.fromkeys(("mosaic", "fliplr", "hsv_h", "scale", "warmup_epochs"), 0)
        quiet = dict.fromkeys(("plots", "val", "amp", "pretrained"), False)
        steps = {"epochs": _EPOCHS, "batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.004}
        network = YOLO(path, task=task)
        network.train(data=data, imgsz=SIZE[0], project=data.parent, **plain | quiet | steps)
        shutil.copyfile(network.export(format="onnx", simplify=False, opset=17), model)
    return model


def measured(name: str, folder: Path) -> Iterator[Record]:
    from ultralytics import YOLO, settings

    settings.update({"sync": False})
    data, ours = write_dataset(folder, task := TASKS[name]), folder / "ours.onnx"
    model, pictures = trained(task, data), folder / "images"
    given = "--data", pictures / "calibration", "--eval-data", pictures / "val"
    command = [*QUANTIZE, model, *given, "--labels", folder / "labels/val", "-o", ours, "--json"]
    (result,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["results"]
    if result["error"] or result["agreement"]["task"] != name:
        raise click.ClickException(result["error"] or f"it was not judged as --task {name}")
    for title, file, key in ("float", model, "float_score"), ("ours", ours, "quantized_score"):
        how = {"data": data, "imgsz": SIZE[0], "project": folder, "plots": False}
        metrics = YOLO(file, task=task).val(**how)
        theirs = getattr(metrics, {"pose": "pose", "segment": "seg"}.get(task, "box")).map
        row = {"file": title, "printed mAP": 100 * result["task"][key], "their mAP": 100 * theirs}
        yield row | ({"agreement": result["agreement"]["percent"]} if file is ours else {})


@click.command()
@click.argument("names", type=click.Choice(TASKS), nargs=-1, required=True)
@work_option
def main(names: tuple[str, ...], work: Path) -> None:
    for name in names:
        for row in measured(name, work / "heads" / name):
            click.echo(json.dumps({"job": name} | row))


if __name__ == "__main__":
    main()
