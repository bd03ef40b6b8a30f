"""Reading records from files in each format, as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.console import UserError
from packtrain.data import csv_reader, file_streams, json_stream, readers
from packtrain.data.data_files import open_sources
from packtrain.data.readers import read_aligned, read_file
from packtrain.data.records import BadRecord, parse_json
from packtrain.data.schemas import known_columns, parse_record
from packtrain.flags.data import RecordArguments

CLEAN = [{"question": "Café, or\ntea?", "answer": "007"}, {"question": "NA", "answer": ""}]
TABLE = 'question,answer\n"Café, or\ntea?",007\nNA,\n'
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in CLEAN)


EN_RO = RecordArguments(source_lang="en", target_lang="ro")


def set_block_size(monkeypatch, characters):
    monkeypatch.setattr(readers, "_BLOCK", characters)
    monkeypatch.setattr(json_stream, "_READ_SIZE", characters)


def set_record_limit(monkeypatch, characters):
    for module in (csv_reader, file_streams, json_stream, readers):
        monkeypatch.setattr(module, "MAX_RECORD", characters)


def located(folder, name, content, old_reading=False, **flags):
    """Write a file, and read it as pairs of a place and a record."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    args = RecordArguments(**flags).with_values(old_reading=old_reading)
    return list(read_file(folder / name, args, known_columns(args)))


def read(*arguments, **flags):
    return [record for _, record in located(*arguments, **flags)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.json", LINES),
        ("a.jsonl", json.dumps(CLEAN, indent=2)),
        ("a.json", json.dumps(CLEAN)),
        ("a.json", json.dumps({"version": 1, "data": CLEAN}, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(record, indent=2) for record in CLEAN)),
        ("a.jsonl", "\n" + LINES.replace("}\n", "}\r\n \r\n\ufeff")),
        ("a.json", "\n".join("\ufeff" + json.dumps([record], indent=1) for record in CLEAN)),
        ("a.json", json.dumps(CLEAN[:1], indent=1) + json.dumps(CLEAN[1])),
        ("a.json", json.dumps(CLEAN, ensure_ascii=False).encode("utf-16")),
        ("a::[1].JSON.GZ", gzip.compress(json.dumps(CLEAN).encode(), mtime=0)),
        ("no_suffix", LINES),
        *[
            ("a.jsonl", LINES.encode(code))
            for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")
        ],
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.csv.bz2", bz2.compress(TABLE.encode())),
        ("a.csv.xz", lzma.compress(TABLE.encode())),
        ("a.csv", TABLE),
        ("A.CSV", TABLE.replace("\n", "\r\n").encode("utf-16")),
        ("a.csv", 'sep=;\nquestion;answer\n"Café, or\ntea?";007\n;\n\nNA;\n'),
        (
            "a.csv",
            "Questions, as exported\n,\n" + TABLE.replace("question,answer", " Question ,ANSWER"),
        ),
        ("a.csv", 'question, answer\n"Café, or\ntea?", 007\nNA, \n'),
        ("a.csv", 'question,answer,,\n"Café, or\ntea?",007,,\nNA,,,\n'),
        ("a.tsv", 'question\tanswer\n"Café, or\ntea?"\t007\nNA\t\n'),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_files_as_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


def test_arrow_containers_and_zstd(tmp_path):
    pa = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    nested = [{"messages": [{"role": "user"}, {"role": "assistant", "weight": 0}]}]
    buffer = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(nested), buffer)
    assert read(tmp_path, "a.parquet", buffer.getvalue()) == nested  # with no null weight invented

    table = pa.Table.from_pylist(CLEAN)
    for new_writer in (pa.ipc.new_file, pa.ipc.new_stream):
        sink = io.BytesIO()
        with new_writer(sink, table.schema) as writer:
            writer.write_table(table)
        assert read(tmp_path, "a.arrow", sink.getvalue()) == CLEAN

    packed = pa.compress(LINES.encode(), "zstd", asbytes=True)
    assert read(tmp_path, "a.jsonl.zst", packed) == CLEAN
    assert read(tmp_path, "a.jsonl.zstd", packed * 2) == CLEAN * 2
    for name, content in [("a.jsonl.zst", packed), ("a.parquet", buffer.getvalue())]:
        with pytest.raises(UserError, match="cut off"):
            read(tmp_path, name, content[:-9])


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"))


@given(
    st.lists(st.tuples(CELLS.filter(str.strip), CELLS), min_size=1),
    st.sampled_from(",;\t"),
    st.integers(20, 60),
)
def test_any_text_survives_any_container(tmp_path_factory, rows, delimiter, block):
    folder = tmp_path_factory.mktemp("any")
    expected = [{"source": source, "target": target} for source, target in rows]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("source", "target"), *rows])
    assert read(folder, "a.csv", table.getvalue()) == expected
    with pytest.MonkeyPatch.context() as patch:
        set_block_size(patch, block)  # so that records straddle the blocks
        assert read(folder, "a.json", json.dumps(expected, indent=1)) == expected
        text = " ".join(source + target for source, target in rows)
        blocks = read(folder, "a.txt", text.encode("utf-8-sig"))
        assert "".join(part["text"] for part in blocks) == text


def test_text_by_file_paragraph_and_line(tmp_path):
    def texts(**flags):
        found = located(tmp_path, "a.txt", "a\r\nb\n \nc\n", **flags)
        return [(where[-6:], record["text"]) for where, record in found]

    assert texts() == [("line 1", "a\nb\n \nc\n")]
    assert texts(by_paragraph=True) == [("line 1", "a\nb"), ("line 4", "c")]
    assert texts(line_by_line=True) == [("line 1", "a"), ("line 2", "b"), ("line 4", "c")]


def test_tables_that_could_be_misread(tmp_path):
    assert read(tmp_path, "a.tsv", 'sentence\tlabel\n"no end\t1\n"a" b\t0\n') == [
        {"sentence": '"no end', "label": "1"},
        {"sentence": '"a" b', "label": "0"},
    ]
    assert read(tmp_path, "a.csv", "text\na;b\nc;d\n") == [{"text": "a;b"}, {"text": "c;d"}]
    assert read(tmp_path, "a.csv", "kind,body\ntext,hello\n") == [{"kind": "text", "body": "hello"}]
    assert read(tmp_path, "a.csv", TABLE.encode("cp1252"), encoding="cp1252") == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.jsonl", '{"a": \n' + LINES, 1, "not valid JSON"),
        ("a.jsonl", LINES + '{"a": 1, "a": 2}', 3, "twice"),
        ("a.jsonl", LINES + '{"a":' * 70 + "1" + "}" * 70, 3, "nested more than 64"),
        ("a.jsonl", LINES + "[" * 100_000, 3, "nested more than 64"),
        ("a.jsonl", LINES.encode() + b'{"a": "\xe9"}', 3, "0xe9 is not UTF-8"),
        ("a.csv", TABLE + "a,b,c\n", 5, "3 cells under 2"),
        ("a.csv", TABLE + '"a,b\n', 5, "quote is not closed"),
        ("a.csv", TABLE + "question,answer\n", 5, "header appears again"),
    ],
    ids=lambda value: value if len(str(value)) < 25 else "",
)
def test_a_bad_record_has_its_line_and_spares_the_others(tmp_path, name, content, line, cause):
    found = located(tmp_path, name, content)
    [(where, bad)] = [pair for pair in found if isinstance(pair[1], BadRecord)]
    assert where == f"{tmp_path / name}, line {line}" and cause in str(bad)
    assert [record for _, record in found if record is not bad] == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps(CLEAN)[:-1], "cut off"),
        ("a.json", '[\n{"a": 1},\n{"a" 2}]', "record 2: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cut off"),
        (
            "a.jsonl",
            LINES + json.dumps({"text": "a" * 2000}),
            "line 3: a record is over the limit of 1,000",
        ),
        ("a.json", '[{"text": "' + "a" * 200_000, "over the limit"),
        ("a.json", '[{"a": 1},\n]', "record 2: not valid JSON.*comma"),
        ("a.json", '[{"a": 1}\n{"a": 1}]', "record 2: not valid JSON.*comma"),
        ("a.json", '[{"a": "b\tc"}]', r"record 1: .* a tab as \\t"),
        ("a.json", '[{"a": [1, NaN]}]', "record 1: .* Write null for NaN"),
        ("a.json", '{"data": [1, 2, {"a" 2}]}', "record 3 of 'data': not valid JSON"),
        ("a.json", "[\n" + "[" * 990, "nested more than 64"),
        ("a.jsonl", gzip.compress(LINES.encode()), "compressed as .gz.*Rename it a.jsonl.gz$"),
        ("a.txt.gz", lzma.compress(b"text"), "Rename it a.txt.xz$"),
        ("a.csv.gz", TABLE, "not compressed.*Rename it a.csv$"),
        ("a.txt", b"a\nb\xff", "line 2: byte 0xff"),
        ("a.csv", b"PK\x03\x04", "spreadsheet"),
        ("a.pkl", b"\x80\x04", "Can't tell"),
        ("a.csv", "text,Text\n", "two columns"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_bad_file_is_refused(tmp_path, monkeypatch, name, content, message):
    set_record_limit(monkeypatch, 1000)
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_aligned_files_must_be_aligned(tmp_path):
    (tmp_path / "en").write_text("one\n\nthree\n")
    (tmp_path / "ro").write_text("unu\ndoi\n")
    lines = read_aligned(tmp_path / "en", tmp_path / "ro", EN_RO)
    assert next(lines)[1] == {"translation": {"en": "one", "ro": "unu"}}
    assert isinstance(next(lines)[1], BadRecord)
    with pytest.raises(UserError, match="line 3: one file ends"):
        next(lines)


@pytest.mark.parametrize("ending", ["", ".txt", ".TEXT", ".md", ".gz", ".txt.xz", ".bz2"])
@pytest.mark.parametrize("order", [["en", "ro"], ["ro", "en"]], ids=" ".join)
def test_aligned_files_are_told_apart_by_their_names(tmp_path, ending, order):
    library = {"gz": gzip, "xz": lzma, "bz2": bz2}.get(ending.rpartition(".")[2], io)
    for language, line in [("en", b"one"), ("ro", b"unu")]:
        with library.open(tmp_path / f"news.{language}{ending}", "wb") as file:
            file.write(line)
    names = [str(tmp_path / f"news.{language}{ending}") for language in order]
    [source] = open_sources(names, EN_RO)
    [(_, record)] = source.splits["train"]()
    assert record == {"translation": {"en": "one", "ro": "unu"}}


@pytest.mark.parametrize("damaged", ["en", "ro"])
def test_of_two_aligned_files_the_damaged_one_is_named(tmp_path, damaged):
    content = gzip.compress(b"one\n" * 99)
    for name in ("en", "ro"):
        (tmp_path / f"{name}.gz").write_bytes(content[:-9] if name == damaged else content)
    with pytest.raises(UserError, match=f"{damaged}.gz can't be read"):
        list(read_aligned(tmp_path / "en.gz", tmp_path / "ro.gz", EN_RO))


def by_source(folder, name, content):
    (folder / name).write_text(content)
    [source] = open_sources([str(folder / name)], RecordArguments())
    return [record for _, record in source.splits["train"]()]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_list_inside_a_record_is_not_a_wrapper(tmp_path, indent):
    record = CLEAN[0] | {"examples": [{"input": "a", "output": "b"}]}
    both = [record, record]
    assert by_source(tmp_path, "a.json", json.dumps(both, indent=indent)) == both
    assert by_source(tmp_path, "a.json", json.dumps(record, indent=indent)) == [record]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("block", [1, 7, 1000])
def test_a_wrapper_may_be_any_size_and_keeps_its_other_keys(tmp_path, monkeypatch, indent, block):
    set_record_limit(monkeypatch, 200)
    set_block_size(monkeypatch, block)
    content = {
        "version": 12345.5,
        "source": "web",
        "data": CLEAN * 20,
        "tags": ["a"],
        "system": "S",
    }
    found = by_source(tmp_path, "a.json", json.dumps(content, indent=indent))
    assert found == content.pop("data") and found[-1].wrapper == content
    [chat], columns = parse_record(found[0], RecordArguments())
    assert chat.messages[0] == {"role": "system", "content": "S"}
    assert columns.endswith("(not version, source, tags)")
    with pytest.raises(UserError, match=r"cut off|not valid JSON"):
        by_source(tmp_path, "a.json", json.dumps({"data": CLEAN * 20}, indent=indent)[:-3])


def test_an_object_of_columns(tmp_path):
    lists = {name: [row[name] for row in CLEAN] for name in CLEAN[0]}
    assert by_source(tmp_path, "a.json", json.dumps(lists)) == CLEAN
    numbered = {name: dict(enumerate(cells)) for name, cells in lists.items()}
    assert by_source(tmp_path, "a.json", json.dumps(numbered)) == CLEAN
    for record in [
        {"input_ids": [1, 2], "labels": [1, 2]},
        {"messages": [{"role": "user", "content": "a"}] * 2},
    ]:
        assert by_source(tmp_path, "a.json", json.dumps(record)) == [record]


def test_a_header_is_found_below_a_title_and_never_inside_a_cell(tmp_path):
    assert read(tmp_path, "a.csv", "Notes, May\n\ntext\nebb\n") == [{"text": "ebb"}]
    assert read(tmp_path, "a.csv", "Notes\ntext\nebb\n") == [{"text": "ebb"}]
    assert read(tmp_path, "a.csv", "Source,web\n\n" + TABLE) == CLEAN
    for cell in [
        "See:\n| Input | Output | Label |\nor\nquestion,answer\n",
        "| Input | Output | Label |",
    ]:
        assert read(tmp_path, "a.csv", f'id,text\n1,"{cell}"\n') == [{"id": "1", "text": cell}]
        found = read(tmp_path, "a.csv", f'query,response\n1,"{cell}"\n')
        assert found == [{"query": "1", "response": cell}]
    assert read(tmp_path, "a.csv", ",text\n0,ebb\n") == [{"column_1": "0", "text": "ebb"}]


def test_stray_quotes_that_pair_up_do_not_merge_rows(tmp_path, capsys):
    found = read(tmp_path, "a.tsv", 'source\ttarget\n"Go\t1\nStay\t2\n9"\t3\n')
    assert [row["source"] for row in found] == ['"Go', "Stay", '9"']
    assert "plain characters" in capsys.readouterr().err
    found = read(tmp_path, "a.tsv", 'source\ttarget\n"if a:\n\tb"\t1\n')
    assert found == [{"source": "if a:\n\tb", "target": "1"}]
    assert "span lines" in capsys.readouterr().err


RUSSIAN = "Прилив приходит дважды в день.\n"
ENGLISH = "The tide comes in twice a day.\n"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_with_no_byte_order_mark_is_read_rightly_or_refused(tmp_path, encoding):
    assert read(tmp_path, "a.txt", ENGLISH.encode(encoding)) == [{"text": ENGLISH}]
    with pytest.raises(UserError, match=r"zero bytes.*--encoding"):
        read(tmp_path, "a.txt", RUSSIAN.encode(encoding))
    found = read(tmp_path, "a.txt", RUSSIAN.encode(encoding), encoding=encoding)
    assert found == [{"text": RUSSIAN}]


@pytest.mark.parametrize("zeros", [1, 2, 3, 4, 40])
def test_leading_zero_bytes_do_not_make_utf8_another_encoding(tmp_path, zeros):
    text = "\0" * zeros + ENGLISH * 4
    with pytest.raises(UserError, match="zero bytes"):
        read(tmp_path, "a.txt", text)
    assert read(tmp_path, "a.txt", text, encoding="utf-8") == [{"text": text}]


def test_a_mark_overrides_the_flag_and_an_error_names_the_encoding_in_use(tmp_path):
    assert read(tmp_path, "a.csv", TABLE.encode("utf-16"), encoding="cp1252") == CLEAN
    with pytest.raises(UserError, match="0x81 is not CP1252"):
        read(tmp_path, "a.txt", b"caf\x81", encoding="cp1252")


def test_an_older_run_keeps_its_reading_of_a_file(tmp_path):
    assert read(tmp_path, "a.jsonl", gzip.compress(LINES.encode()), old_reading=True) == CLEAN
    assert read(tmp_path, "a.jsonl.gz", LINES, old_reading=True) == CLEAN
    text = ENGLISH + "\0"
    assert read(tmp_path, "a.txt", text, old_reading=True) == [{"text": text}]
    table = "id;body\n1;ebb, text, flow\n2;a, b, c\n"
    assert read(tmp_path, "a.csv", table, old_reading=True)[0]["text"] == "b"


JSON_TEXT = st.lists(st.sampled_from(['"', "\\", ": NaN", ",", "}", "ud83d", "😀", "1e5", "a"]))
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | JSON_TEXT.map("".join),
    lambda inner: st.lists(inner) | st.dictionaries(JSON_TEXT.map("".join), inner),
    max_leaves=6,
)


@given(
    st.lists(st.fixed_dictionaries({"value": JSON_VALUES, "score (%)": st.floats()}), max_size=4),
    st.booleans(),
    st.integers(1, 40),
)
def test_an_array_gives_what_json_lines_give(tmp_path_factory, records, ensure_ascii, block):
    lines = [json.dumps(record, ensure_ascii=ensure_ascii) for record in records]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_READ_SIZE", block)
        found = read(tmp_path_factory.mktemp("any"), "a.json", "[\n" + ",".join(lines) + "]")
    assert repr(found) == repr([parse_json(line) for line in lines])


def test_a_number_in_an_array_keeps_its_spelling(tmp_path):
    spellings = ["1.50", "1e5", "1E-07", "0.00000010", "-0.0", "NaN", "-Infinity", "9" * 40]
    content = "[" + ", ".join(f'{{"answer": {number}}}' for number in spellings) + "]"
    found = [str(record["answer"]) for record in read(tmp_path, "a.json", content)]
    assert found == [*spellings[:5], "nan", "-inf", spellings[-1]]


@pytest.mark.parametrize("wrapping", [b"%s", b'{"data": %s}'])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b'{"a": 1, "a": 2}', "twice"),
        (b"1" * 5000, "too many digits"),
        (b"[" * 70 + b"]" * 70, "nested more than 64"),
        (b'"caf\xe9"', "0xe9 is not UTF-8"),
        (rb'"cut \ud83d"', "half of a surrogate pair"),
        (rb'"\\\ud83d\u0041"', "half of a surrogate pair"),
        (rb'"\\ud83d\uDE00"', "half of a surrogate pair"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_record_in_an_array_has_its_number_and_spares_the_others(
    tmp_path, wrapping, value, cause
):
    first, last = (json.dumps(record).encode() for record in CLEAN)
    content = wrapping % b'[%s, {"text": %s}, %s]' % (first, value, last)
    before, (where, bad), after = located(tmp_path, "a.json", content)
    assert [before[1], after[1]] == CLEAN
    assert "a.json, record 2" in where and isinstance(bad, BadRecord) and cause in str(bad)


def test_many_digits_inside_a_text_are_no_number(tmp_path):
    records = [{"text": "pi: " + "3" * 5000}]
    assert read(tmp_path, "a.json", json.dumps(records)) == records


def test_json_with_no_comma_is_still_streamed(tmp_path, monkeypatch):
    set_record_limit(monkeypatch, 100)
    set_block_size(monkeypatch, 20)
    content = json.dumps({"text": "ebb"}, indent=1) * 50
    assert read(tmp_path, "a.json", content) == [{"text": "ebb"}] * 50


@pytest.mark.parametrize("delimiter", ";\t|")
@pytest.mark.parametrize("names", [("frage", "antwort"), ("id", "text")])
@pytest.mark.parametrize("cell", ["one, two, three", "Name the input, output, label"])
def test_commas_in_cells_do_not_hide_another_delimiter(tmp_path, capsys, delimiter, names, cell):
    rows = [("1", cell), ("2", "red, green, blue")]
    content = "".join(delimiter.join(row) + "\n" for row in [names, *rows])
    expected = [dict(zip(names, row, strict=True)) for row in rows]
    assert read(tmp_path, "a.csv", content) == expected
    assert not capsys.readouterr().err
    assert read(tmp_path, "a.csv", "Notes, May\n" + content) == expected
