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
from packtrain.data import csv_reader, file_streams, json_reader, readers
from packtrain.data.data_files import open_sources
from packtrain.data.readers import read_aligned, read_file
from packtrain.data.records import BadRecord
from packtrain.data.schemas import known_columns, parse_record
from packtrain.flags.data import RecordArguments

CLEAN = [{"question": "Café, or\ntea?", "answer": "007"}, {"question": "NA", "answer": ""}]
TABLE = 'question,answer\n"Café, or\ntea?",007\nNA,\n'
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in CLEAN)


EN_RO = RecordArguments(source_lang="en", target_lang="ro")


def set_block_size(monkeypatch, characters):
    monkeypatch.setattr(readers, "_BLOCK", characters)
    monkeypatch.setattr(json_reader, "_READ_SIZE", characters)


def set_record_limit(monkeypatch, characters):
    for module in (csv_reader, file_streams, json_reader, readers):
        monkeypatch.setattr(module, "MAX_RECORD", characters)


def located(folder, name, content, **flags):
    """Write a file, and read it as pairs of a place and a record."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    args = RecordArguments(**flags)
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
        ("no_suffix", LINES),
        *[
            ("a.jsonl", LINES.encode(code))
            for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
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
        ("a.json", json.dumps(CLEAN)[:-1] + ',\n{"a": 1, "a": 2}]', 2, "twice"),
        ("a.json", json.dumps(CLEAN)[:-1] + ',\n{"a": ' + "1" * 5000 + "}]", 2, "too many digits"),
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
        ("a.json", '[\n{"a": 1},\n{"a" 2}]', "line 3: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cut off"),
        (
            "a.jsonl",
            LINES + json.dumps({"text": "a" * 2000}),
            "line 3: a record is over the limit of 1,000",
        ),
        ("a.json", '[{"text": "' + "a" * 200_000, "over the limit"),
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
        (tmp_path / name).write_bytes(content[:-9] if name == damaged else content)
    with pytest.raises(UserError, match=f"{damaged} can't be read"):
        list(read_aligned(tmp_path / "en", tmp_path / "ro", EN_RO))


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
