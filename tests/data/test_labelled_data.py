"""A classifier's data: the task that it states, and the tokens that stock code would make."""

import csv
import functools
import tempfile
from pathlib import Path

import datasets
import jobs
import numpy as np
import pytest
import real_templates
import tiny
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import chat, load, pairs, render, tokenizer, write
from tokenizers import processors

from packtrain import cli
from packtrain.console import UserError
from packtrain.data.items import Chat, Text
from packtrain.data.labelled_records import RecordReader
from packtrain.data.labelled_texts import TextEncoder
from packtrain.data.labelled_values import Targets
from packtrain.data.labels import MULTI_LABEL, PAIRS, REGRESSION, SINGLE_LABEL, Labels
from packtrain.data.packed_folder import write_packed
from packtrain.data.preference_records import PreferenceRules
from packtrain.data.records import BadRecord
from packtrain.data.rows import split_row
from packtrain.data.schemas import parse_record
from packtrain.data.sources import open_data
from packtrain.data.templates import with_template
from packtrain.flags.data import DataArguments
from packtrain.flags.labels import LabelArguments, LabelColumnArguments

AS_SINGLE = ("--problem_type", SINGLE_LABEL)
AS_MULTI = ("--problem_type", MULTI_LABEL)
AS_NUMBER = ("--problem_type", REGRESSION)
SKIP = ("--skip_bad_records",)
MOODS = Labels(SINGLE_LABEL, ("SAD", "GLAD"))
PAIR = {"prompt": "q", "chosen": "good", "rejected": "bad"}


@functools.cache
def base_tokenizer():
    """A causal model's, with no template. It puts BOS before a text."""
    made = tiny.tokenizer()
    made.chat_template = None
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A $B", special_tokens=[("<s>", 0)]
    )
    return made


@functools.cache
def encoder_tokenizer():
    """As BERT's, it closes each text with a separator, and gives the second one a type."""
    backend = tiny.tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        cls_token="<s>",
        sep_token="</s>",
        pad_token="<pad>",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


TOKENIZERS = [tokenizer, base_tokenizer, encoder_tokenizer]


def read(folder, data, *flags, using=None, known=None):
    """Open a list of records, or a path, or a Dataset, or a tuple of those last two."""
    data = write(folder / "a.jsonl", data) if isinstance(data, list) else data
    sources = LabelArguments(data=list(data) if isinstance(data, tuple) else data).data
    args = cli.parse(LabelArguments, flags).with_values(data=sources)
    using = using or tokenizer()
    length = args.max_seq_length or 256
    return open_data(args, using, length, tiny.VOCAB, folder / ".cache", known_labels=known)


def labelled(*labels):
    return [{"text": f"t{index}", "label": label} for index, label in enumerate(labels)]


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def with_classes(labels, names, several=False):
    feature = datasets.ClassLabel(names=names)
    features = {"text": datasets.Value("string"), "label": [feature] if several else feature}
    columns = {"text": [f"{names[0]}{i}" for i in range(len(labels))], "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def targets(data, split="train"):
    values = np.concatenate([row["label"] for row in data.splits[split]])
    return data.targets(values.astype(np.float32)).tolist()


def ids(data, split="train"):
    return [one["input_ids"].tolist() for row in data.splits[split] for one in split_row(row)]


def texts(data, split="train"):
    return [data.tokenizer.decode(one) for one in ids(data, split)]


def row_of(encoder, item):
    [encoded] = encoder.encode([encoder.render(item)])
    return encoded.row


def saved(data, folder):
    data.save_tokenizer(folder / "saved")
    return transformers.AutoTokenizer.from_pretrained(folder / "saved")


def templated(using, messages, **options):
    return using.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


# The task.


@pytest.mark.parametrize(
    ("labels", "flags", "problem_type", "names", "expected"),
    [
        (["b", "a", " b "], (), SINGLE_LABEL, "a b", [1, 0, 1]),
        ([1, 0, 1.0, "1"], (), SINGLE_LABEL, "0 1", [1, 0, 1, 1]),
        ([True, False, "TRUE"], (), SINGLE_LABEL, "false true", [1, 0, 1]),
        (["\xe9", "a", "e\u0301"], (), SINGLE_LABEL, "a \xe9", [1, 0, 1]),
        ([-1, 1], (), SINGLE_LABEL, "-1 1", [0, 1]),
        (["007", "07", "[OTHER]"], (), SINGLE_LABEL, "007 07 [OTHER]", [0, 1, 2]),
        ([10, 2, 1], AS_SINGLE, SINGLE_LABEL, "1 2 10", [2, 1, 0]),
        ([-2, -1, 0], AS_SINGLE, SINGLE_LABEL, "-2 -1 0", [0, 1, 2]),
        ([0, -1, 1], SKIP, SINGLE_LABEL, "0 1", [0, 1]),
        (["a", "", "b"], SKIP, SINGLE_LABEL, "a b", [0, 1]),
        ([[0, 1, 0], [1, 0, 0]], AS_SINGLE, SINGLE_LABEL, "0 1 2", [1, 0]),
        ([0.5, 2, -1], (), REGRESSION, "", [0.5, 2, -1]),
        ([1, 5, 3], AS_NUMBER, REGRESSION, "", [1, 5, 3]),
        ([["b", "a"], [], ["b"]], (), MULTI_LABEL, "a b", [[1, 1], [0, 0], [0, 1]]),
        ([[0, 1, 1], [1.0, 0, 0]], (), MULTI_LABEL, "0 1 2", [[0, 1, 1], [1, 0, 0]]),
        ([[0, 1], [5]], (), MULTI_LABEL, "0 1 5", [[1, 1, 0], [0, 0, 1]]),
        (["a; b", "", "b"], AS_MULTI, MULTI_LABEL, "a b", [[1, 1], [0, 0], [0, 1]]),
        ([{"z": True, "a": True}, {"z": 0, "a": 1}], (), MULTI_LABEL, "z a", [[1, 1], [0, 1]]),
    ],
)
def test_json_and_csv_state_the_same_task(tmp_path, labels, flags, problem_type, names, expected):
    records = labelled(*labels)
    for source in (records, write_csv(tmp_path / "a.csv", records)):
        data = read(tmp_path, source, *flags)
        assert data.labels == Labels(problem_type, tuple(names.split()))
        assert targets(data) == expected


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        ([0, 1, 2], (), "line 1: .* classes or scores. Give --problem_type"),
        ([0, 1, -1], (), "line 3: its label is -1, which marks a hidden one"),
        ([0, 1, 2, -1], AS_SINGLE, "line 4: its label is -1"),
        (["a", "a"], (), "only one class, a"),
        ([-1, -1], (), "every label is blank, or is -1"),
        ([[], []], (), "every label is blank"),
        ([0.5, 0.5], (), "Every training example has the same label"),
        (["a", "b"], ("--max_train_samples", 1, "--split", "1"), "the same label.*sorted"),
        (["good", "bad", "Good"], (), "line 3: its label is 'Good', and .*line 1 has 'good'"),
        (["so so", "so_so"], AS_SINGLE, "Spell them alike"),
        (["good", "bad", "good."], (), "Spell them alike"),
        ([], (), "no example to train on"),
        ([1, True, 0], AS_SINGLE, "Spell them alike"),
        ([1.5, 2.5, "N/A"], (), "line 3: .*mix names and numbers"),
        (["4,5", "3"], (), "a point for its comma"),
        (["a|b", "a"], (), "that may be several"),
        (["a", ["a", "b"]], (), "line 2: .*no lists"),
        ([[0, 1], [1, 0]], (), "every record has just one"),
        ([[3, 4], [2, 1]], (), "may be scores. If they are classes, give --problem_type multi"),
        ([[0.2, 0.8], [0.5, 0.5]], AS_MULTI, "several scores"),
        ([["a", "b"], ["a"]], AS_SINGLE, "line 1: it must have one label"),
        (["a", "b"], AS_NUMBER, "line 1: its label must be one number"),
        (["a", "b", ""], (), "line 3: its label is blank"),
        (["a", None], (), "line 2: 'label' is missing or null"),
        ([0.5, float("nan")], (), "line 2: 'label' is missing or null"),
        ([0.5, 1e39], (), "line 2: 'label' must be a finite number"),
        ([f"reply {i}" for i in range(20)], (), "nearly every record has its own"),
        (["a", "b"], ("--problem_type", PAIRS), "line 1: its rejected reply is missing"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, labels, flags, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, labelled(*labels), *flags)


def test_numpy_prints_its_lists_without_commas(tmp_path):
    for lists in ([[0, 1, 1], [1, 0, 0]], [["b", "c"], ["a"]]):
        path = write_csv(tmp_path / "a.csv", labelled(*map(np.array, lists)))
        assert targets(read(tmp_path, path)) == [[0, 1, 1], [1, 0, 0]]


def test_several_columns_are_several_labels(tmp_path):
    records = [{"text": "a", "rude": 1, "mean": 1}, {"text": "b", "rude": 0, "mean": 1}]
    data = read(tmp_path, records, "--label_column", "rude", "mean")
    assert data.labels == Labels(MULTI_LABEL, ("rude", "mean"))
    assert targets(data) == [[1, 1], [0, 1]]


def test_names_come_from_all_splits(tmp_path, capsys):
    held_out = write(tmp_path / "v.jsonl", [{"text": "v", "label": "b"}])
    data = read(tmp_path, labelled("c", "a"), "--validation_file", held_out)
    assert (data.labels.names, targets(data), targets(data, "validation")) == (
        ("a", "b", "c"),
        [2, 0],
        [1],
    )
    assert "no training example has the label b" in "".join(capsys.readouterr())


@pytest.mark.parametrize("container", ["python", "parquet", "folder", "hub", "stream"])
@pytest.mark.parametrize("several", [False, True])
def test_a_class_label_gives_the_names_and_their_order(tmp_path, container, several):
    source = with_classes([[0, 2], []] if several else [2, 0], ["z", "y", "x"], several)
    path = tmp_path / "set"
    flags = ["--cache_dir", tmp_path / "hub"]
    if container == "folder":
        source.save_to_disk(path)
    elif container != "python":
        source.to_parquet(path / "train.parquet")
    if container in ("hub", "stream"):
        card = "---\nconfigs:\n- config_name: default\n  data_files: train.parquet\n---\n"
        (path / "README.md").write_text(card)
    if container == "stream":
        flags += ["--streaming", "--max_train_samples", 2]
    data = read(tmp_path, source if container == "python" else path, *flags)
    assert data.labels.names == ("z", "y", "x")
    assert targets(data) == ([[1, 0, 1], [0, 0, 0]] if several else [2, 0])


def test_sources_agree_by_name(tmp_path):
    first = with_classes([0, 1], ["no", "yes"])
    turned = with_classes([0, 0, 1], ["yes", "no"])
    numbers = write(tmp_path / "n.jsonl", labelled(1, 0))
    assert targets(read(tmp_path, (first, turned))) == [0, 1, 1, 1, 0]
    assert targets(read(tmp_path, (first, numbers))) == [0, 1, 1, 0]
    with pytest.raises(UserError, match="number their classes differently"):
        read(tmp_path, (first, turned, numbers))
    with pytest.raises(UserError, match="'nay' is not among no, yes"):
        read(tmp_path, (first, with_classes([0, 1], ["nay", "yea"])))


def test_only_a_whole_test_split_may_hide_its_labels(tmp_path, capsys):
    parts = {"train": [0, 1], "test": [-1, -1]}
    splits = {name: with_classes(labels, [name, "b"]) for name, labels in parts.items()}
    assert list(read(tmp_path, datasets.DatasetDict(splits)).splits) == ["train"]
    assert "2 × dropped: the test split's labels are hidden" in capsys.readouterr().out
    for flags in ((), AS_NUMBER):
        with pytest.raises(UserError, match="row 3: its label is -1"):
            read(tmp_path, with_classes([0, 1, -1], ["a", "b"]), *flags)


@pytest.mark.parametrize(
    ("labels", "known", "expected"),
    [
        (["glad", "SAD"], MOODS, [1, 0]),
        ([1, 0], MOODS, [1, 0]),
        ([2, 1], Labels(SINGLE_LABEL, ("1", "2", "3")), [1, 0]),
        ([True, False], Labels(SINGLE_LABEL, ("LABEL_0", "LABEL_1")), [1, 0]),
        (["b", ["b", "a"]], Labels(MULTI_LABEL, ("b", "a")), [[1, 0], [1, 1]]),
        ([[0, 1], [1, 0]], Labels(MULTI_LABEL, ("b", "a")), [[0, 1], [1, 0]]),
        ([1, 5, 3], Labels(PAIRS), [1, 5, 3]),
    ],
)
def test_a_trained_head_keeps_its_labels(tmp_path, labels, known, expected):
    data = read(tmp_path, labelled(*labels), known=known)
    assert (data.labels.names, targets(data)) == (known.names, expected)


def test_data_that_does_not_fit_the_head_is_refused(tmp_path):
    read(tmp_path, labelled("SAD", "GLADD"))  # the cache must not answer for another head
    for records, flags, message in [
        (labelled("SAD", "GLADD"), (), "line 2: .*not among SAD, GLAD. Did you mean GLAD"),
        (labelled(1, 2), (), "line 2: its label '2' is not among"),
        (labelled([0, 0, 1], [0, 1, 0]), (), "for each of 2 labels"),
        (labelled(0, 1), AS_NUMBER, "needs another head"),
        ([PAIR], (), "need a head with one output"),
    ]:
        with pytest.raises(UserError, match=message):
            read(tmp_path, records, *flags, known=MOODS)


def test_the_fingerprint_follows_the_labels(tmp_path):
    variants = [("a", "b"), ("b", "a"), ("a", "c"), (["a", "b"], []), (["a", "b"], ["a"])]
    variants.append((["a", "b"], ["b"]))
    prints = [read(tmp_path, labelled(*labels)).fingerprint for labels in variants]
    assert len(set(prints)) == len(variants)
    resumed = read(tmp_path, labelled("a", "b"), known=Labels(SINGLE_LABEL, ("a", "b")))
    assert resumed.fingerprint == prints[0]


# Columns.


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"id": "x1", "Blurb": "a", "year": 1999}, "", "a</s>"),
        ({"premise": "a", "hypothesis": "b", "idx": 3}, "", "a</s>b</s>"),
        ({"question": "a", "sentence": "b"}, "", "a</s>b</s>"),
        ({"text": "a", "text_pair": None}, "", "a</s>"),
        ({"x": "a", "y": {"z": "b"}}, "--text_column x --text_pair_column y.z", "a</s>b</s>"),
        ({"text": "a", "rejected": True}, "", "a</s>"),
        ({"prompt": "a", "completion": " b"}, "", "a b</s>"),
        ({"prompt": "a", "response": "b"}, "", "User: a\n\nAssistant: b</s>"),
        (
            {"x": "a", "y": "b"},
            "--prompt_column x --response_column y",
            "User: a\n\nAssistant: b</s>",
        ),
        ({"x": chat("a")}, "--messages_column x", "User: a</s>"),
        ({"prompt": chat("a"), "system": "s"}, "", "System: s\n\nUser: a</s>"),
        ({"messages": chat("a", "b")}, "--template none", "ab</s>"),
    ],
)
def test_the_input_is_found(tmp_path, record, flags, expected):
    records = [record | {"label": label} for label in (True, False)]
    data = read(tmp_path, records, *flags.split(), using=encoder_tokenizer())
    assert texts(data) == [f"<s>{expected}"] * 2


def test_the_example_file_needs_no_flag(tmp_path):
    data = read(tmp_path, jobs.ROOT / "examples/reviews.csv")
    assert (data.labels.names, len(data.splits["train"])) == (("negative", "positive"), 40)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"text": "a"}], "no label among its columns text. Name .* --label_column"),
        ([{"text": "a", "topic": "x", "stars": 2}], "could be topic or stars"),
        ([{"x": "a", "y": "b", "label": 1}], "could be x or y. Give --text_column"),
        ([{"prompt": "q", "model_output": "a", "label": 1}], "about model_output, and not"),
        ([{"prompt": "q", "response_a": "a", "response_b": "b", "label": 1}], "about response_a"),
        ([{"prompt": "q", "completions": ["a", "b"], "labels": [1, 0]}], "about completions"),
        ([{"input_ids": [5, 6], "label": 1}], "tokenized already"),
        ([{"text": "a", "image": "a.png", "label": 1}], "'image' holds"),
        ([PAIR | {"images": ["a.png"]}], "image"),
        ([{"messages": chat([{"type": "image", "url": "a.png"}]), "label": 1}], "image"),
        ([{"question": "a", "answers": ["b", "c"], "label": 1}], "2 replies to one label"),
        ([{"text": "\ud800", "label": 1}], "half of a surrogate pair"),
        ([{"text": "a" * 2**21 + "a", "label": 1}], "over the limit"),
        ([PAIR, *labelled("a")], "line 1 is a preference pair, and .*line 2 has a label"),
        ([PAIR | {"margin": "wide"}], "'margin' must be a finite number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubtful_records_are_refused(tmp_path, records, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, records)


@pytest.mark.parametrize(
    "flags",
    [
        "--train_on all",
        "--max_pixels 9",
        "--source_prefix x",
        "--max_target_length 3",
        "--text_pair_column b",
        "--extra_columns label",
        "--rejected_column r --label_column x",
        "--problem_type regression --label_column a b",
    ],
)
def test_flags_that_cannot_apply_are_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        cli.parse(LabelArguments, flags.split())


def test_tokens_for_a_language_model_are_refused(tmp_path):
    data = load(tmp_path, write(tmp_path / "q.jsonl", pairs(2)))
    write_packed(tmp_path / "packed", data.splits, tokenizer(), data.about(DataArguments()))
    np.arange(9, dtype=np.uint16).tofile(tmp_path / "a.bin")
    for name in ("packed", "a.bin"):
        with pytest.raises(UserError, match="tokenized for a language model"):
            read(tmp_path, tmp_path / name)


def test_what_is_unread_or_dropped_is_named(tmp_path, capsys):
    records = [record | {"note": "n", "w": 2} for record in labelled("a", "b", "a")]
    records[1:1] = [records[0] | {"text": " "}, records[0] | {"weight": 0}]
    rows = read(tmp_path, records, "--extra_columns", "w").splits["train"]
    assert [(*row["example_ids"], *row["w"]) for row in rows] == [(0, 2), (3, 2), (4, 2)]
    out = capsys.readouterr().out
    assert "5 × unread key 'note'" in out and "1 × dropped: the text is blank" in out


def test_equal_texts_stay_in_one_split(tmp_path):
    records = [{"text": f"t{i % 20}", "label": i % 3 > 0} for i in range(60)]
    data = read(tmp_path, records, "--split", "1,1")
    assert not set(texts(data)) & set(texts(data, "validation"))
    assert data.examples == {"train": 30, "validation": 30}

    asked = [{"query": f"{i % 4}", "passage": f"p{i}", "label": i % 3 > 0} for i in range(24)]
    data = read(tmp_path, asked, "--split", "1,1")
    assert not {text[0] for text in texts(data)} & {text[0] for text in texts(data, "validation")}

    held_out = write(tmp_path / "v.jsonl", labelled("b"))
    data = read(tmp_path, labelled("a", "a", "b"), "--validation_file", held_out)
    assert texts(data) == ["t1", "t2"]


def test_workers_keep_the_names_of_classes(tmp_path):
    source = with_classes([1, 0] * 300, ["z", "a"])
    data = read(tmp_path, source, "--preprocessing_num_workers", 2)
    assert (data.labels.names, targets(data)) == (("z", "a"), [1, 0] * 300)


# Tokens.

TEXTS = st.text("ab é\n<>", min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(TOKENIZERS),
    st.lists(st.tuples(TEXTS, st.just("") | TEXTS), min_size=2, max_size=5),
    st.integers(6, 20),
)
def test_texts_get_the_tokens_of_stock_code(make, inputs, limit):
    using = make()
    records = [{"text": a, "text_pair": b, "label": i > 0} for i, (a, b) in enumerate(inputs)]
    with tempfile.TemporaryDirectory() as folder:
        data = read(Path(folder), records, "--max_seq_length", limit, using=using)
        rows = list(data.splits["train"])
    stock = make.__wrapped__()
    for (text, pair), row in zip(inputs, rows, strict=True):
        expected = stock(text, pair or None, truncation=True, max_length=limit)
        for made in (row, row_of(TextEncoder(using, limit), Text(text, pair=pair or ""))):
            assert made["input_ids"].tolist() == expected["input_ids"]
            assert list(made.get("token_type_ids", [])) == expected.get("token_type_ids", [])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("01-.,e [']a", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(VALUES, min_size=2, max_size=4), st.sampled_from([(), AS_SINGLE, AS_MULTI, SKIP]))
def test_any_labels_give_targets_for_the_head_or_a_message(labels, flags):
    with tempfile.TemporaryDirectory() as folder:
        try:
            data = read(Path(folder), labelled(*labels), *flags)
        except UserError as error:
            assert "\n" not in str(error)
            return
        found = np.array(targets(data))
    assert len(found) == len(labels) or flags == SKIP
    assert np.isfinite(found).all()
    if data.labels.problem_type == SINGLE_LABEL:
        assert set(found) <= set(range(data.labels.outputs))


@pytest.mark.parametrize("make", TOKENIZERS)
def test_the_saved_tokenizer_renders_a_chat_as_training_did(tmp_path, make):
    chats = [chat("a", "b"), chat("c", "d", "e", system="s")]
    records = [{"messages": messages, "label": i} for i, messages in enumerate(chats)]
    data = read(tmp_path, records, "--system_prompt", "Judge.", using=make())
    stock = saved(data, tmp_path)
    assert ids(data) == [templated(stock, messages) for messages in chats]
    encoder = TextEncoder(stock, 99)
    assert ids(data) == [row_of(encoder, Chat(one))["input_ids"].tolist() for one in chats]
    assert "Judge." in texts(data)[0]


@pytest.mark.parametrize("name", list(real_templates.TEMPLATES)[::10])
def test_a_real_template_is_rendered_whole(name):
    using = real_templates.tokenizer_for(real_templates.TEMPLATES[name].read_text())
    messages = chat("a", "b", "c", "d")
    encoder = TextEncoder(using, None)
    stock = with_template(using, encoder.template.source_to_save([]))
    assert row_of(encoder, Chat(messages))["input_ids"].tolist() == templated(stock, messages)


@pytest.mark.parametrize("make", TOKENIZERS)
@pytest.mark.parametrize("flags", [(), ("--template", "none")])
def test_a_prompt_and_completion_are_scored_as_they_were_trained(tmp_path, make, flags):
    data = read(tmp_path, [PAIR], *flags, using=make())
    encoder = TextEncoder(saved(data, tmp_path), None)
    [encoded] = encoder.encode([encoder.render(Chat(chat("q", "good"), raw=True))])
    assert encoded.ids.tolist() == ids(data)[0]
    if flags or not make().chat_template:  # as TRL scores strings, with no end token of ours
        assert ids(data)[0] == make()("qgood")["input_ids"]


def test_a_spelled_control_token_stays_text_in_stock_code_too(tmp_path):
    records = [{"text": "a</s>b", "label": 0}, {"text": "c", "label": 1}]
    for flag, separators in (("true", 1), ("false", 2)):
        data = read(tmp_path, records, "--split_special_tokens", flag, using=encoder_tokenizer())
        stock = saved(data, tmp_path)
        assert ids(data)[0].count(2) == separators
        assert ids(data)[0] == stock("a</s>b")["input_ids"]
        assert ids(data)[0] == row_of(TextEncoder(stock, 99), Text("a</s>b"))["input_ids"].tolist()
        assert stock.backend_tokenizer.truncation is None


def test_a_model_of_texts_may_go_on_to_learn_chats(tmp_path):
    first = saved(read(tmp_path, labelled(0, 1), using=encoder_tokenizer()), tmp_path)
    first("a")  # this leaves its option in the backend
    records = [{"messages": chat("a</s>"), "label": 0}, {"messages": chat("b"), "label": 1}]
    data = read(tmp_path, records, using=first)
    assert [one.count(2) for one in ids(data)] == [1, 1]
    assert ids(data)[1] == templated(saved(data, tmp_path), chat("b"))


@pytest.mark.parametrize("make", TOKENIZERS)
def test_a_model_of_chats_reads_a_text_as_a_users_message(tmp_path, make):
    records = [{"messages": chat(text), "label": text} for text in "ab"]
    data = read(tmp_path, records, using=make())
    encoder = TextEncoder(saved(data, tmp_path), None)
    assert row_of(encoder, Text("a"))["input_ids"].tolist() == ids(data)[0]


def test_a_model_of_texts_reads_a_text_as_it_is_whatever_its_columns_were(tmp_path):
    data = read(tmp_path, [{"text": "a", "label": 0}, {"review": "b", "class": 1}])
    encoder = TextEncoder(saved(data, tmp_path), None)
    assert encoder.knows_only_texts
    assert row_of(encoder, Text("a"))["input_ids"].tolist() == ids(data)[0]


def test_text_that_is_rendered_already_keeps_its_tokens(tmp_path):
    as_text = functools.partial(tokenizer().apply_chat_template, tokenize=False)
    good, bad = (as_text(chat("q", reply)) for reply in ("good", "bad"))
    asked = as_text(chat("q"), add_generation_prompt=True)
    expected = [templated(tokenizer(), chat("q", reply)) for reply in ("good", "bad")]
    for records in (
        [{"text": good, "label": 1}, {"text": bad, "label": 0}],
        [{"chosen": good, "rejected": bad}],
        [PAIR | {"prompt": asked}],
    ):
        assert ids(read(tmp_path, records)) == expected


def test_only_texts_are_cut_unless_a_flag_asks(tmp_path, capsys):
    long = [{"text": "x" * 40, "label": 0}, {"messages": chat("y" * 40), "label": 1}]
    opened = functools.partial(
        read, tmp_path, labelled(0, 1) + long, "--max_seq_length", 12, using=encoder_tokenizer()
    )
    assert texts(opened())[2:] == ["<s>xxxxxxxxxx</s>"]
    assert "1 × dropped: longer than --max_seq_length 12" in capsys.readouterr().out
    assert texts(opened("--overlong", "truncate"))[3:] == ["<s>User: yyyy</s>"]
    assert len(texts(opened("--overlong", "drop"))) == 2
    with pytest.raises(UserError, match="line 3: the example has 42 tokens"):
        opened("--overlong", "error")
    with pytest.raises(UserError, match="leaves no room"):
        read(tmp_path, long, "--max_seq_length", 3, using=encoder_tokenizer())


def test_the_tokenizer_says_where_and_on_which_side_to_cut(tmp_path):
    using = encoder_tokenizer.__wrapped__()
    using.model_max_length = 5
    using.truncation_side = "left"
    records = [{"text": "abcdef", "label": 0}, {"messages": chat("uvwxyz"), "label": 1}]
    data = read(tmp_path, records, "--overlong", "truncate", using=using)
    assert texts(data) == ["<s>def</s>", "<s>xyz</s>"]


# Pairs.


def test_a_pair_is_one_row_of_two_whole_chats(tmp_path):
    history = chat("a", "b", "q")
    records = [
        PAIR | {"margin": 1.5},
        {"chosen": chat("a", "b", "q", "good"), "rejected": chat("a", "b", "q", "bad")},
    ]
    data = read(tmp_path, records)
    replies = [{"role": "assistant", "content": text} for text in ("good", "bad")]
    chats = [[*prompt, reply] for prompt in (chat("q"), history) for reply in replies]
    assert data.labels == Labels(PAIRS)
    assert ids(data) == [templated(tokenizer(), messages) for messages in chats]
    assert data.longest_record == sum(map(len, ids(data)[2:]))
    for index, (row, margin) in enumerate(zip(data.splits["train"], (1.5, 0), strict=True)):
        assert row["preference"].tolist() == [1, -1]
        assert row["margin"].tolist() == [margin] * 2
        assert row["example_ids"].tolist() == [index] * 2


def test_each_side_has_the_whole_limit_and_a_longer_pair_is_dropped(tmp_path, capsys):
    late = {"prompt": "q" * 9, "chosen": "a", "rejected": "b"}
    records = [PAIR, PAIR | {"rejected": "bad" * 9}, PAIR | {"rejected": "good"}, late]
    opened = functools.partial(
        read, tmp_path, records, "--max_seq_length", 7, using=encoder_tokenizer()
    )
    data = opened()
    assert texts(data) == ["<s>qgood</s>", "<s>qbad</s>"]
    assert (data.max_seq_length, data.longest_record) == (7, 13)
    assert data.splits["train"][0]["token_type_ids"].tolist() == [0] * 13
    assert "2 × dropped: longer than" in capsys.readouterr().out
    assert opened("--overlong", "truncate").examples == {"train": 4}
    assert (
        "1 × dropped: the chosen and the rejected reply are equal, once" in capsys.readouterr().out
    )


def test_scored_lines_are_pairs_or_else_numbers(tmp_path):
    scores = {"bad": 0.25, "fair": 0.5, "good": 1}
    asked = {"prompt_index": 0, "prompt": "q"}
    lines = [asked | {"completion": text, "reward": score} for text, score in scores.items()]
    assert ids(read(tmp_path, lines)) == ids(read(tmp_path, [PAIR]))
    assert targets(read(tmp_path, lines, "--label_column", "reward")) == [0.25, 0.5, 1]


# Labelling a file.


def test_a_trained_model_reads_the_columns_of_its_training(tmp_path):
    records = [{"x": "a", "y": "b", "text": "c", "mood": mood} for mood in ("sad", "glad")]
    flags = ["--text_column", "x", "--text_pair_column", "y", "--label_column", "mood"]
    data = read(tmp_path, records, *flags)
    reader = RecordReader(LabelColumnArguments(), saved(data, tmp_path), needs_label=False)

    known = reader.read(records[0])
    assert known.inputs == [Text("a", pair="b")]
    assert Targets(data.labels).of(known.label) == 1
    other = reader.read({"premise": "p", "hypothesis": "h"})
    assert (other.inputs, other.label) == ([Text("p", pair="h")], None)
    with pytest.raises(BadRecord, match="the model reads two texts, x and y"):
        reader.read({"text": "c"})


def test_a_trained_model_takes_no_other_column_for_a_missing_text(tmp_path):
    data = read(tmp_path, labelled(0, 1))
    reader = RecordReader(LabelColumnArguments(), saved(data, tmp_path), needs_label=False)
    assert reader.read({"review": "a", "author": "Ann"}).inputs == [Text("a")]
    with pytest.raises(BadRecord, match="reads 'text', and the record's columns are author"):
        reader.read({"author": "Ann"})


def test_a_reply_is_not_taken_for_the_label_that_new_records_lack(tmp_path):
    records = [{"prompt": "q", "target": "a", "label": label} for label in (0, 1)]
    data = read(tmp_path, records)
    reader = RecordReader(LabelColumnArguments(), saved(data, tmp_path), needs_label=False)
    new = reader.read({"prompt": "q", "target": "a"})
    assert (new.inputs, new.label) == (reader.read(records[0]).inputs, None)


# The other scripts.


@pytest.mark.parametrize(
    ("record", "trained"),
    [
        ({"text": "a", "Label": "x"}, "⟦a</s>⟧"),
        ({"sentence": "a", "label": 1}, "⟦1<|im_end|>⟧"),
        ({"messages": chat("q", "a"), "label": "safe"}, "⟦a<|im_end|>⟧"),
    ],
)
def test_a_language_model_trains_on_labelled_text_with_a_note(tmp_path, capsys, record, trained):
    [shown] = render(tmp_path, [record])
    assert shown.rstrip().endswith(trained)
    assert "train_classifier.py" in capsys.readouterr().out


def test_a_named_column_needs_no_such_note(tmp_path, capsys):
    render(tmp_path, labelled("x"), "--text_column", "text")
    assert "train_classifier.py" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "needs_pairs"),
    [
        ({"review": "a", "sentiment": "x"}, None),
        (PAIR, None),
        ({"prompt": "q", "completion": "a", "label": False}, None),
        ({"review": "a", "sentiment": "x"}, True),
        ({"text": "a", "label": True}, False),
        ({"prompt": "q", "completion": "a", "label": 1}, True),
        ({"prompt": "q", "completion": "a", "label": "x"}, False),
    ],
)
def test_a_refusal_of_labelled_records_names_the_script_for_them(record, needs_pairs):
    rules = None if needs_pairs is None else PreferenceRules(needs_pairs, None, True)
    with pytest.raises(BadRecord, match=r"train_classifier\.py"):
        parse_record(record, DataArguments(), preference=rules)
