import json
import subprocess
import sys

import numpy as np
import pytest

from meshlm import load
from tests.cli.test_run_files import TINY

RUN = ["--gin_file=gin/runs/seqio_task.gin", TINY, "--json"]


def marked(text, example, is_target):
    """A postprocessor that needs all of its arguments."""
    return text.upper().split() + [len(example["inputs"])] * (1 + is_target)


def overlap(targets, predictions):
    pairs = list(zip(targets, predictions, strict=True))
    return {
        "accuracy": 100 * np.mean([target[:-1] == prediction for target, prediction in pairs]),
        "overlap": sum(
            n * len(set(target) & set(prediction)) for n, (target, prediction) in enumerate(pairs)
        ),
    }


def weighted_scores(targets, scores):
    return {"loss": sum(len(target) * score for target, score in zip(targets, scores, strict=True))}


@pytest.mark.slow
def test_a_mixture_trains_and_its_metrics_are_those_of_seqios_evaluator(
    meshlm, register, seqio, pieces, tmp_path
):
    def confidence(targets, predictions, aux_values):
        return {
            "confidence": seqio.metrics.Scalar(aux_values["scores"].mean()),
            "note": seqio.metrics.Text("hi"),
        }

    register(
        "words", vocabulary=pieces, postprocess_fn=marked, metric_fns=[overlap, weighted_scores, confidence]
    )
    register("unscored", vocabulary=pieces, prefix="one ")
    seqio.MixtureRegistry.add("both", [("words", 3), ("unscored", 1)])
    folder = f"--model_dir={tmp_path / 'model'}"
    macros = {
        "train_steps": 60,
        "log_period": 60,
        "learning_rate": 0.1,
        "Checkpoints.best_metric": "words/accuracy",
    }
    trained = meshlm("train", folder, *RUN, mixture_or_task="both", **macros)
    assert "words 75%" in trained.err and trained.json()["validation"]["examples"] == 26
    ours = trained.json()["validation"]
    converter, lengths = seqio.EncDecFeatureConverter(pack=False), {"inputs": 16, "targets": 16}
    evaluator = seqio.Evaluator("both", converter, sequence_length=lengths, async_compute_metrics=False)

    # seqio's Evaluator gets the same model through its interface for text, which needs no Task.
    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()
    assert "--module_import" in meshlm("eval", folder).err
    model = load(tmp_path / "model")

    def texts(dataset, key):
        return [pieces.decode(features[key].tolist()) for _, features in dataset.as_numpy_iterator()]

    def predict_with_aux(dataset):
        found = [best for best, *_ in model.stream(texts(dataset, "encoder_input_tokens"))]
        ids = [[*pieces.encode(each.text), *[1] * 99][:99] for each in found]
        return list(enumerate(ids)), {"scores": [each.log_probability for each in found]}

    def score(dataset):
        found = model.score(texts(dataset, "encoder_input_tokens"), texts(dataset, "decoder_target_tokens"))
        return list(enumerate(each.log_probability for each in found))

    results, _ = evaluator.evaluate(
        compute_metrics=True,
        predict_fn=lambda dataset: predict_with_aux(dataset)[0],
        predict_with_aux_fn=predict_with_aux,
        score_fn=score,
    )
    theirs = results.result()["words"]
    assert ours.pop("words/note") == theirs.pop("note").textdata
    theirs["confidence"] = theirs["confidence"].value
    assert {name: x for name, x in ours.items() if "/" in name} == pytest.approx(
        {f"words/{name}": x for name, x in theirs.items()}, rel=1e-5
    )
    assert theirs["accuracy"] > 0 and theirs["overlap"] > sum(range(13))
    saved = list(
        map(json.loads, (tmp_path / "model/evaluations/validation-60.jsonl").read_text().splitlines())
    )
    assert [row["task"] for row in saved] == ["unscored"] * 13 + ["words"] * 13


def test_a_language_model_trains_on_a_task_with_a_vocabulary_of_its_own(meshlm, register, seqio, tmp_path):
    vocabulary = seqio.UnigramVocabulary(["eins", "zwei", "drei", "vier"], split_on_space=True)
    register(keys=["targets"], vocabulary=vocabulary, add_eos=False, metric_fns=[weighted_scores])
    flags = [f"--model_dir={tmp_path / 'model'}", RUN[0], "--gin_file=gin/models/lm.gin", *RUN[1:]]
    results = meshlm("train", *flags, mixture_or_task="toy", train_steps=0).json()["validation"]
    assert results["loss"] > 0 > results["toy/loss"]
    assert load(tmp_path / "model").vocabularies.targets.encode("zwei eins") == [2, 1]
    seqio.TaskRegistry.reset()
    alone = load(tmp_path / "model")
    assert not alone.paired and alone.vocabularies.targets.encode("2 1") == [2, 1]


def test_a_config_needs_neither_tensorflow_nor_data():
    script = (
        "import sys; from meshlm.cli import main\n"
        "for name in ('seqio_task', 'c4'): assert main(['config', f'--gin_file=gin/runs/{name}.gin']) == 0\n"
        "assert not {'tensorflow', 'tensorflow_datasets', 'seqio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL, timeout=120)
