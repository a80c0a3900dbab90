import gzip
import json
import random

import pytest

from meshlm.data import Example, JsonLinesFiles, ParallelFiles, Problem, TextFiles, TsvFiles, read_lines
from meshlm.data.reading import lines as files
from meshlm.errors import UserError

PAIRS = [Example('"a', ('b" é',)), Example("c\u2028\x0c\x85d", ("e",))]
CLEAN = {
    "text": (
        TextFiles(),
        " a \n\nb\u2028\x0c\x85é\n",
        [Example(None, (t,)) for t in (" a ", "", "b\u2028\x0c\x85é")],
    ),
    "tsv": (TsvFiles(), '"a\tb" é\nc\u2028\x0c\x85d\te\n', PAIRS),
    "header": (TsvFiles(header=True), 'en\tde\n"a\tb" é\nc\u2028\x0c\x85d\te\n', PAIRS),
    "jsonl": (
        JsonLinesFiles(),
        '{"inputs": "\\"a", "targets": "b\\" é"}\n{"inputs": "c\u2028\\f\x85d", "targets": ["e"], "id": 3}\n',
        PAIRS,
    ),
}
AS_SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "zipped.gz": lambda text: gzip.compress(text.encode()),
}


def read(source, path):
    return list(Problem(source=source, train_file=path).examples("train"))


@pytest.mark.parametrize("saved", AS_SAVED)
@pytest.mark.parametrize("kind", CLEAN)
def test_files_as_people_save_them(write, kind, saved):
    source, text, expected = CLEAN[kind]
    assert read(source, write(f"données {saved}", AS_SAVED[saved](text))) == expected


@pytest.mark.parametrize("kind", ["tsv", "header", "jsonl"])
def test_empty_rows_are_skipped(write, kind):
    source, text, expected = CLEAN[kind]
    assert read(source, write("file", "\n" + text.replace("\n", "\n\t\t\n \n"))) == expected


def test_random_lines_come_back(write):
    generator = random.Random(0)
    for _ in range(30):
        lines = [
            "".join(generator.choices('a \t"\\\x01\x0b\x1c\x85\u2029😀', k=generator.randrange(5)))
            for _ in range(9)
        ]
        end = generator.choice(["\n", "\r\n"])
        assert list(read_lines(write("file", end.join(lines) + end))) == lines


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        (TsvFiles(), "a\tb\n" * 6 + "a,b\n", "line 7: no tab.*CSV"),
        (TsvFiles(), "a\tb\t\t\na\tb\tc\n", "line 2: 3 columns"),
        (TsvFiles(), "input\tsource\ttarget\n", "line 1: several of"),
        (TextFiles(), b"fine\n" * 5000 + b"caf\xe9\n", "line 5001: byte 0xe9 is not UTF-8"),
        (TextFiles(), "a\n".encode("utf-16"), "line 1: byte 0xff is not UTF-8"),
        (TextFiles(), "a\n".encode("utf-16-le"), "line 1: a NUL byte is not UTF-8.*UTF-16"),
        (TextFiles(), "a\n".encode("utf-16-be"), "line 1: a NUL byte is not UTF-8.*UTF-16"),
        (TextFiles(), b"fine\n" + "a\n".encode("utf-16-le"), "line 2: a NUL byte"),
        (TsvFiles(), b"PK\x03\x04\x14\x00\x06\x00", "line 1: .*not UTF-8.*workbook"),
        (TextFiles(), gzip.compress(b"a\n", mtime=0), "line 1: .*compressed file's name"),
        (JsonLinesFiles(), '\n{"inputs": "a",\n', "line 2: not JSON"),
        (JsonLinesFiles(), "[1]\n", "line 1: .*not a JSON object"),
        (JsonLinesFiles(), '{"input": "a"}\n', "line 1: no field 'inputs'.*Did you mean 'input'"),
        (JsonLinesFiles(), '{"inputs": "a", "targets": null}\n', "line 1: field 'targets' holds None"),
        (JsonLinesFiles(), '{"inputs": "a", "targets": []}\n', r"line 1: field 'targets' holds \[\]"),
        (JsonLinesFiles(), '{"inputs": "\\ud83d", "targets": "b"}\n', "line 1: .*surrogate"),
        (JsonLinesFiles(), "[" * 1_000_000, "line 1: JSON nested over 100 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_files_are_named_with_their_line(write, source, content, message):
    with pytest.raises(UserError, match=f"bad.data, {message}"):
        read(source, write("bad.data", content))


@pytest.mark.parametrize(
    "content", [b"plain text", gzip.compress(b"text\n" * 100)[:-9]], ids=["plain", "cut"]
)
def test_a_damaged_gzip_file_is_named(write, content):
    with pytest.raises(UserError, match=r"file\.gz is not a whole .gz file"):
        list(read_lines(write("file.gz", content)))


def test_length_limits_are_stated(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_CHARACTERS", 10)
    assert list(read_lines(write("file", ["x" * 10] * 2))) == ["x" * 10] * 2
    with pytest.raises(UserError, match="line 2: over 10 characters"):
        list(read_lines(write("file", ["short", "x" * 11])))
    with pytest.raises(UserError, match="limit for one document"):
        read(TextFiles(documents=True), write("file", ["short"] * 3))


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_nests_100_levels_and_no_more(write, opening, closing):
    def record(levels):
        nested = opening * (levels - 1) + "0" + closing * (levels - 1)
        return write("file", [f'{{"inputs": "{"[" * 200}", "targets": "b", "more": {nested}}}'])

    assert read(JsonLinesFiles(), record(100)) == [Example("[" * 200, ("b",))]
    with pytest.raises(UserError, match="line 1: JSON nested over 100 levels"):
        read(JsonLinesFiles(), record(101))


@pytest.mark.parametrize(
    ("name", "line", "kind"),
    [
        ("a.csv", '"a, b"', "CSV"),
        ("a.CSV", "a;b", "CSV"),
        ("a.tsv", "a\tb", "TSV"),
        ("a.jsonl", '{"text": "a"}', "JSON"),
    ],
)
def test_a_table_or_json_is_not_taken_for_plain_text(write, name, line, kind):
    with pytest.raises(UserError, match=f"{name}, line 2: .* is {kind}.*Problem.source"):
        read(TextFiles(), write(name, ["plain", line]))
    assert read(TextFiles(), write(name, ["plain"])) == [Example(None, ("plain",))]
    assert read(TextFiles(), write("a.txt", [line])) == [Example(None, (line,))]
    assert read(TextFiles(documents=True), write(name, line)) == [Example(None, (line,))]


@pytest.mark.parametrize(("line", "warnings"), [("a\tb", 1), ('{"text": "a"}', 1), ("\tindented", 0)])
def test_text_that_looks_like_a_table_or_json_gets_one_warning(write, caplog, line, warnings):
    path = write("a.txt", [line] * 12)
    assert read(TextFiles(), path) == read(TextFiles(), path) == [Example(None, (line,))] * 12
    assert caplog.text.count("read whole as plain text") == warnings


def test_options_of_text_and_tsv(write):
    path = write("file", "input\ttarget\r\n \r\nb\t\r\n")
    assert read(TextFiles(documents=True), path) == [Example(None, ("input\ttarget\n \nb\t\n",))]
    assert [example.targets for example in read(TextFiles(skip_blank_lines=True), path)] == [
        ("input\ttarget",),
        ("b\t",),
    ]
    assert read(TsvFiles(header=False), path) == [Example("input", ("target",)), Example("b", ("",))]


@pytest.mark.parametrize(
    ("cells", "warns"),
    [
        (['"say ""hi"""', "b"], True),
        (['"a, b"', "c"], True),
        (['"a"', '"b"'], True),
        (['"Hi," I said, "Al."', '"b"'], False),
    ],
)
def test_quotes_stay_text_with_a_warning_if_a_spreadsheet_added_them(write, caplog, cells, warns):
    assert read(TsvFiles(), write("file", ["\t".join(cells)] * 2)) == [Example(cells[0], (cells[1],))] * 2
    assert caplog.text.count("quotes are kept as text") == warns


def test_options_of_json_lines(write):
    path = write("file", [json.dumps({"q": "a", "a": ["b", "c"]})])
    fields = {"input_field": "q", "target_field": "a"}
    assert read(JsonLinesFiles(**fields), path) == [Example("a", ("b", "c"))]
    assert read(JsonLinesFiles(**fields, separate_targets=True), path) == [Example("a", (t,)) for t in "bc"]
    assert read(JsonLinesFiles(input_field=None, target_field="q"), path) == [Example(None, ("a",))]


def test_parallel_files_keep_blank_lines_and_must_match(write, tmp_path):
    source = ParallelFiles(input_suffix=".en", target_suffix=".de")
    english = write("train.en", ["a", "", "c"])
    with pytest.raises(UserError, match=r"no file matches .*train\.de"):
        read(source, f"{tmp_path}/train")
    write("train.de", ["x", "y\tz", ""])
    assert read(source, f"{tmp_path}/tr*") == [
        Example("a", ("x",)),
        Example("", ("y\tz",)),
        Example("c", ("",)),
    ]
    with pytest.raises(UserError, match="without its suffix"):
        read(source, english)
    write("train.de", ["x"])
    with pytest.raises(UserError, match=r"train\.en has 3 lines but .*train\.de has 1"):
        read(source, f"{tmp_path}/train")


def test_globs_are_sorted_lists_are_not_and_a_literal_name_wins(write, tmp_path):
    paths = {name: write(name, [name]) for name in ["b", "a", "[ab]", "c"]}

    def names(train_file):
        return [example.targets[0] for example in read(TextFiles(), train_file)]

    assert names(f"{tmp_path}/?") == ["a", "b", "c"]
    assert names([paths["c"], paths["a"]]) == ["c", "a"]
    assert names(paths["[ab]"]) == ["[ab]"]
