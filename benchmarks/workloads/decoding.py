"""The workloads of decoding: t5-small translates Multi30k's test set, and GPT-2 continues its sentences."""

import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import sacrebleu
import tokenizers

from benchmarks.harness.options import Options
from benchmarks.harness.report import Comparison, Figures, Report
from benchmarks.workloads import decoders
from benchmarks.workloads.decoders import Decoded, Decoder, Job
from benchmarks.workloads.pretrained import Pretrained

T5 = Pretrained("google-t5/t5-small", "translate English to German: ")
GPT2 = Pretrained("openai-community/gpt2")
_PROMPT_WORDS = 6


def translate(options: Options, report: Report) -> None:
    for job in _translations(options):
        contenders = {"meshlm": decoders.meshlm(options, job)} | _translators(options, job, "float32")
        _against_ctranslate2(_translate(options, report, job, "float32", contenders), "lines/s")


def int8(options: Options, report: Report) -> None:
    for job in _translations(options):
        contenders = {"meshlm": decoders.meshlm(options, job, {"Decoding.weight_type": "int8"})}
        contenders |= _translators(options, job, "int8")
        if "baseline" in options.peers:
            contenders["meshlm in float32"] = decoders.meshlm(options, job)
        comparison = _translate(options, report, job, "int8", contenders)
        _against_ctranslate2(comparison, "lines/s")
        comparison.ratio("Speed", "meshlm", "meshlm in float32", "lines/s")


def cold(options: Options, report: Report) -> None:
    for job in _translations(options):
        contenders = {
            "Warm cache": decoders.meshlm(options, job),
            "Empty cache": decoders.meshlm(options, job, cold=True),
        }
        _translate(options, report, job, "float32", contenders).ratio(
            "Time", "Empty cache", "Warm cache", "s"
        )


def generate(options: Options, report: Report) -> None:
    for batch_size in options.batch_sizes:
        prompts = _prompts(options)[: max(4, 2 * batch_size)][: options.lines]
        job = Job(GPT2, _written(options, prompts))
        contenders = {"meshlm": decoders.meshlm(options, job, {"Decoding.batch_size": batch_size})}
        if "ctranslate2" in options.peers:
            contenders["CTranslate2"] = decoders.ctranslate2(options, job, "float32", batch_size=batch_size)
        title = f"GPT-2, {len(prompts)} prompts, batch {batch_size}, {options.new_tokens} new tokens each"
        _against_ctranslate2(_generate(options, report, title, contenders), "tokens/s")


def _translations(options: Options) -> Iterator[Job]:
    input_file = _written(options, _test_set(options, "en")[: options.lines])
    return (Job(T5, input_file, beam_size) for beam_size in options.beam_sizes)


def _translators(options: Options, job: Job, weight_type: str) -> dict[str, Decoder]:
    if "ctranslate2" not in options.peers:
        return {}
    return {
        f"CTranslate2, {workers} x {batch_size} lines": decoders.ctranslate2(
            options, job, weight_type, batch_size=batch_size, workers=workers
        )
        for workers, batch_size in itertools.product(options.peer_workers, options.peer_batch_sizes)
    }


def _translate(
    options: Options, report: Report, job: Job, weight_type: str, contenders: Mapping[str, Decoder]
) -> Comparison:
    references = _test_set(options, "de")[: options.lines]

    def measure(decoder: Decoder) -> Figures:
        decoded = decoder()
        bleu = sacrebleu.corpus_bleu(decoded.texts, [references]).score
        return {**_figures(decoded, len(references), "lines/s"), "BLEU": bleu}

    title = f"t5-small, {len(references):,} lines, beam size {job.beam_size}, {weight_type}"
    measures = {name: functools.partial(measure, decoder) for name, decoder in contenders.items()}
    return report.alternate(title, measures, options.rounds)


def _generate(options: Options, report: Report, title: str, contenders: Mapping[str, Decoder]) -> Comparison:
    texts: dict[str, list[str]] = {}

    def measure(name: str) -> Figures:
        decoded = contenders[name]()
        if not all(record["capped"] for record in decoded.records):
            sys.exit(f"Some of {name}'s outputs ended early, so its rate would be wrong. Lower --new_tokens.")
        texts[name] = decoded.texts
        figures = _figures(decoded, len(decoded.records) * options.new_tokens, "tokens/s")
        if name == "meshlm":
            return figures
        return {**figures, "outputs the same": sum(map(operator.eq, texts[name], texts["meshlm"]))}

    return report.alternate(title, {x: functools.partial(measure, x) for x in contenders}, options.rounds)


def _figures(decoded: Decoded, amount: int, unit: str) -> Figures:
    return {
        unit: amount / decoded.finished.seconds,
        "s": decoded.finished.seconds,
        f"{unit} once loaded": amount / decoded.seconds_once_loaded,
        "MB": decoded.finished.megabytes,
    }


def _against_ctranslate2(comparison: Comparison, unit: str) -> None:
    peer = comparison.fastest("CTranslate2", unit)
    comparison.ratio("Speed of the whole command", "meshlm", peer, unit)
    comparison.ratio("Speed once loaded", "meshlm", peer, f"{unit} once loaded")
    comparison.ratio("Peak memory", "meshlm", peer, "MB")


def _test_set(options: Options, language: str) -> list[str]:
    assert options.data_dir is not None
    name = f"test_2016_flickr.{language}"
    for path in (options.data_dir / "multi30k" / name, options.data_dir / name):
        if path.is_file():
            return path.read_text(encoding="utf-8").splitlines()
    sys.exit(f"{options.data_dir} has no multi30k/{name}. Set --data_dir to the folder that has.")


def _written(options: Options, lines: Iterable[str]) -> Path:
    path = options.new_folder() / "input.txt"
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def _prompts(options: Options) -> Sequence[str]:
    """The beginnings of sentences, with equally many tokens.

    CTranslate2 counts what a prompt has beyond the shortest of its batch as new tokens.
    """
    tokenizer = tokenizers.Tokenizer.from_pretrained(GPT2.name)
    starts = (" ".join(line.split()[:_PROMPT_WORDS]) for line in _test_set(options, "en"))
    return [start for start in starts if len(tokenizer.encode(start).ids) == _PROMPT_WORDS]
