"""The PyTorch side of benchmark.py, which runs it in a process of its own. Prints one speed."""

import argparse
import itertools
import time
from pathlib import Path

import torch
import transformers

from meshlm.data import Problem, Words

WARM_UP_STEPS = 5


def language_model(data_dir: str, steps: int, compile: bool) -> float:
    """Tokens a second for the model, optimizer and batches of gin/runs/benchmark_lm.gin."""
    problem = Problem(
        vocabulary=Words(),
        data_dir=data_dir,
        folder="ptb",
        train_file="ptb.train.txt",
        rows="stream",
        sequence_length=256,
    )
    vocabularies = problem.build_vocabularies()
    batches = problem.dataset("train", vocabularies).training_batches(16, seed=0).epoch(0)
    sizes = {"n_positions": 256, "n_embd": 256, "n_layer": 4, "n_head": 4, "n_inner": 1024}
    config = transformers.GPT2Config(
        vocab_size=vocabularies.targets.size,
        activation_function="relu",
        use_cache=False,
        bos_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    model = transformers.GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    forward = torch.compile(model) if compile else model
    for number, batch in enumerate(itertools.islice(batches, steps)):
        if number == WARM_UP_STEPS:
            started = time.perf_counter()
        ids = torch.from_numpy(batch["targets"]).long()
        forward(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return (steps - WARM_UP_STEPS) * ids.numel() / (time.perf_counter() - started)


def decode(name: str, prefix: str, source: str, output: str, beam: int, rows: int, new_tokens: int) -> float:
    """Lines a second, in batches sorted by length, from when the model is loaded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    started = time.perf_counter()
    lines = [prefix + line for line in Path(source).read_text(encoding="utf-8").splitlines()]
    lengths = [len(ids) for ids in tokenizer(lines).input_ids]
    order, outputs = sorted(range(len(lines)), key=lambda i: -lengths[i]), [""] * len(lines)
    options = {"num_beams": beam, "length_penalty": 0.6} if beam > 1 else {}
    for start in range(0, len(order), rows):
        chosen = order[start : start + rows]
        inputs = tokenizer([lines[i] for i in chosen], padding=True, return_tensors="pt")
        with torch.inference_mode():
            ids = model.generate(**inputs, max_new_tokens=new_tokens, **options)
        for index, text in zip(chosen, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True):
            outputs[index] = text
    Path(output).write_text("".join(text + "\n" for text in outputs), encoding="utf-8")
    return len(lines) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = parser.add_subparsers(required=True)
    lm = workloads.add_parser("lm")
    lm.add_argument("data_dir")
    lm.add_argument("steps", type=int)
    lm.add_argument("--compile", action="store_true")
    lm.set_defaults(workload=language_model)
    translation = workloads.add_parser("decode")
    for name in ("name", "prefix", "source", "output"):
        translation.add_argument(name)
    for name in ("beam", "rows", "new_tokens"):
        translation.add_argument(name, type=int)
    translation.set_defaults(workload=decode)
    arguments = vars(parser.parse_args())
    print(arguments.pop("workload")(**arguments))


if __name__ == "__main__":
    main()
