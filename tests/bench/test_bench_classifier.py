"""The classifier's benchmark runs, and its contestants do the same work."""

from concurrent.futures import ThreadPoolExecutor

import classifiers
import jobs
import pytest
import tiny
from samples import write

from packtrain.bench import harness

RECORDS = [
    {"text": "ab" * n, "label": "xy"[n % 2], "prompt": "q" * n, "chosen": "a" * n, "rejected": "b"}
    for n in range(1, 5)
]


@pytest.mark.parametrize(
    ("work", "peers", "results"),
    [
        ("classes", ["trainer_2"], 2),
        ("pairs", ["trl_2"], 2),
        ("labelling", ["pipeline_2", "sorted_2"], 1),
    ],
)
def test_all_contestants_get_the_same_results(tmp_path, monkeypatch, capsys, work, peers, results):
    pytest.importorskip("trl")
    monkeypatch.setattr(harness, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    built = classifiers.model("bert") if work == "labelling" else tiny.model()
    flags = ["--model", classifiers.save(tmp_path / "model", built), "--work", work]
    flags += ["--data", write(tmp_path / "data.jsonl", RECORDS), "--records", 4, "--batch_sizes", 2]
    jobs.run(*flags, script="bench_classifier")

    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    assert [row[0] for row in rows] == ["ours", *peers]
    ours, *others = ([float(cell) for cell in row[-results:]] for row in rows)
    assert min(ours) > 0
    for theirs in others:
        assert theirs == pytest.approx(ours, rel=1e-3)
