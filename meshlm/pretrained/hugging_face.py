"""Opens a Hugging Face model, by its folder or its name on the hub. It runs none of the model's code."""

import dataclasses
import glob
import re
from pathlib import Path

import numpy as np

from meshlm.data import Vocabulary
from meshlm.errors import UserError
from meshlm.pretrained import hub
from meshlm.pretrained.architecture import Architecture, Pretrained
from meshlm.pretrained.family import HEAD, Family
from meshlm.pretrained.gpt2 import GPT2
from meshlm.pretrained.llama import LLAMA
from meshlm.pretrained.options import Options
from meshlm.pretrained.t5 import T5
from meshlm.pretrained.tensor_files import FIRST_FILES, Safetensors, read_json, safetensors_files
from meshlm.pretrained.vocabulary_files import TOKENIZER_FILES, chosen_vocabulary, hugging_face_vocabulary
from meshlm.pretrained.weight_map import StoredWeights, Tensors

_FAMILIES = {"t5": T5, "gpt2": GPT2, "llama": LLAMA, "mistral": LLAMA}
_ROWS_COMPARED_AT_ONCE = 4096
_REFUSED = {
    "quantization_config": "models that are not quantized",
    "auto_map": "models that have no code of their own",
}

# What a config.json may hold that leaves the logits alone.
_HARMLESS = re.compile(
    # Records of how it was saved.
    r"_.*|.*_version|architectures|(torch_)?dtype|transformers\.js_config|is_llama_config|unsloth_\w+"
    r"|tokenizer_class|n_ctx|n_special|predict_special_tokens|max_sequence_length|\w+_token_id"
    # Training, and how transformers runs it.
    r"|initializer_\w+|\w+_pdrop|gradient_checkpointing|pretraining_tp|reorder_and_upcast_attn|use_cache"
    r"|output_\w+|return_dict\w*|torchscript|use_bfloat16|chunk_size_feed_forward|attn_implementation"
    # Heads for other tasks.
    r"|summary_\w+|classifier_dropout|id2label|label2id|num_labels|problem_type|finetuning_task"
    # Generation.
    r"|task_specific_params|prefix|do_sample|early_stopping|m(ax|in)_length|num_beam\w+|num_return_sequences"
    r"|temperature|top_[kp]|typical_p|\w+_penalty|\w*no_repeat_ngram_size|bad_words_ids|\w*suppress_tokens"
)


def open_hugging_face(source: str, vocabulary: str | Vocabulary | None = None) -> Pretrained:
    """Describes a model. From the hub, weights are fetched only once its config.json has passed.

    Args:
        vocabulary: a vocabulary, its file, or "ids", in place of the model's tokenizer.
    """
    folder = Path(source).expanduser()
    on_hub = not folder.is_dir()
    if on_hub:
        folder = hub.download(source, ["config.json"])
    if not (folder / "config.json").is_file():
        raise UserError(f"{source} has no config.json, so it is not a model of transformers. Check the name.")
    options = Options(read_json(folder / "config.json"), f"The config.json of {source}")
    family = options.choice("model_type", _FAMILIES, None)
    for name, supported in _REFUSED.items():
        if options.get(name) is not None:
            options.refuse(name, supported)
    architecture, length = family.read(options)
    options.require({"is_encoder_decoder": family is T5, "add_cross_attention": False, "pruned_heads": {}})
    options.refuse_unread(_HARMLESS)
    if on_hub:
        hub.download(source, [*FIRST_FILES, *TOKENIZER_FILES], beside=folder)
        if shards := [path.name for path in safetensors_files(folder, source) if not path.exists()]:
            hub.download(source, list(map(glob.escape, shards)), beside=folder)

    architecture, weights = _weights(family, architecture, Safetensors(folder, source), source)
    eos_ids = _eos_ids(options, family)
    if not isinstance(vocabulary, Vocabulary) and vocabulary != "ids":
        bos_id = options.get("bos_token_id", 1 if family is LLAMA else None)
        vocabulary, first_id = hugging_face_vocabulary(
            folder,
            source,
            vocabulary,
            rows=architecture.rows,
            eos_ids=eos_ids,
            bos_id=bos_id,
            is_t5=family is T5,
        )
        if family is not T5:
            architecture = dataclasses.replace(architecture, start_id=first_id)
        elif first_id is not None:
            raise UserError(
                f"The tokenizer of {source} puts the id {first_id} before every input and target, which "
                "meshlm does not do for an encoder-decoder. Import it with --vocabulary=ids, and give ids."
            )
    start_id = architecture.start_id
    if start_id is not None and (type(start_id) is not int or start_id not in range(architecture.rows)):
        options.refuse(
            "decoder_start_token_id" if family is T5 else "bos_token_id", f"an id below {architecture.rows}"
        )
    return Pretrained(
        family=family.name,
        architecture=architecture,
        vocabulary=chosen_vocabulary(vocabulary, architecture.rows, eos_id=eos_ids[0]),
        weights=weights,
        lengths=dict.fromkeys(("inputs", "targets") if family is T5 else ("targets",), length),
        separator=family is T5,
    )


def _eos_ids(options: Options, family: Family) -> list[int]:
    stated = options.get("eos_token_id")
    ids = [family.eos_id] if stated is None else stated if isinstance(stated, list) else [stated]
    if not ids or any(type(each) is not int for each in ids):
        options.refuse("eos_token_id", "an id or a list of ids")
    return ids


def _weights(
    family: Family, architecture: Architecture, tensors: Tensors, source: str
) -> tuple[Architecture, StoredWeights]:
    """As in transformers, the files have the last word on whether the head is tied to the embedding."""
    has_prefix = any(name.startswith(family.prefix) for name in tensors.shapes)

    def stored(name: str) -> str:
        return name if has_prefix else name.removeprefix(family.prefix)

    candidates = [*map(stored, family.tables), *[HEAD.name] * architecture.tied]
    table, *others = [name for name in candidates if name in tensors.shapes] or candidates[:1]
    copies = {name for name in others if _equal(tensors, table, name)}
    tied = architecture.tied and HEAD.name not in set(others) - copies
    entries = []
    for entry in family.entries(architecture):
        # An Embedding scales only tied logits, so T5's scale goes into a head of its own.
        scaled = entry == HEAD and architecture.scaling == "logits"
        name = table if entry.path == "embedding/table" else stored(entry.name)
        entries.append(
            dataclasses.replace(entry, name=name, factor=architecture.d_model**0.5 if scaled else 1)
        )
    unused = frozenset({*copies, *filter(family.unused.fullmatch, tensors.shapes)})
    weights = StoredWeights(source, tensors, entries, architecture.rows, unused)
    return dataclasses.replace(architecture, tied=tied), weights


def _equal(tensors: Tensors, first: str, second: str) -> bool:
    shape = tensors.shapes[first]
    if shape != tensors.shapes[second] or not shape:
        return False
    starts = range(0, shape[0], _ROWS_COMPARED_AT_ONCE)
    parts = ((slice(start, min(start + _ROWS_COMPARED_AT_ONCE, shape[0])),) for start in starts)
    return all(np.array_equal(tensors.read(first, part), tensors.read(second, part)) for part in parts)
