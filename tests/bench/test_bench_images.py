"""In the benchmark of images, both contestants do the same work."""

from concurrent.futures import ThreadPoolExecutor

import jobs
import peft
import pytest
import vision_models

from packtrain.bench import harness


def test_both_contestants_have_the_same_loss_and_adapt_the_same_layers(monkeypatch, capsys):
    pytest.importorskip("trl")
    monkeypatch.setattr(harness, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    adapted, inject = set(), peft.LoraModel.inject_adapter

    def note_layers(self, *args, **options):
        inject(self, *args, **options)
        adapted.add(frozenset(self.targeted_module_names))

    monkeypatch.setattr(peft.LoraModel, "inject_adapter", note_layers)
    flags = ["--max_pixels", 256, "--examples", 4, "--questions", 2, "--steps", 1]
    jobs.run("--model", vision_models.folder("idefics3"), *flags, script="bench_images")
    rows = [line for line in capsys.readouterr().out.splitlines() if "an image, " in line]
    assert len(rows) == 3
    for row in rows:
        ours, theirs = map(float, row.split("|")[-2].split(","))
        assert ours == pytest.approx(theirs, rel=1e-4)
    [layers] = adapted
    assert layers and all("text_model" in name for name in layers)
