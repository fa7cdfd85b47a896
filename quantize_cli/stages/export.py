"""From safetensors to a float folder, by the lightest exporter that gets the model right."""

import math
import shutil
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantize_cli.blocks.cut import fills_memory
from quantize_cli.data.load import context_for
from quantize_cli.data.openings import ABOUT_PICTURES
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import is_embedder
from quantize_cli.drivers.decoder import decoder_feed
from quantize_cli.drivers.single_call import SingleCall
from quantize_cli.errors import InputError
from quantize_cli.folder.source import FolderSource, read_folder
from quantize_cli.graph.edit import input_specs
from quantize_cli.graph.load import Source
from quantize_cli.graph.passes.float32 import compute_in_float32
from quantize_cli.hub import own_logits
from quantize_cli.hub.exporters import EXPORTERS, Exporter, ExportFailure, Safetensors, run_offline
from quantize_cli.hub.genai import suit_genai
from quantize_cli.numerics.affine import decibels
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import resolve
from quantize_cli.runtime.session import Machine, RunError
from quantize_cli.stages.loops import cache_sizes_of, loop_of
from quantize_cli.stages.resume import room_for_a_run
from quantize_cli.support.progress import announce
from quantize_cli.support.scratch import new_scratch_folder, require_room, scratch_folder

_SAME_MODEL_DB = 18.0
"""transformers rounds to bfloat16 as it goes. The wrong exports that were seen had under 10."""
_PROBE_TOKENS = 48


def exported(
    source: Path, label: str, read: Callable[[Path], Source], unwanted: Collection[Path]
) -> FolderSource:
    """The export lies among the working files, for as long as its model lives."""
    work = new_scratch_folder()
    weights = Safetensors.linked(source, work / "checkpoint", is_embedder(source), unwanted)
    if weights.config.get("quantization_config"):
        raise InputError(f"{label}: its weights are quantized already. Give the float model.")
    suited = [x for x in EXPORTERS if x.suits(weights) and x.is_installed]
    if not suited:
        raise InputError(
            f"{label}: has only safetensors, which must be exported to ONNX. Run "
            '`pip install ".[export]"` in a clone of this project.'
        )
    count = weights.size // (2 if weights.has_16_bits else 4)
    size = count * (2 if weights.in_half and weights.is_causal else 4)
    needed = size + (room_for_a_run(count, size) if fills_memory(4 * count) else 3 * size)
    require_room(label, scratch_folder(), needed, "TMPDIR")
    failures = []
    for number, exporter in enumerate(suited):
        room = f"about {max(needed / 1e9, 0.1):.1f} GB of disk in all"
        announce(f"{label}: exporting with {exporter.name}; {room}.")
        try:
            found = _tried(exporter, weights, work / f"export-{number}", read)
        except ExportFailure as error:
            failures.append(f"{exporter.name}: {str(error).rstrip('.')}.")
            shutil.rmtree(work / f"export-{number}", ignore_errors=True)
        else:
            weakref.finalize(found.model.graph, shutil.rmtree, work, ignore_errors=True)
            return replace(found, notes=(*(f"Passed over {x}" for x in failures), *found.notes))
    if "auto_map" in weights.config:
        failures.append("It needs its repository's own code, which is never run.")
    raise InputError(f"{label}: cannot be exported. {' '.join(failures)} Give an ONNX export.")


def _tried(
    exporter: Exporter, weights: Safetensors, folder: Path, read: Callable[[Path], Source]
) -> FolderSource:
    exporter.export(weights, folder)
    if weights.is_causal:
        suit_genai(folder, weights.config)
    source = read_folder(folder, read, every_file=False)
    # Float16 served only to halve the files. The result takes and gives float32.
    compute_in_float32(source.model, keeps_interface=False)
    note = f"Exported by {exporter.name}."
    if weights.is_causal and (weights.folder / "tokenizer.json").exists():
        db = _agreement_db(source, weights)
        if db < _SAME_MODEL_DB:
            raise ExportFailure(f"its logits are not those of transformers ({db:.0f} dB)")
        note += " Its logits match those of transformers." * math.isfinite(db)
    # An export may hold a tied table twice, which the user's checkpoint does not.
    return replace(source, notes=(note,), size=min(source.size, weights.size))


def _agreement_db(source: FolderSource, weights: Safetensors) -> float:
    """Infinite where transformers cannot run the model here, so that nothing is known."""
    tokenizer, work = Tokenizer(weights.folder / "tokenizer.json"), weights.folder.parent
    ids = np.array(
        [(tokenizer.opening + tokenizer.bare_ids(" ".join(ABOUT_PICTURES)))[:_PROBE_TOKENS]]
    )
    specs = input_specs(source.model)
    try:
        if loop_of(source) is None:
            raise ExportFailure("it wrote no generation loop")
        sizes = cache_sizes_of(source, context_for(specs, (), resolve(Options()).data, source.path))
        run = SingleCall(Machine.choose()).open(source.model, "all")
        found = run(decoder_feed(specs, {}, sizes, ids))["logits"]
    except (InputError, RunError) as error:
        raise ExportFailure(
            str(error).replace(str(source.path), "the export").split(". ")[0]
        ) from error
    if not (work / "logits.npy").exists():
        np.save(work / "ids.npy", ids)
        try:
            run_offline([own_logits.__file__, weights.folder, "ids.npy", "logits.npy"], work)
        except ExportFailure:
            return math.inf
    exact = np.load(work / "logits.npy", allow_pickle=False)
    if exact.shape != found.shape or not np.isfinite(found).all():
        return 0.0
    exact, found = (x - x.mean(axis=-1, keepdims=True) for x in (exact, found))
    return decibels(np.square(exact).sum(), np.square(found - exact).sum())
