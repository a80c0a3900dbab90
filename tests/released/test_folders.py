"""What earlier releases stored still opens, resumes and predicts. What a later one stored is left alone."""

import json
import shutil
from pathlib import Path

import pytest

from meshlm import formats
from meshlm.data import Words
from meshlm.data.cache.writer import TokenWriter
from meshlm.data.vocabularies.subwords import SentencePieceVocabulary
from tests.released.folders import RUNS, SWEPT, flags_of, observe

STORED = sorted(Path(__file__).parent.glob("format_*"))
VERSIONED = {
    "model folder": "translation/meshlm.json",
    "checkpoint": "translation/checkpoints/2/record/metadata",
    "vocabulary": "translation/vocabulary/vocabulary.json",
    "cache entry": "cache/tokens/*/manifest.json",
    "sweep": "sweep/sweep.json",
}


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "moved"))
    monkeypatch.setenv("MESHLM_CACHE_DIR", str(Path("cache").resolve()))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("folder", [*RUNS, "imported"])
def test_a_folder_predicts_and_resumes_from_its_cache_as_when_it_was_stored(
    meshlm, stored, monkeypatch, folder
):
    monkeypatch.setattr(TokenWriter, "add_text", lambda *_: pytest.fail("the stored cache was not used"))
    found, expected = observe(lambda *words: meshlm(*words, "--json").json(), folder), stored[folder]
    for prediction in expected["predictions"]:
        prediction["log_probability"] = pytest.approx(prediction["log_probability"], abs=1e-4)
    if "losses" in expected:
        expected["losses"] = pytest.approx(expected["losses"], abs=1e-4)
    assert found == expected


def test_learned_vocabularies_are_found_in_the_cache(meshlm, stored, monkeypatch):
    for owner, name in ((Words, "build"), (SentencePieceVocabulary, "train")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the stored vocabulary was not used"))
    for folder in RUNS:
        version = json.loads(Path(folder, "meshlm.json").read_text())["format_version"]
        flags = [f"--gin_file={folder}/operative_config.gin", f"--gin.Problem.format_version={version}"]
        assert meshlm("data", *flags, "--json").json()["train"]["examples"] > 30


def test_a_sweep_is_compared(meshlm, stored):
    [variant] = meshlm("compare", "sweep", "--json").json()["variants"]
    assert variant["metrics"]["loss"]["mean"] == pytest.approx(stored[next(iter(RUNS))]["losses"][2])


def test_every_current_format_has_stored_folders():
    current = {x.name: x.version for x in vars(formats).values() if isinstance(x, formats.Format)}
    files = {name: next(STORED[-1].glob(pattern)) for name, pattern in VERSIONED.items()}
    assert {name: json.loads(path.read_text())["format_version"] for name, path in files.items()} == current


@pytest.mark.parametrize("name", VERSIONED)
def test_a_newer_version_is_refused_by_name_and_left_as_it_is(meshlm, stored, name):
    for path in Path().glob(VERSIONED[name]):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    words = (
        ["compare", "sweep"]
        if name == "sweep"
        else ["train", "--model_dir=translation", "--gin.train_steps=4", "--allow_config_change"]
    )
    finished = meshlm(*words)
    assert finished.status == 1
    assert f"The {name} " in finished.err and "has format version 99" in finished.err
    assert {path: path.read_bytes() for path in before} == before


def test_someone_elses_folder_runs_none_of_their_code(meshlm, stored):
    Path("theirs.py").write_text("open('ran', 'w').close()\n")
    config = Path("translation/config.gin")
    honest = config.read_text()
    for lines, message in [
        ("import theirs\nExperiment.callbacks = [@theirs.Callback()]", "--module_import=theirs"),
        ("import os\nExperiment.callbacks = [@os.system()]", "no class or function is registered"),
        ("from __gin__ import dynamic_registration\nimport os\nseed = @os.getpid()", "no class or function"),
        ("seed = __import__('theirs')", "cannot parse"),
        ("include 'theirs.gin'", "cannot include"),
    ]:
        config.write_text(f"{honest}\n{lines}\n")
        for words in (
            ["predict", "--model_dir=translation", "--text=a"],
            ["config", "--gin_file=gin/runs/finetune_tsv.gin", "--gin.init_checkpoint=translation"],
        ):
            finished = meshlm(*words)
            assert finished.status == 1 and message in finished.err
    config.write_text(f"import theirs\n{honest}")
    assert meshlm("config", "--model_dir=translation").status == 0
    assert not Path("ran").exists()


def test_a_sweep_goes_on_with_another_seed_and_its_runs_are_one_variant(meshlm, stored):
    for path in [Path("sweep/sweep.json"), *Path(SWEPT).glob("*.gin")]:  # As it was before it was stored.
        path.write_text(path.read_text().replace("'data'", repr(str(Path("data").resolve()))))
    flags = [each for each in flags_of(SWEPT) if each != "--gin.d_ff=16"]
    runs = meshlm("sweep", "--sweep_dir=sweep", "--grid=d_ff=[16]", "--seeds=2", *flags, "--json").json()[
        "runs"
    ]
    assert [(each["status"], each["skipped"]) for each in runs] == [("finished", True), ("finished", False)]
    [variant] = meshlm("compare", "sweep", "--json").json()["variants"]
    assert (variant["seeds"], variant["settings"]) == ([0, 1], {})
