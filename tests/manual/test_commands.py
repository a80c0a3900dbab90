"""Runs each page's shell and Python blocks in order, beside small stand-ins for the files that they name.

A shell expands each block, and its `meshlm` commands then run in this process, cut to two small steps. The
tutorial and the quick start have tests of their own, which shorten nothing.
"""

import gzip
import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from meshlm.cli import flags, make_parsers
from tests.chats import talk
from tests.manual.pages import PAGES, ROOT, blocks, file_name

pytestmark = pytest.mark.slow

TINY = f"--gin_file={ROOT / 'tests/tiny.gin'}"
PAIRS = "--gin_file=gin/models/t5_1_0_small.gin --gin_file=gin/problems/tsv.gin --gin.train_file=train.tsv"
TEXT = "--gin_file=gin/runs/quickstart.gin --gin.train_file=my.txt"
CHAT = (
    "--gin_file=gin/models/llama.gin --gin_file=gin/problems/chat.gin --gin.train_file=chats.jsonl "
    "--gin_param=\"ChatFiles.template = '{% for m in messages %}{{ m.content + eos_token }}{% endfor %}'\" "
    "--gin.d_kv=2"
)
# What a page takes for granted.
BEFORE = {
    "decoding": f"meshlm train {PAIRS} {TINY} --gin.test_file=test.tsv --model_dir=runs/ende",
    "fine_tuning": f"meshlm train {TEXT} {TINY} --model_dir=runs/teacher",
    "transfer": "cp in.txt out.txt; cp labelled.tsv train.tsv",
}
# These install, measure speed, or need the real data. Launchers get --dry_run.
NOT_RUN = ("pip", "pytest", "python", "scripts/quickstart", "scripts/test", ".ci/run")
LAUNCHERS = ("scripts/launch_local.py", "scripts/launch_tpu.py", "scripts/launch_slurm.py")
ONLY_PARSED = ("--distributed", "--coordinator_address", "--compile", "--launcher", "--tasks=lambada")


def write_stand_ins(folder):
    generator = random.Random(0)
    words = ["the", "a", "dog", "cat", "idea", "runs", "sleeps", "was", "very", "what"]

    def lines(count, ending=""):
        return [" ".join(generator.choices(words, k=5)) + ending for _ in range(count)]

    pairs = [f"{line}\t{line.title()}" for line in lines(80)]
    files = dict.fromkeys(["train.tsv", "valid.tsv", "test.tsv", "pairs/valid.tsv"], pairs)
    files |= {name: lines(4) for name in ("in.txt", "rude.txt", "first.txt", "second.txt", "wiki.test.raw")}
    triples = ({"prompt": line, "chosen": " dog", "rejected": " cat"} for line in lines(80))
    files["preferences.jsonl"] = list(map(json.dumps, triples))
    files["chats.jsonl"] = [json.dumps({"messages": talk(*pair.split("\t"))}) for pair in pairs]
    files["train.csv"] = ["English,German", *(pair.replace("\t", ",") for pair in pairs)]
    files |= {"my.txt": lines(200), "labelled.tsv": lines(60, " fool\trude") + lines(60, " friend\tcivil")}
    for split, count in (("train", 2000), ("valid", 20), ("test", 20)):
        files[f"DATA/ptb.{split}.txt"] = lines(count)
    files |= {"DATA/train.txt": lines(200), "DATA/valid.txt": lines(20)}
    for stem in ("train", "val", "test_2016_flickr"):
        files |= {f"DATA/{stem}.{language}": lines(40) for language in ("en", "de")}
    for stem in ("train", "dev", "test"):
        files[f"DATA/{stem}.tsv"] = files["labelled.tsv"]
        files |= {f"DATA/sentiment.{stem}.{n}": lines(40, word) for n, word in enumerate([" bad", " good"])}
    run = ["include 'gin/runs/quickstart.gin'", "num_layers = 1"]
    files |= {"my_run.gin": run, "my_student.gin": run, "my_lab.py": []}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in content))
    (folder / "pairs/train-0.tsv.gz").write_bytes(gzip.compress((folder / "train.tsv").read_bytes()))


def expand(script):
    """Runs a block, except for its calls of meshlm's programs, whose folder and words are returned."""
    names = ("meshlm", *LAUNCHERS, *NOT_RUN)
    spies = "".join(
        f"{name}() {{ printf '%s\\0' \"$PWD\" {name} \"$@\"; printf '\\1'; }}\n" for name in names
    )
    output = subprocess.run(["bash", "-euc", spies + script], stdout=subprocess.PIPE, text=True, check=True)
    return [call.split("\0")[:-1] for call in output.stdout.split("\1")[:-1]]


def shortened(words):
    given = " ".join(words)
    small = [
        "train_steps=2",
        "max_decode_length=4",
        "batch_size=4",
        "sequence_length=24",
        "mesh_shape='batch:1'",
    ]
    if not any(each in given for each in ("init_checkpoint", "cae_t5", "rnn")):
        small += ["num_layers=1", "d_model=16"]
    if words[0] == "scorers":
        return [*words, *(f"--scorer_param={each}" for each in small)]
    if words[0] == "sweep" and "--tune" in given:  # Dozens of runs. The tutorial's test trains a search.
        words = [*words, "--dry_run"]
    if words[0] in ("train", "fork", "sweep"):
        return [*words, *(f"--gin_param={each}" for each in small), *["--seeds=1"] * ("--seeds" in given)]
    return words


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Where tiny models stand in for those that the pages name. A folder wins over a name on the hub."""
    return tmp_path_factory.mktemp("hub")


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x != "tutorial" and {"sh", "python"} & {kind for kind, _ in blocks(x)}]
)
def test_a_page_runs(meshlm, hub, small_scorers, tmp_path, monkeypatch, page):
    write_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("the dog\n"))

    def run(script):
        for folder, program, *words in expand(script):
            monkeypatch.chdir(folder)
            if program in LAUNCHERS:
                subprocess.run([sys.executable, ROOT / program, "--dry_run", *words], check=True)
            elif program == "meshlm" and words[0] == "launch":
                finished = meshlm(*words[:2], "--dry_run", *words[2:])
                assert finished.status == 0, f"meshlm {' '.join(words)}\n{finished.err}"
            elif program == "meshlm" and any(word.startswith(ONLY_PARSED) for word in words):
                make_parsers()[0].parse_args(flags.expand_short_bindings(words))
            elif program == "meshlm":
                finished = meshlm(*shortened(words))
                assert finished.status == 0, f"meshlm {' '.join(words)}\n{finished.err}"

    models = {
        "google-t5/t5-small": f"{PAIRS} --gin.SentencePiece.extra_ids=100",
        "openai-community/gpt2": f"{TEXT} --gin_file=gin/models/gpt2.gin --gin.d_kv=2",
        "HuggingFaceTB/SmolLM2-135M-Instruct": CHAT,
    }
    code = "".join(text for _, text in blocks(page))
    for name, settings in models.items():
        if name in code or (name.endswith("t5-small") and "yelp_cae_t5" in code):
            if not (hub / name).exists():
                run(f"meshlm train {settings} {TINY} --model_dir=source/{name}")
                run(f"meshlm export --model_dir=source/{name} --export_dir={hub / name}")
            os.symlink((hub / name).parent, Path(name).parent)

    run(BEFORE.get(page, ""))
    for language, text in blocks(page):
        if name := file_name(text):
            Path(name).write_text(text)
        if language == "sh":
            run(text)
        elif name and language == "python":
            subprocess.run([sys.executable, name], check=True)
        elif language == "python":
            exec(text, {"__name__": "example"})
