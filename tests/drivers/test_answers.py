import numpy as np

from quantize_cli.drivers import answers


def test_outputs_come_back_whole_from_disk(monkeypatch):
    monkeypatch.setattr(answers, "_MEMORY_BYTES", 100_000)
    rng = np.random.default_rng(0)
    samples = [{"y": rng.normal(size=(100, 100))} for _ in range(6)]
    kept = answers.kept(iter(samples))
    assert all(np.array_equal(a["y"], b["y"]) for a, b in zip(kept, samples, strict=True))
