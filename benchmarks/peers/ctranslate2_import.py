"""Converts a Hugging Face model for CTranslate2. Takes its name, a new folder and a weight type."""

import json
import sys
from pathlib import Path

import ctranslate2
import transformers


def main() -> None:
    name, folder, weight_type = sys.argv[1:]
    converter = ctranslate2.converters.TransformersConverter(name, copy_files=["tokenizer.json"])
    converter.convert(folder, quantization=weight_type)
    paired = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    Path(folder, "kind.json").write_text(json.dumps({"paired": paired}))


if __name__ == "__main__":
    main()
