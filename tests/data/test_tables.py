"""Tables as spreadsheets and people save them, through both sources that read them."""

import gzip
import json
import random
import re

import pytest

from meshlm.data import Example, JsonLinesFiles, LabelledTsvFiles, TsvFiles
from meshlm.errors import UserError

SENTENCES = "a dog runs\tein Hund rennt\nit is red\tes ist rot\nwe sit here\twir sitzen hier\n"


def cells(source, path):
    examples = [each for each in source.read(path) if each]
    return [
        [each.inputs, *each.targets] if each.inputs else [*each.targets, each.attribute] for each in examples
    ]


@pytest.mark.parametrize("source", [TsvFiles, LabelledTsvFiles])
@pytest.mark.parametrize(
    "saved",
    [
        'text,label\n"a, b",x\n"say ""hi""",y\n"two\nlines",x\nc; é,y\n',
        '\ufefftext;label\r\na, b;x\r\n;\r\n"say ""hi""";y\r\n"two\r\nlines";x\r\n"c; é";y',
        '"text","label",\n"a, b","x",\n\n"say ""hi""","y",\n"two\nlines","x",\n"c; é","y",\n,,\n',
        'text\tlabel\na, b\tx\n"say ""hi"""\ty\n"two\nlines"\tx\nc; é\ty\n',
    ],
    ids=["commas", "European Excel", "all quoted", "tabs"],
)
def test_a_spreadsheets_csv_is_read(write, source, saved):
    expected = [["a, b", "x"], ['say "hi"', "y"], ["two\nlines", "x"], ["c; é", "y"]]
    assert cells(source(header=True), write("mes données.csv", saved)) == expected
    assert cells(source(header=True), write("DATA.CSV.gz", gzip.compress(saved.encode()))) == expected


def test_a_csv_cell_can_be_a_long_article(write):
    assert cells(TsvFiles(), write("a.csv", "x" * 200_000 + ",y\n")) == [["x" * 200_000, "y"]]


def test_references_are_further_columns_of_a_csv_file(write):
    path = write("a.csv", 'bad,rude,"good, really",,fine\nnice,civil\n')
    assert list(LabelledTsvFiles(references=True).read(path)) == [
        Example(None, ("bad",), attribute="rude", references=("good, really", "fine")),
        Example(None, ("nice",), attribute="civil"),
    ]


@pytest.mark.parametrize("source", [TsvFiles, LabelledTsvFiles])
@pytest.mark.parametrize(
    ("name", "header", "text", "message"),
    [
        ("a.csv", None, '"a\nb",x\nc,y\nnote\n', "line 4: no comma in 'note'"),
        ("a.csv", None, "a,x\nb, c,y\n", "line 2: 3 columns.*quote cells"),
        ("a.csv", None, 'a,x\n"b,y\nc,x\n', "line 2: not CSV"),
        ("a.csv", None, 'a\tx\n"Hi," I said\ty\n', r"line 2: not CSV.*\.tsv"),
        ("a.csv", None, "a, b;x\nc, d;y\n", "at commas or at semicolons"),
        ("a.csv", None, "My data;\na;x\n", "line 1: .* looks like a title"),
        ("a.tsv", None, "Before\tAfter\n" + SENTENCES, "line 1: .* looks like a header"),
        ("a.tsv", None, "a,x\nb,y\n", r"line 1: no tab.*\.csv"),
        ("a.tsv", None, '"a\nb"\tx\n', "line 1: no tab.*line breaks"),
        ("a.tsv", None, "\nMy data\t\t\na\tx\n", "line 2: .* looks like a title"),
        ("a.tsv", True, "id\tleft\tright\n1\ta\tx\n", "line 1: it is unclear which"),
        ("a.tsv", True, "left\tright\na\tx\nleft\tright\n", "line 3: the header comes again"),
    ],
)
def test_a_doubtful_table_is_refused(write, source, name, header, text, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        cells(source(header=header), write(name, text))


@pytest.mark.parametrize("names", ["English\tGerman", "en\tde", "source_text\ttext_de", "Column1\tColumn2"])
def test_common_column_names_are_no_example(write, names):
    path = write("a.tsv", f"{names}\n{SENTENCES}")
    with pytest.raises(UserError, match=r"line 1: .* looks like a header"):
        cells(TsvFiles(), path)
    assert [len(cells(TsvFiles(header=header), path)) for header in (True, False)] == [3, 4]


@pytest.mark.parametrize(
    ("source", "text", "warning"),
    [
        (TsvFiles(), SENTENCES + "Checked in May\t\n", "line 4: .* empty input or target"),
        (LabelledTsvFiles(), 'a\tx\n"b, c"\ty\n', "line 2: quotes are kept as text"),
        (TsvFiles(header=False), "Before\tAfter\n" + SENTENCES, None),
        (TsvFiles(), "dog\tHund\ncat\tKatze\nhen\tHenne\nfox\tFuchs\n", None),
        (LabelledTsvFiles(), "great\tgood\n" + "it was fine\tgood\n" * 3, None),
    ],
)
def test_a_row_that_may_be_no_example_is_read_with_a_warning(write, caplog, source, text, warning):
    assert cells(source, write("a.tsv", text)) == [line.split("\t") for line in text.splitlines()]
    assert len(caplog.messages) == bool(warning)
    assert not warning or re.search(warning, caplog.text)


@pytest.mark.parametrize("kind", ["tsv", "commas", "semicolons", "jsonl"])
def test_random_tables_come_back_however_they_are_saved(write, kind):
    generator = random.Random(kind)
    letters = 'aé😀 ,;"\\\x0c\x85\u2028' + ("" if kind == "tsv" else "\t\n")
    delimiter = {"commas": ",", "semicolons": ";"}.get(kind, "\t")

    def cell():
        return "".join(generator.choices(letters, k=generator.randrange(5))) + generator.choice('z"')

    def quoted(text):
        needed = set(text) & {delimiter, '"', "\n"} or generator.random() < 0.2
        return '"' + text.replace('"', '""') + '"' if needed and kind != "tsv" else text

    def line(row):
        if kind == "jsonl":
            return json.dumps({"inputs": row[0], "targets": row[1]}, ensure_ascii=generator.random() < 0.5)
        return delimiter.join(map(quoted, row))

    for _ in range(50):
        rows = [[cell(), cell()] for _ in range(generator.randrange(5, 15))]
        header = kind != "jsonl" and generator.random() < 0.5
        lines = list(map(line, [["left", "right"]] * header + rows))
        blanks = generator.choices(["", " ", delimiter], k=generator.randrange(3))
        for blank in blanks:
            lines.insert(generator.randrange(len(lines)), blank)
        text = "\n".join(lines) + generator.choice(["", "\n"])
        data = text.replace("\n", generator.choice(["\n", "\r\n", "\r"]))
        data, name = (
            data.encode(generator.choice(["utf-8", "utf-8-sig"])),
            "a.txt" if delimiter == "\t" else "a.csv",
        )
        path = write(f"{name}.gz", gzip.compress(data)) if generator.random() < 0.5 else write(name, data)
        found = list((JsonLinesFiles() if kind == "jsonl" else TsvFiles(header=header)).read(path))
        assert list(filter(None, found)) == [Example(inputs, (target,)) for inputs, target in rows]
        assert found.count(None) == len(blanks)


@pytest.mark.parametrize(
    ("first", "warned"), [("English\tGerman", False), ("A dog runs.\tEin Hund rennt.", True)]
)
def test_a_skipped_row_that_may_be_an_example_is_shown(write, caplog, first, warned):
    assert len(cells(TsvFiles(header=True), write("a.tsv", f"{first}\n{SENTENCES}"))) == 3
    assert (
        ("line 1: ['A dog runs.', 'Ein Hund rennt.'] is skipped" in caplog.text)
        == warned
        == bool(caplog.text)
    )
