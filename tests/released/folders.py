"""Makes tiny real folders. `python -m tests.released.folders N` stores them as `format_N`, for good."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = ["num_layers=1", "d_model=8", "num_heads=2", "d_kv=4", "d_ff=16", "dropout_rate=0.1", "batch_size=4"]
SIZES += ["sequence_length=16", "max_decode_length=6", "train_steps=2", "log_period=1", "mesh_shape=batch:1"]
SWEPT = "sweep/d_ff=16/seed-0"
# Between them: both models, three optimizers, a moving average, adapters, and four kinds of vocabulary.
RUNS = {
    SWEPT: "runs/quickstart.gin models/gpt2.gin train_file=text.txt SentencePiece.size=280 "
    "Optimization.average_decay=0.5",
    "translation": "models/t5_1_1_small.gin problems/tsv.gin optimizers/adafactor.gin train_file=pairs.tsv "
    "Problem.vocabulary=@Words() Problem.input_vocabulary=@Bytes() Experiment.lora=@LoRA()",
    "transfer": "runs/transfer_tsv.gin train_file=labelled.tsv Problem.vocabulary=@Words() lambda_cycle=0 "
    "Attributes.control_codes='{attribute}' Scorers.automatic=False Experiment.ranking=None",
}
TEXTS = ["the soup was good", "a bad film"]


def write_data(folder):
    generator, rows = random.Random(0), []
    for number in range(40):
        thing, word = generator.choice(["soup", "film", "book", "trip"]), ("good", "bad")[number % 2]
        rows.append((f"{generator.choice(['the', 'a'])} {thing} was {word}", f"{word} {thing}", word))
    folder.mkdir()
    (folder / "text.txt").write_text("".join(f"{text}\n" for text, _, _ in rows))
    (folder / "pairs.tsv").write_text("".join(f"{text}\t{short}\n" for text, short, _ in rows))
    (folder / "labelled.tsv").write_text("".join(f"{text}\t{label}\n" for text, _, label in rows))


def observe(meshlm, folder):
    """What a folder predicts, and if it is a run, the losses of two more steps. `meshlm` runs a command."""
    texts = [f"--text={text}" for text in TEXTS] + ["--target_attribute=bad"] * (folder == "transfer")
    found = {"predictions": meshlm("predict", f"--model_dir={folder}", *texts)}
    if folder in RUNS:
        longer = ["--gin.train_steps=4", "--allow_config_change"]
        summary = meshlm("train", f"--model_dir={folder}", "--gin.data_dir=data", *longer)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        found |= {"start_step": summary["start_step"], "losses": [line["loss"] for line in lines]}
    return found


def command(*arguments):
    environment = os.environ | {"MESHLM_CACHE_DIR": "cache", "JAX_PLATFORMS": "cpu"}
    words = [sys.executable, "-m", "meshlm", *arguments, "--json"]
    return json.loads(subprocess.run(words, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def flags_of(folder):
    words = [*RUNS[folder].split(), *SIZES, "data_dir=data"]
    return [f"--gin_file=gin/{x}" if x.endswith(".gin") else f"--gin.{x}" for x in words]


def make(destination):
    write_data(Path("data"))
    for folder in RUNS:
        flags = flags_of(folder)
        if folder == SWEPT:
            flags.remove("--gin.d_ff=16")
            command("sweep", "--sweep_dir=sweep", "--grid=d_ff=[16]", *flags)
        else:
            command("train", f"--model_dir={folder}", *flags)
    command("export", f"--model_dir={SWEPT}", "--export_dir=exported")
    command("import", "exported", "--model_dir=imported", "--gin.max_decode_length=6")

    # What names this machine, or is of use only on it, is left out.
    local = ("tensorboard", "compilation", "digests", "exported", "*.lock", "*.log")
    shutil.copytree(".", destination, ignore=shutil.ignore_patterns(*local))
    for path in [
        *destination.rglob("*.gin"),
        *destination.rglob("commit_success.txt"),
        destination / "sweep/sweep.json",
    ]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    expected = {folder: observe(command, folder) for folder in [*RUNS, "imported"]}
    (destination / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    stored = Path(__file__).resolve().with_name(f"format_{sys.argv[1]}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make(stored)
