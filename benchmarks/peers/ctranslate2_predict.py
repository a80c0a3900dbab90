"""What `meshlm predict` does, with CTranslate2: a JSON line for each line of a file."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import tokenizers


def predict(flags: argparse.Namespace) -> float:
    """Returns the seconds from when the model was loaded."""
    # CTranslate2 imports these for its converters if they are installed, which takes seconds.
    sys.modules.update(dict.fromkeys(("torch", "transformers", "huggingface_hub")))  # type: ignore[arg-type]
    import ctranslate2

    paired = json.loads((flags.model_dir / "kind.json").read_text())["paired"]
    tokenizer = tokenizers.Tokenizer.from_file(str(flags.model_dir / "tokenizer.json"))
    model = (ctranslate2.Translator if paired else ctranslate2.Generator)(
        str(flags.model_dir),
        compute_type=flags.weight_type,
        inter_threads=flags.workers,
        intra_threads=flags.threads,
    )

    started = time.perf_counter()
    lines = [flags.prefix + line for line in flags.input_file.read_text(encoding="utf-8").splitlines()]
    tokens = [each.tokens for each in tokenizer.encode_batch(lines)]
    # Given more than a batch, it sorts the lines by length.
    shared = {"max_batch_size": flags.batch_size, "beam_size": flags.beam_size}
    shared["length_penalty"] = flags.length_penalty
    outputs: list[Any]
    if paired:
        found = model.translate_batch(tokens, **shared, max_decoding_length=flags.new_tokens)
        outputs = [[tokenizer.token_to_id(token) for token in each.hypotheses[0]] for each in found]
    else:
        found = model.generate_batch(
            tokens, **shared, max_length=flags.new_tokens, include_prompt_in_result=False
        )
        outputs = [each.sequences_ids[0] for each in found]
    with flags.output_file.open("w") as file:
        for ids, text in zip(outputs, tokenizer.decode_batch(outputs), strict=True):
            print(json.dumps({"output": text, "capped": len(ids) == flags.new_tokens}), file=file)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model_dir", "input_file", "output_file"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("beam_size", "new_tokens", "batch_size", "workers", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--length_penalty", type=float, required=True)
    parser.add_argument("--weight_type", required=True)
    parser.add_argument("--prefix", default="")
    print(json.dumps({"seconds": predict(parser.parse_args())}))


if __name__ == "__main__":
    main()
