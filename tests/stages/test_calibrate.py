import hashlib

import onnx

from quantize_cli.calibrate.stats_file import load
from tests.harness import run
from tests.prune.encoders import EXPORTS, exported, feed_for

NAME = "meanbert-script-sdpa-17"


def test_stored_statistics_keep_their_model_key_unless_the_tensors_change(tmp_path):
    model = onnx.load(EXPORTS / f"{NAME}.onnx")
    source = hashlib.sha256(model.SerializeToString()).hexdigest()

    def key(**options):
        stats = tmp_path / "model.stats"
        run((model, [feed_for(exported(NAME))]), effort="fast", stats=stats, **options)
        return load(stats).model_key

    def released(share):
        parts = f"['{source}', False, [True, False, None, 'auto', {share}]]"
        return hashlib.sha256(parts.encode()).hexdigest()

    assert key() == released(None)
    assert key(prune_tokens=0.5, prune_merge=False) == released(0.5)
    assert key(prune_tokens=0.5) != released(0.5)
