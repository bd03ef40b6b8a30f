"""generate.py labels records as transformers' pipeline does, and loses nothing of them."""

import io
import json
import os
import shutil

import classifiers
import jobs
import pytest
import tiny
import transformers
from samples import chat, write

from packtrain import console
from packtrain.inference import classifying
from packtrain.methods import generator_labels

TEXTS = ["Fine.", "A longer text, which goes on.", "é", "Fine, but", "No!", "Why so?", "Fine."]
NAMES = {"id2label": {0: "bad", 1: "good", 2: "odd"}}
HEADS = {
    "classes": ("roberta", NAMES),
    "several": ("llama", NAMES | {"problem_type": "multi_label_classification"}),
    "number": ("llama", {"num_labels": 1, "problem_type": "regression"}),
    "unstated": ("bert", {"num_labels": 1}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("heads")
    return {
        name: classifiers.save(home / name, classifiers.model(kind, **settings))
        for name, (kind, settings) in HEADS.items()
    }


@pytest.fixture(autouse=True)
def in_small_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(generator_labels, "_RECORDS_IN_A_PART", 3)


def run(*flags):
    return jobs.run(*flags, script="generate")


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def labelled(tmp_path, model, records, *flags):
    data = write(tmp_path / "data.jsonl", records)
    scores = run("--model", model, "--data", data, "--output_file", "out.jsonl", *flags)
    return parsed((tmp_path / "out.jsonl").read_text()), scores


def by_pipeline(model, inputs):
    pipeline = transformers.pipeline("text-classification", model, device="cpu", top_k=None)
    return [{one["label"]: one["score"] for one in ranked} for ranked in pipeline(inputs)]


@pytest.mark.parametrize("head", HEADS)
def test_scores_are_those_of_pipeline(models, tmp_path, head):
    lines, scores = labelled(tmp_path, models[head], [{"text": text} for text in TEXTS])
    assert [line["text"] for line in lines] == TEXTS and not scores
    for line, expected in zip(lines, by_pipeline(models[head], TEXTS), strict=True):
        best = max(expected, key=expected.get)
        if len(expected) > 1:
            assert line["predicted_scores"] == pytest.approx(expected, abs=1e-5)
        if head == "several":
            assert set(line["predicted_label"]) == {x for x in expected if expected[x] > 0.5}
        else:
            assert line["predicted_score"] == pytest.approx(expected[best], abs=1e-5)
            assert line.get("predicted_label") == (best if head == "classes" else None)


def test_two_texts_are_a_pair_as_in_pipeline(models, tmp_path):
    [line], _ = labelled(tmp_path, models["classes"], [{"premise": "One.", "hypothesis": "Two."}])
    [expected] = by_pipeline(models["classes"], [{"text": "One.", "text_pair": "Two."}])
    assert line["predicted_scores"] == pytest.approx(expected, abs=1e-5)


def test_every_column_stays_in_its_place_and_true_labels_are_scored(models, tmp_path, capsys):
    said = [max(one, key=one.get) for one in by_pipeline(models["classes"], TEXTS)]
    other = next(name for name in ("bad", "good") if name != said[3])
    truths = [*said[:3], other, "unheard of", None, -1]
    records = [
        {"ID": number, "Label": truth, "text": text, "score": None, "split": "test" * (number % 2)}
        for number, (text, truth) in enumerate(zip(TEXTS, truths, strict=True))
    ]
    lines, scores = labelled(tmp_path, models["classes"], records)
    assert [list(line.items())[:5] for line in lines] == [list(one.items()) for one in records]
    assert [line["predicted_label"] for line in lines] == said
    stored = json.loads((tmp_path / "out.jsonl.metrics.json").read_text())
    assert scores["accuracy"] == stored["accuracy"] == 0.75 and stored["accuracy_count"] == 4
    assert "2 × labelled, but left out of the scores [first: " in capsys.readouterr().err

    run("--model", models["number"], "--data", "out.jsonl", "--text_column", "text")
    again = parsed(capsys.readouterr().out)
    assert all("predicted_score_2" in line for line in again)
    assert [dict(list(line.items())[:-1]) for line in again] == lines


def test_several_labels_and_numbers_get_the_scores_of_their_task(models, tmp_path):
    for head, key in [("several", "predicted_label"), ("number", "predicted_score")]:
        records = [{"text": text} for text in TEXTS]
        lines, _ = labelled(tmp_path, models[head], records, "--overwrite_output_file")
        records = [{"text": line["text"], "label": line[key]} for line in lines]
        records[0]["label"] = (
            records[0]["label"] + 7 if head == "number" else ["bad", "good", "odd"]
        )
        _, scores = labelled(tmp_path, models[head], records, "--overwrite_output_file")
        name, value = ("mae", 1) if head == "number" else ("accuracy", 6 / 7)
        assert scores[name] == pytest.approx(value, abs=1e-5)


def test_a_table_is_labelled_with_its_cells_as_they_are(models, tmp_path, capsys):
    (tmp_path / "t.csv").write_text('\ufeffZip,Review Text\r\n007,Fine.\r\n1.50,"No,\nno"\r\n')
    run("--model", models["classes"], "--data", "t.csv", "--text_column", "Review Text")
    found = [(line["Zip"], line["Review Text"]) for line in parsed(capsys.readouterr().out)]
    assert found == [("007", "Fine."), ("1.50", "No,\nno")]


def test_a_text_file_is_one_text_unless_it_is_divided(models, tmp_path, capsys):
    (tmp_path / "t.txt").write_text("One.\nTwo.\n")
    run("--model", models["classes"], "--data", "t.txt")
    assert "--line_by_line divides it" in capsys.readouterr().err
    run("--model", models["classes"], "--data", "t.txt", "--line_by_line")
    assert [line["text"] for line in parsed(capsys.readouterr().out)] == ["One.", "Two."]


def test_a_pair_gets_both_sides_rewards(models, tmp_path):
    sides = {"chosen": chat("Why?", "So."), "rejected": chat("Why?", "No idea.")}
    swapped = dict(zip(sides, reversed(sides.values()), strict=True))
    lines, scores = labelled(tmp_path, models["number"], [sides, swapped, sides])
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(models["number"])
    expected = {}
    for name, messages in sides.items():
        inputs = tiny.tokenizer().apply_chat_template(messages, return_tensors="pt")
        expected[name] = stock(inputs["input_ids"]).logits.item()
    assert lines[0]["predicted_scores"] == pytest.approx(expected, abs=1e-5)
    winner = max(expected, key=expected.get)
    assert lines[0]["predicted_label"] == winner != lines[1]["predicted_label"]
    assert scores["accuracy"] == pytest.approx(2 / 3 if winner == "chosen" else 1 / 3)
    with pytest.raises(console.UserError, match=r"line 1: it is a pair, and .* gives classes"):
        run("--model", models["classes"], "--data", "data.jsonl")


def test_a_prompt_and_typed_lines_are_labelled(models, monkeypatch, capsys):
    run("--model", models["classes"], "--prompt", "No!")
    monkeypatch.setattr("sys.stdin", io.StringIO('No!\n\n{"id": 3, "text": "No!"}\n'))
    run("--model", models["classes"])
    first, second, third = parsed(capsys.readouterr().out)
    assert first == second and third == {"id": 3} | first and first["text"] == "No!"


def test_a_long_text_is_cut_and_counted_and_a_bad_record_is_named(models, tmp_path, capsys):
    records = [{"text": "a" * 256}, {"text": "a" * 999}, {"text": "b"}, {"id": 1}]
    with pytest.raises(console.UserError, match=r"data.jsonl, line 4: .*--skip_bad_records"):
        labelled(tmp_path, models["number"], records)
    assert not (tmp_path / "out.jsonl").exists()
    lines, _ = labelled(tmp_path, models["number"], records, "--skip_bad_records")
    assert len(lines) == 3 and lines[0]["predicted_score"] == lines[1]["predicted_score"]
    notes = capsys.readouterr().err
    assert "1 × cut to the model's 256 tokens" in notes and "1 × skipped as bad" in notes


def test_a_stopped_job_computes_only_what_it_lacks(models, tmp_path, monkeypatch):
    records = [{"text": text} for text in TEXTS]
    whole, _ = labelled(tmp_path, models["classes"], records)
    (tmp_path / "out.jsonl").unlink()
    with pytest.raises(console.UserError, match="line 7"):
        labelled(tmp_path, models["classes"], [*records[:6], {"id": 1}])
    with open("out.jsonl.progress", "a") as file:
        file.write('\n{"job": "cut sh')
    with pytest.raises(console.UserError, match="a stopped job with another model"):
        labelled(tmp_path, models["several"], records)

    counts = []
    logits = classifying.TrainedHead.logits
    monkeypatch.setattr(
        classifying.TrainedHead, "logits", lambda h, x: counts.append(len(x)) or logits(h, x)
    )
    lines, _ = labelled(tmp_path, models["classes"], [records[1], *records[1:]])
    assert lines[3:] == whole[3:] and counts == [3, 1]  # the edited part, and the last
    assert lines[0]["predicted_score"] == pytest.approx(whole[1]["predicted_score"], abs=1e-6)
    assert not (tmp_path / "out.jsonl.progress").exists()


def test_records_are_read_only_as_they_are_needed(models, tmp_path, monkeypatch, capsys):
    printed = []

    def records(_):
        for number in range(9):
            printed.append(len(capsys.readouterr().out.splitlines()))
            yield f"line {number}", {"text": "a"}

    monkeypatch.setattr(generator_labels, "_read_records", records)
    run("--model", models["classes"], "--data", "any", "--max_predict_samples", 7)
    assert printed == [0, 0, 0, 3, 0, 0, 3]


def test_no_file_is_replaced_unasked(models, tmp_path):
    records = [{"text": "a"}]
    labelled(tmp_path, models["classes"], records)
    with pytest.raises(console.UserError, match="--overwrite_output_file"):
        labelled(tmp_path, models["classes"], records)
    shutil.copy("data.jsonl", "mine.jsonl")
    command = ["--model", models["classes"], "--data", "data.jsonl", "--overwrite_output_file"]
    for name, message in [("data.jsonl", "would be overwritten"), ("mine.jsonl", "did not write")]:
        with pytest.raises(console.UserError, match=message):
            run(*command, "--output_file", name)


def test_json_lines_are_not_written_under_a_tables_name(models, tmp_path):
    data = write(tmp_path / "data.jsonl", [{"text": "a"}])
    with pytest.raises(console.UserError, match=r"End it in \.jsonl"):
        run("--model", models["classes"], "--data", data, "--output_file", "out.csv")


@pytest.mark.parametrize(
    "flag",
    ["--temperature=1", "--metrics=accuracy", "--reward_funcs=f1", "--seed=1", "--source_prefix=a"],
)
def test_a_flag_for_writing_is_refused(models, flag):
    with pytest.raises(console.UserError, match=f"{flag.partition('=')[0]} is not for"):
        run("--model", models["classes"], "--data", "any", flag)


def test_a_flag_for_labels_is_refused_with_a_language_model(model_dir):
    with pytest.raises(console.UserError, match="--label_column is for a classifier"):
        run("--model", model_dir, "--data", "any", "--label_column", "a")


def test_two_processes_write_what_one_does(models, tmp_path):
    records = [{"text": text, "label": "good"} for text in TEXTS]
    one, scores = labelled(tmp_path, models["classes"], records)
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    two = tmp_path / "two.jsonl"
    flags = ["--model", models["classes"], "--data", tmp_path / "data.jsonl", "--output_file", two]
    ranks = [jobs.start(tmp_path / "log", as_rank, env | {"RANK": rank}, *flags) for rank in "01"]
    for rank in ranks:
        rank.join(300)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
    for line, expected in zip(parsed(two.read_text()), one, strict=True):
        assert line["text"] == expected["text"]
        assert line["predicted_scores"] == pytest.approx(expected["predicted_scores"], abs=1e-6)
    stored = json.loads((tmp_path / "two.jsonl.metrics.json").read_text())
    assert (stored["accuracy"], stored["count"]) == (scores["accuracy"], 7)


def as_rank(env, *flags):
    os.environ.update(env)
    generator_labels._RECORDS_IN_A_PART = 3
    jobs.as_script("generate", *flags)


def test_a_model_that_was_trained_here_reads_the_same_columns(model_dir, tmp_path, capsys):
    records = [
        {"text": "unread", "note": text, "kind": "ab"[n % 2]} for n, text in enumerate(TEXTS)
    ]
    columns = ["--text_column", "note", "--label_column", "kind"]
    data = write(tmp_path / "train.jsonl", records)
    flags = [
        "--model",
        model_dir,
        "--data",
        data,
        *columns,
        "--max_steps",
        1,
        "--output_dir",
        "run",
    ]
    jobs.run(*flags, script="train_classifier")
    lines, scores = labelled(tmp_path, "run", records)
    for line, expected in zip(lines, by_pipeline("run", TEXTS), strict=True):
        assert line["predicted_scores"] == pytest.approx(expected, abs=1e-5)
    assert scores["accuracy"] == sum(x["kind"] == x["predicted_label"] for x in lines) / 7
    capsys.readouterr()
    run("--model", "run", "--prompt", TEXTS[0])
    [typed] = parsed(capsys.readouterr().out)
    assert typed["predicted_score"] == pytest.approx(lines[0]["predicted_score"], abs=1e-5)
