"""What is measured, in running order. A suite with a marker in the page is shown there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks import peers, probes, race
from benchmarks.listings import Listing
from benchmarks.probes import Probe
from benchmarks.runtimes import Runtime
from benchmarks.subjects import SUBJECTS
from benchmarks.trial import Ours, Peer, Trial


def _onnxruntime(name: str, title: str, method: str) -> Peer:
    settings = {"method": method}
    return Peer(name, f"onnxruntime {title}", "onnxruntime", peers.onnxruntime_static, settings)


MINMAX = _onnxruntime("minmax", "min/max", "MinMax")
ENTROPY = _onnxruntime("entropy", "streamed entropy", "Entropy")
PERCENTILE = _onnxruntime("percentile", "streamed percentile", "Percentile")
DYNAMIC = Peer(
    "dynamic", "onnxruntime dynamic", "onnxruntime", peers.onnxruntime_dynamic, needs_repair=False
)
OPTIMIZER_KINDS = {"minilm": "bert", "distilbert": "bert", "distilgpt2": "gpt2", "vit": "vit"}
NBITS = Peer(
    "nbits", "onnxruntime MatMulNBits", "onnxruntime", peers.onnxruntime_int4, {"block_size": 64}
)
NNCF = Peer("nncf", "NNCF", "nncf", peers.nncf_static)
ONNXSIM = Peer("onnxsim", "onnxsim", "onnxsim", peers.onnxsim_static, {"method": "auto"})
ONNXSIM_ENTROPY = Peer(
    "onnxsim", "onnxsim entropy", "onnxsim", peers.onnxsim_static, {"method": "entropy"}
)

DEFAULT = Ours()
OWN_OPERATORS = Ours("--form ort")
FAST_KL = Ours("--method kl --effort fast")
FROM_SOUND = Ours(data="--data {files}", remark="from WAV files")
PRUNED = Ours("--prune-tokens 0.7")
UNMERGED = Ours("--prune-tokens 0.7 --no-prune-merge")
FLOAT8 = Ours("--target tensorrt --activations float8")
INT4 = Ours("--weights int4 --block-size 64")

HEADLINE = ("resnet18", "minilm", "distilbert", "resnet50", "distilgpt2", "vit")
ENCODERS = ("minilm", "distilbert", "vit")
SMALL = (
    "mnist_cntk",
    "ultraface_rfb320",
    "fastestdet",
    "super_resolution",
    "ppocr_cls",
    "silero_vad",
)
TARGETS = ("cpu", "vnni", "arm", "openvino", "tensorrt", "qnn")
IMAGE_FLAGS = {
    "ultraface_rfb320": "--resize stretch --mean 127 --std 128",
    "fastestdet": "--resize stretch --bgr --pixel-range 1",
    "super_resolution": "--resize stretch --gray --pixel-range 1",
}
FEW = 16

QUALITY = ("Score", "Float score", "SQNR dB", "Smaller")
COST = ("Time s", "Peak MB")
FIGURES = ("Figures",)
USUAL = (*QUALITY, "Speed-up", *COST)


Row = Trial | Probe | Listing


@dataclass(frozen=True)
class Suite:
    columns: Sequence[str]
    rows: Sequence[Row]


def _against_peers(model: str) -> list[Trial]:
    rivals = [MINMAX, NNCF, DYNAMIC]
    if kind := OPTIMIZER_KINDS.get(model):
        title, function = "onnxruntime optimizer, dynamic", peers.onnxruntime_optimized
        # Repairing an old export would spoil the patterns that the optimizer looks for.
        peer = Peer("optimized", title, "onnxruntime", function, {"kind": kind}, needs_repair=False)
        rivals.append(peer)
    return [Trial(model, DEFAULT), *(Trial(model, peer) for peer in rivals)]


def _slower_peers(model: str) -> list[Trial]:
    samples = FEW if SUBJECTS[model].transformer else None  # with all, these take minutes each
    return [Trial(model, tool, samples, last=True) for tool in (ENTROPY, PERCENTILE, ONNXSIM)]


def _race(model: str, tool: Ours) -> Probe:
    ours, others = Trial(model, tool), _against_peers(model)[1:]
    return Probe(model, ours.title, partial(race.head_to_head, ours=ours, peers=others))


def _listings(module: str, names: str, *folders: str, flag: str = "") -> list[Listing]:
    return [
        Listing(module, f"{flag} {x}".strip(), ("data", "work", *folders)) for x in names.split()
    ]


def _against_default(model: str, tool: Ours) -> Probe:
    ours, other = (Trial(model, x, timed=False) for x in (tool, DEFAULT))
    return Probe(model, ours.title, partial(race.against, ours=ours, other=other))


def _from_photographs(tool: Ours, count: int) -> Trial:
    data = "--data {data}/photos --preprocess imagenet"
    tool = Ours(f"{tool.flags} --samples {count}".strip(), data, "from image files")
    return Trial("resnet18", tool, evaluate=0, timed=False)


def _for_target(model: str, target: str) -> Trial:
    runtime: Runtime = "cpu" if target == "cpu" else "exact"
    return Trial(model, Ours(f"--target {target}"), FEW, 64, runtime, timed=False, target=target)


def _thin(model: str) -> list[Trial]:
    """Its weights alone show how much of the noise is the activations'."""
    return [
        Trial(model, Ours("--task classify --form qdq"), count_kernels=True),
        Trial(model, Ours("--mode weights"), timed=False),
        *(
            Trial(model, tool, runtime="openvino", count_kernels=True)
            for tool in (Ours("--task classify --target openvino"), NNCF)
        ),
    ]


SUITES = {
    "peers": Suite(USUAL, [trial for model in HEADLINE for trial in _against_peers(model)]),
    "race": Suite(
        ("SQNR dB", "Times as fast as"),
        [
            _race(model, tool)
            for model in HEADLINE
            for tool in (DEFAULT, *[OWN_OPERATORS] * (model in ENCODERS))
        ],
    ),
    "others": Suite(USUAL, [trial for model in HEADLINE for trial in _slower_peers(model)]),
    "kl": Suite(
        (*QUALITY, "Speed-up", "In integers", "Set by KL", *COST),
        [
            Trial(model, tool, count_kernels=True)
            for model in ("resnet18", "resnet50")
            for tool in (FAST_KL, ENTROPY)
        ],
    ),
    "forms": Suite(
        ("SQNR dB", "Default's SQNR dB", "Times as fast as"),
        [
            *(
                _against_default(x, Ours("--method kl"))
                for x in ("minilm", "distilbert", "distilgpt2")
            ),
            _against_default("lstm-512", OWN_OPERATORS),
        ],
    ),
    "calibration": Suite(
        ("Inference s", "Calibration s", "Ratio"),
        [Probe(model, "`quantize --effort fast`", probes.calibration_pass) for model in HEADLINE],
    ),
    "small": Suite(
        USUAL,
        [
            Trial(model, tool, threads=1)
            for model in SMALL
            for tool in (DEFAULT, Ours("--tune --threads 1"), MINMAX, NNCF, ONNXSIM_ENTROPY)
        ],
    ),
    "formats": Suite(
        USUAL,
        [
            Trial("minilm", Ours("--mode dynamic", "", "no data")),
            Trial("minilm", DYNAMIC),
            Trial("minilm", Ours("--mode weights", "", "no data")),
            Trial("minilm", Ours("--mode weights --weights int4")),
            Trial("resnet18", Ours("--mode weights", "", "no data"), evaluate=64),
            *(Trial(model, tool) for model in ("distilgpt2", "smollm2") for tool in (INT4, NBITS)),
        ],
    ),
    "float8": Suite(
        QUALITY,
        [
            Trial(model, FLOAT8, runtime="exact", timed=False)
            for model in ("resnet50", "distilbert")
        ],
    ),
    "pruning": Suite(
        ("Score", "Float score", "SQNR dB", "Speed-up"),
        [
            Trial("vit-600", DEFAULT),
            Trial("vit-600", Ours("--prune-tokens 0.85"), FEW, last=True),
            Trial("vit-600", PRUNED),
            Trial("vit-600", Ours("--prune-tokens 0.5"), FEW, last=True),
            Trial("vit-600", Ours(f"{PRUNED.flags} --prune-score received"), FEW, last=True),
            Trial("vit-600", UNMERGED, FEW, last=True),
            Trial("distilbert-long", DEFAULT),
            Trial("distilbert-long", Ours("--prune-tokens 0.85"), last=True),
            Trial("distilbert-long", PRUNED),
            Trial("distilbert-long", Ours("--prune-tokens 0.5"), last=True),
            Trial("distilbert-long", Ours("--prune-tokens 0.5 --prune-layers 4,5"), last=True),
            Trial("distilbert-long", UNMERGED, last=True),
        ],
    ),
    "thinner": Suite(
        (
            "Score",
            "Agreement",
            *FIGURES,
            "MB",
            "Over float",
            "Over unpruned",
            "Over the peer",
            "Time s",
        ),
        _listings("thinner", "distilbert vit ner reranker minilm resnet50", "sources"),
    ),
    "openvino": Suite(
        ("Score", "Float score", "SQNR dB", "Speed-up", "Latency ms", "In integers"),
        [
            Trial(model, tool, runtime="openvino", count_kernels=True)
            for model in ("resnet18", "distilbert")
            for tool in (Ours("--target openvino"), NNCF)
        ],
    ),
    "outliers": Suite(
        (*QUALITY, "Speed-up", "In integers"),
        [
            *(row for model in ("efficientnet", "mobilenet") for row in _thin(model)),
            Trial("modernbert", Ours("--task embed")),
            Trial("modernbert", DYNAMIC),
        ],
    ),
    "targets": Suite(
        ("Rules", "SQNR dB", "Smaller"),
        [_for_target(model, target) for model in ("resnet18", "distilbert") for target in TARGETS],
    ),
    "files": Suite(
        USUAL,
        [
            Trial("minilm", Ours(data="--data {files}/sentences.txt", remark="from a `.txt` file")),
            Trial("wav2vec2", FROM_SOUND, last=True),
            Trial("whisper-tiny", FROM_SOUND, last=True),
        ],
    ),
    "flags": Suite(
        ("Largest difference",),
        [
            Probe(model, f"`{flags}`", partial(probes.feeds_from_flags, flags=flags))
            for model, flags in IMAGE_FLAGS.items()
        ],
    ),
    "scaling": Suite(
        ("SQNR dB", "Smaller", *COST),
        [
            Probe("", "`quantize --help`", probes.help_time),
            *(_from_photographs(tool, n) for tool in (FAST_KL, DEFAULT) for n in (100, 1000)),
            *(Trial(model, DEFAULT, timed=False) for model in ("nodes-1000", "nodes-10000")),
            Trial("large", Ours("--effort fast"), timed=False),
            Trial("large", DEFAULT, timed=False, last=True),
        ],
    ),
    "jobs": Suite(
        (*FIGURES, "Printed score", "Printed agreement", "Smaller", "Over float", "Time s"),
        _listings("jobs", "yolox yolox_qdq detr ocr wav2vec2 cranfield dtln", "sources"),
    ),
    "encoders": Suite(
        (
            "Agreement",
            "Printed interval",
            *FIGURES,
            "Smaller",
            "Over float",
            "Over the peer",
            "Time s",
        ),
        _listings("encoders", "reranker ner squad siglip", "sources"),
    ),
    "heads": Suite(
        ("Agreement", *FIGURES),
        [Listing("heads", name, ("work",)) for name in ("pose", "instances", "oriented")],
    ),
    "floors": Suite(
        ("Agreement", "Score lost", *FIGURES),
        _listings(
            "jobs",
            "yolox detr resnet18 distilbert ocr distilgpt2 sts people scenes seen_scenes",
            "sources",
            flag="--floors",
        ),
    ),
    "gates": Suite(
        ("False passes", "Passes with room"),
        [Listing("gates", x) for x in ("gaussian", "heavy-tailed", "clustered", "speed")],
    ),
    "writers": Suite(
        ("MB", "Changed words", "Wrong words", "Over float", *COST),
        _listings("folders", "whisper t5", "exports"),
    ),
    "language": Suite(
        ("MB", "KL", "Same next token", "Prompt", "Each token", *COST),
        _listings("folders", "smollm2 large", "exports"),
    ),
    "chat": Suite(
        (
            "MB",
            "Prose",
            "Code",
            "Other languages",
            "One tile",
            "Five tiles",
            "Prompt",
            "Each token",
            "Unbacked MB",
            *COST,
        ),
        _listings("chat", "named large wide smolvlm", "exports"),
    ),
    "webgpu": Suite(
        ("MB", "Printed", "On the CPU", "On WebGPU"),
        _listings("chat", "webgpu-minilm webgpu-smollm2", "exports"),
    ),
    "runtimes": Suite(
        ("Printed dB", "Measured dB", "Smaller", *FIGURES),
        _listings("elsewhere", "qnn arm web openvino reference variants", "sources"),
    ),
    "costs": Suite(FIGURES, [Listing("kernels")]),
}
