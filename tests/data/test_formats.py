"""The same pairs in every format that is read, with their columns found by name."""

import bz2
import dataclasses
import functools
import gzip
import json
import logging
import lzma
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pyarrow
import pytest
from pyarrow import ipc, parquet

from meshlm.data import (
    Bytes,
    Example,
    JsonLinesFiles,
    LabelledTsvFiles,
    ParallelFiles,
    Problem,
    TsvFiles,
    read_lines,
)
from meshlm.data.cache.keys import settings_key
from meshlm.errors import UserError

CASES = Path(__file__).parents[1] / "cases"
PAIRS = [("good night", "gute Nacht"), ("a dog", "ein Hund")]
EXPECTED = [Example(a, (b,)) for a, b in PAIRS]
NAMED = TsvFiles(input_column="English", target_column="German")


def read(source, path):
    return list(filter(None, source.read(str(path))))


@pytest.mark.parametrize(
    ("source", "name", "text"),
    [
        (NAMED, "a.csv", "German,id,English\ngute Nacht,1,good night\nein Hund,2,a dog\n"),
        (
            NAMED,
            "a.csv",
            "My phrases\n\nfrom May;;\nenglish ;German;notes\ngood night;gute Nacht\na dog;ein Hund;x\n",
        ),
        (NAMED, "a.csv", 'English, German\ngood night, gute Nacht\na dog, "ein Hund"\n'),
        (TsvFiles(), "a.csv", 'good night, gute Nacht\n"a dog", "ein Hund"\n'),
        (TsvFiles(), "a.csv", "id,input,target\n1,good night,gute Nacht\n2,a dog,ein Hund\n"),
        (TsvFiles(), "a.tsv", "Phrases\nTarget\tInput\ngute Nacht\tgood night\nein Hund\ta dog\n"),
        (TsvFiles(header=True), "a.tsv", "Phrases\nen\tde\ngood night\tgute Nacht\na dog\tein Hund\n"),
    ],
)
def test_columns_are_found_by_name(source, name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert read(source, tmp_path / name) == EXPECTED


def test_a_space_that_only_some_cells_begin_with_is_text(tmp_path):
    (tmp_path / "a.csv").write_text("input,target\nThank you very, much\n")
    assert read(TsvFiles(), tmp_path / "a.csv") == [Example("Thank you very", (" much",))]


def test_usual_names_below_examples_are_no_header(tmp_path):
    (tmp_path / "a.tsv").write_text("up\tdown\noutput\tinput\nleft\tright\n")
    with pytest.raises(UserError, match=r"line 2: .* may be a header or an example"):
        read(TsvFiles(), tmp_path / "a.tsv")
    assert len(read(TsvFiles(header=False), tmp_path / "a.tsv")) == 3


def test_a_first_row_like_a_header_stays_an_example_in_format_1(tmp_path):
    (tmp_path / "a.tsv").write_text("Hello\tHallo\n" + "good night\tgute Nacht\n" * 5)
    settings = {"source": TsvFiles(), "train_file": str(tmp_path / "a.tsv")}
    assert len(list(Problem(**settings, format_version=1).examples("train"))) == 6
    with pytest.raises(UserError, match="looks like a header"):
        Problem(**settings).check_files()


def test_a_parquet_column_that_is_not_text_is_refused_only_if_it_is_read(tmp_path):
    parquet.write_table(
        pyarrow.table({"English": ["a"], "German": ["b"], "ids": [[1]]}), tmp_path / "a.parquet"
    )
    assert read(NAMED, tmp_path / "a.parquet") == [Example("a", ("b",))]
    with pytest.raises(UserError, match=r"\[1\] is not text"):
        read(TsvFiles(input_column="ids", target_column="German"), tmp_path / "a.parquet")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    clean: object


class Tupled(NamedTuple):
    clean: object


@pytest.mark.parametrize("kind", [Slotted, Tupled])
def test_a_source_without_a_dict_is_known_by_its_functions_too(kind):
    functions = [lambda text: text[:1], lambda text: text[:1], lambda text: text[:2]]
    first, same, other = (settings_key(kind(each)) for each in functions)
    assert first == same != other


def test_labelled_columns_are_found_by_name(tmp_path):
    (tmp_path / "a.csv").write_text("tone,id,comment\nrude,1,go away\n")
    source = LabelledTsvFiles(text_column="comment", attribute_column="tone")
    assert read(source, tmp_path / "a.csv") == [Example(None, ("go away",), attribute="rude")]
    with pytest.raises(UserError, match=r"lacks the columns \['English', 'German'\]"):
        read(NAMED, tmp_path / "a.csv")


def test_the_first_header_names_the_columns_of_every_file(tmp_path, caplog):
    (tmp_path / "1.csv").write_text("English,German\ngood night,gute Nacht\n")
    (tmp_path / "2.csv").write_text("German,English\nein Hund,a dog\n")
    files = {"train_file": str(tmp_path / "*.csv"), "test_file": str(tmp_path / "*.csv")}
    problem = Problem(source=TsvFiles(header=True), vocabulary=Bytes(), **files)
    assert list(problem.examples("train")) == list(problem.examples("test")) == EXPECTED
    with pytest.raises(UserError, match="in different orders"):
        Problem(source=TsvFiles(), **files).check_files()
    with caplog.at_level(logging.INFO, "meshlm"):
        problem.dataset("train", problem.build_vocabularies())
    assert "the input is the column 'English', and the target is 'German'" in caplog.text


def test_a_lone_carriage_return_among_line_feeds_is_text(tmp_path):
    found = read(ParallelFiles(input_suffix=".en", target_suffix=".de"), CASES / "lone-carriage-return/both")
    assert len(found) == 5 and found[0] == Example("one dog\rbarks", ("ein Hund bellt",))
    for end in ("\r", "\r\n", "\r\r\n"):
        (tmp_path / "a").write_bytes(f"a{end}{end}b{end}".encode())
        assert list(read_lines(tmp_path / "a")) == ["a", "", "b"]


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", functools.partial(pyarrow.compress, codec="zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_whole_or_refused(ending, compress, tmp_path):
    path, parts = tmp_path / f"a.tsv{ending}", [compress(f"{a}\t{b}\n".encode()) for a, b in PAIRS]
    path.write_bytes(b"".join(parts))
    assert read(TsvFiles(), path) == EXPECTED
    path.write_bytes(parts[0][:-6])
    with pytest.raises(UserError, match=f"not a whole {ending} file"):
        read(TsvFiles(), path)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_columnar_files_are_read_as_records_and_as_tables(kind, tmp_path):
    rows = [{"German": b, "id": n, "English": a, "translation": {"en": a}} for n, (a, b) in enumerate(PAIRS)]
    path, table = tmp_path / f"a.{kind}", pyarrow.Table.from_pylist(rows)
    with {"parquet": parquet.ParquetWriter, "arrow": ipc.new_stream, "feather": ipc.new_file}[kind](
        path, table.schema
    ) as writer:
        writer.write_table(table)
    assert read(JsonLinesFiles(input_field="translation.en", target_field="German"), path) == EXPECTED
    assert read(NAMED, path) == EXPECTED
    with pytest.raises(UserError, match="no field 'inputs' among"):
        read(JsonLinesFiles(), path)


def test_parquet_is_read_in_flat_memory(tmp_path):
    texts = [f"{n} {'x' * 500}" for n in range(100_000)]
    parquet.write_table(pyarrow.table({"targets": texts}), tmp_path / "a.parquet", compression="none")
    before, most = pyarrow.total_allocated_bytes(), 0
    for _ in JsonLinesFiles(input_field=None).read(str(tmp_path / "a.parquet")):
        most = max(most, pyarrow.total_allocated_bytes() - before)
    assert 0 < most < 10e6


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("nested", ("translation.en", "translation.de"), EXPECTED[0]),
        ("chat", ("messages.0.content", "messages.1.content"), Example("hello", ("hi there",))),
        ("number", ("inputs", "targets"), Example("fine soup", ("1",))),
    ],
)
def test_json_fields_take_paths_and_numbers(name, fields, expected):
    source = JsonLinesFiles(input_field=fields[0], target_field=fields[1])
    assert read(source, CASES / f"json-shapes/{name}.jsonl")[0] == expected


def test_a_source_that_holds_a_function_is_known_by_what_that_does():
    script = """
import json, re
from meshlm.data.cache.keys import settings_key
class Cleaned:
    def __init__(self, clean): self.clean = clean
def cutting(count): return lambda text: re.sub(PATTERN, "", text)[:count] if text not in {"a", "b"} else ""
PATTERN = "x"
keys = [settings_key(Cleaned(each)) for each in (cutting(1), cutting(2), str.lower)]
PATTERN = "y"
print(json.dumps([*keys, settings_key(Cleaned(cutting(1)))]))
"""
    first, second = (json.loads(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2))
    assert first == second and len(set(map(str, first))) == 4
    assert settings_key(TsvFiles(header=True)) == ["TsvFiles", "[('header', True)]"]
