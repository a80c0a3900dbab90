"""The models of Mesh TensorFlow's `transformer` package, T5 among them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshlm.data import Vocabulary
from meshlm.data.vocabularies.vocabulary import IdVocabulary
from meshlm.errors import UserError
from meshlm.pretrained.architecture import Architecture, Learned, Pretrained, Relative, Stack
from meshlm.pretrained.options import Options
from meshlm.pretrained.vocabulary_files import T5_SENTINELS, chosen_vocabulary
from meshlm.pretrained.weight_map import Entry, StoredWeights, Tensors, attention, block, feed_forward

CONFIG_FILE = "operative_config.gin"

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "silu"}
_FEED_FORWARD: dict[Any, tuple[str, bool]] = {
    written: (ours, gated)
    for theirs, ours in _ACTIVATIONS.items()
    for written, gated in [(theirs, False), ((theirs,), False), ((theirs, "linear"), True)]
}
_FIXED: dict[str, Any] = {
    "Unitransformer.ensemble": None,
    "Unitransformer.sinusoid_positional_embedding": False,
    "SelfAttention.attention_func": None,
    "SelfAttention.attention_kwargs": {},
    "SelfAttention.combine_dims": True,
    "SelfAttention.fold_scaling_into_initializer": True,
    "SelfAttention.num_memory_heads": 0,
    "SelfAttention.shared_kv": False,
    "SelfAttention.use_hyperprompt": False,
    "EncDecAttention.relative_attention_type": None,
    "DenseReluDense.use_bias": False,
    "VocabEmbedding.scale_variable_like_classifier_weights": False,
    "get_vocab_embedding_cls.cls": "@VocabEmbedding",
    "make_bitransformer.bitransformer_cls": "@Bitransformer",
    "make_bitransformer.decoder_name": "decoder",
    "make_bitransformer.encoder_name": "encoder",
    "make_layer_stack.block_scope": True,
    "make_layer_stack.layer_stack_cls": "@LayerStack",
    "unit_scaling_convention.value": False,
}
_SUBLAYERS = {
    "LayerStack.sublayers_initial": ["@sublayer_dropout"],
    "LayerStack.sublayers_per_layer": [
        "@sublayer_rms_norm",
        "@sublayer_call_layer",
        "@sublayer_dropout",
        "@sublayer_residual",
    ],
    "LayerStack.sublayers_final": ["@sublayer_rms_norm", "@sublayer_dropout"],
}
# Whatever is bound outside the model's classes, and those of their options that only shape training.
_HARMLESS = re.compile(
    r"(?!(Unitransformer|Bitransformer|LayerStack|make_layer_stack|(Local)?SelfAttention|EncDecAttention"
    r"|DenseReluDense|VocabEmbedding)\.).*"
    r"|.*\.(\w*dropout_rate|label_smoothing|z_loss\w*|loss_\w+|recompute_grads|sublayers_\w+|hyperprompt_\w+"
    r"|keep_query_heads_dims|name|layout|mesh_shape)"
)
_OPTIMIZER_STATE = re.compile(r"global_step|.*(_slot_(m|v|vr|vc)|/adam_[mv]|_momentum_v)")


def open_mesh_tensorflow(
    folder: Path, bindings: Mapping[str, Any], tensors: Tensors, vocabulary: str | Vocabulary | None = None
) -> Pretrained:
    """Describes a Mesh TensorFlow model.

    Args:
        bindings: the operative config, with keys such as "encoder/SelfAttention.num_heads", macros filled
            in, and references as text such as "@SelfAttention".
        vocabulary: a vocabulary, its file, or "ids". By default, the one `.model` file in the folder.
    """
    top = _in_scope(bindings, "", folder)
    kinds = {kind: kind for kind in ("bitransformer", "lm", "delimited_lm")}
    kind = top.choice("run.model_type", kinds, "bitransformer")
    two_stacks = kind == "bitransformer"
    options = _in_scope(bindings, "decoder" if two_stacks else "", folder)
    shared = two_stacks and top.flag("Bitransformer.shared_embedding", True)
    open_inputs = options.flag("Unitransformer.input_full_attention", False)
    if two_stacks:
        options.require({"Unitransformer.input_full_attention": False})
    decoder = _stack(options, two_stacks, open_inputs)
    scopes = {"encoder": "encoder", "decoder": "decoder"} if two_stacks else {"decoder": "transformer"}
    table = f"{'shared' if shared else scopes['decoder']}/embedding"
    if len(tensors.shapes.get(table, ())) != 2:
        raise UserError(f"The checkpoint in {folder} has no {table}. Check that {CONFIG_FILE} is its own.")
    # Older configs give the rate to the stack, and newer ones to the sublayer.
    dropout_rate = options.number("LayerStack.dropout_rate", top.number("sublayer_dropout.dropout_rate", 0))
    architecture = Architecture(
        d_model=options.size("Unitransformer.d_model", 1024),
        encoder=_stack(_in_scope(bindings, "encoder", folder), False, True) if two_stacks else None,
        decoder=decoder,
        rows=tensors.shapes[table][0],
        tied=options.flag("Unitransformer.shared_embedding_and_softmax_weights", False),
        scaling="logits",
        shared_embedding=shared or not two_stacks,
        start_id=0,
        open_inputs=open_inputs,
        dropout_rate=dropout_rate,
    )
    entries = [
        Entry("embedding/table", table, "vocab d_model"),
        Entry("input_embedding/table", "encoder/embedding", "vocab d_model"),
        Entry("embedding/output/kernel", f"{scopes['decoder']}/logits/kernel", "d_model vocab"),
    ]
    for name, stack in architecture.stacks.items():
        entries += _stack_entries(name, scopes[name], stack, tensors)
    unused = frozenset(filter(_OPTIMIZER_STATE.fullmatch, tensors.shapes))
    divisor = options.size("Unitransformer.vocab_divisor", 128)
    return Pretrained(
        family="t5",
        architecture=architecture,
        vocabulary=_vocabulary(vocabulary, folder, architecture.rows, divisor),
        weights=StoredWeights(str(folder), tensors, entries, architecture.rows, unused),
        lengths=_lengths(top, architecture, paired=kind != "lm"),
    )


def _in_scope(bindings: Mapping[str, Any], scope: str, folder: Path) -> Options:
    values = {key: value for key, value in bindings.items() if "/" not in key}
    values |= {key.partition("/")[2]: value for key, value in bindings.items() if key.startswith(f"{scope}/")}
    return Options(values, str(folder / CONFIG_FILE))


def _stack(options: Options, attends_to_encoder: bool, bidirectional: bool) -> Stack:
    # Where it sees later tokens too, Mesh TensorFlow's local attention goes by blocks and not by distance.
    local = not bidirectional and "@LocalSelfAttention" in options.get("make_layer_stack.layers", ())
    attention = "LocalSelfAttention" if local else "SelfAttention"
    layers = [f"@{attention}", *["@EncDecAttention"] * attends_to_encoder, "@DenseReluDense"]
    options.require(_FIXED | {"make_layer_stack.layers": layers})
    # This option selects the older, fixed sublayers, and then the lists are ignored.
    if options.get("LayerStack.norm_epsilon") is None:
        options.require(_SUBLAYERS)
    activation, gated = options.choice("DenseReluDense.activation", _FEED_FORWARD, "relu")
    options.require({key.replace("SelfAttention", attention): value for key, value in _FIXED.items()})
    num_heads, d_kv = (
        options.size("SelfAttention.num_heads", 8),
        options.size("SelfAttention.key_value_size", 128),
    )
    if local:
        options.require({"SelfAttention.relative_attention_type": None})
        num_heads, d_kv = (
            options.size(f"{attention}.num_heads", 8),
            options.size(f"{attention}.key_value_size", 128),
        )
    stack = Stack(
        num_layers=options.size("make_layer_stack.num_layers", 6),
        num_heads=num_heads,
        num_memory_heads=num_heads,
        d_kv=d_kv,
        window=options.size("LocalSelfAttention.radius", 128) if local else None,
        d_ff=options.size("DenseReluDense.hidden_size", 4096),
        activation=activation,
        gated=gated,
        positions=_positions(options, bidirectional),
        epsilon=options.number("sublayer_rms_norm.epsilon", options.number("LayerStack.norm_epsilon", 1e-6)),
    )
    of_whole_model = (
        "d_model",
        "vocab_divisor",
        "input_full_attention",
        "shared_embedding_and_softmax_weights",
    )
    for name in ("Bitransformer.shared_embedding", *(f"Unitransformer.{each}" for each in of_whole_model)):
        options.get(name)
    options.refuse_unread(_HARMLESS)
    return stack


def _positions(options: Options, bidirectional: bool) -> Learned | Relative | None:
    max_length = options.size("Unitransformer.max_length", 512)
    num_buckets = options.size("SelfAttention.relative_attention_num_buckets", 32)
    relative = options.choice(
        "SelfAttention.relative_attention_type", {None: False, "bias_shared": True}, None
    )
    if not options.flag("Unitransformer.positional_embedding", True):
        return Relative(num_buckets, 128, bidirectional) if relative else None
    if relative:
        options.refuse("Unitransformer.positional_embedding", "False together with a relative bias")
    return Learned(max_length)


def _stack_entries(name: str, scope: str, stack: Stack, tensors: Tensors) -> list[Entry]:
    older = f"{scope}/final_layer_norm/scale" in tensors.shapes
    norm, final_norm = ("layer_norm", "final_layer_norm") if older else ("rms_norm", "rms_norm")
    entries = [Entry(f"{name}/final/rms_norm/scale", f"{scope}/{final_norm}/scale", "d_model")]
    if isinstance(stack.positions, Learned):
        owner = "shared" if "shared/positional_embedding" in tensors.shapes else scope
        entries.append(Entry(f"{name}/positions/table", f"{owner}/positional_embedding", "positions d_model"))
    else:
        table = f"{scope}/block_000/layer_000/SelfAttention/relative_attention_bias"
        entries.append(Entry(f"{name}/positions/table", table, "heads buckets"))
    layers = {"self_attention": "LocalSelfAttention" if stack.window else "SelfAttention"}
    layers |= {"cross_attention": "EncDecAttention"} if scope == "decoder" else {}
    for number, (ours, theirs) in enumerate((layers | {"feed_forward": "DenseReluDense"}).items()):
        prefix = f"{scope}/block_{{layer:03}}/layer_{number:03}"
        entries.append(Entry(block(name, ours, "rms_norm/scale"), f"{prefix}/{norm}/scale", "d_model"))
        if ours == "feed_forward":
            parts = ("wi_0", "wi_1" if stack.gated else "wi", "wo")
            entries += feed_forward(
                name, [f"{prefix}/{theirs}/{x}/kernel" for x in parts], outputs_first=False
            )
        else:
            entries += attention(name, ours, [f"{prefix}/{theirs}/{x}" for x in "qkvo"], outputs_first=False)
    return entries


def _vocabulary(choice: str | Vocabulary | None, folder: Path, rows: int, divisor: int) -> Vocabulary:
    if choice is None:
        files = sorted(folder.glob("*.model"))
        if len(files) != 1:
            raise UserError(
                f"A Mesh TensorFlow checkpoint holds no vocabulary, and {folder} has no single .model file "
                "to serve as one. Give `meshlm import` --vocabulary=FILE or --vocabulary=ids. With "
                "init_checkpoint, set Problem.vocabulary to @SentencePiece() with SentencePiece.file, or to "
                "@Ids() with Ids.size. For a teacher, set Teacher.vocabulary to FILE or 'ids'."
            )
        choice = str(files[0])
    vocabulary = chosen_vocabulary(choice, rows, eos_id=1, sentinels=T5_SENTINELS)
    if not isinstance(vocabulary, IdVocabulary) and rows - vocabulary.size >= divisor + T5_SENTINELS:
        raise UserError(
            f"The vocabulary has {vocabulary.size:,} ids, too few to round up to the {rows:,} rows of the "
            f"embedding in {folder}. Give the one that the model was trained with."
        )
    return vocabulary


def _lengths(options: Options, architecture: Architecture, *, paired: bool) -> dict[str, int]:
    keys = ("inputs", "targets") if paired else ("targets",)
    stated = options.get("run.sequence_length")
    each = Options(stated if isinstance(stated, dict) else dict.fromkeys(keys, stated), options.file)
    lengths = {}
    for key in keys:
        stack = architecture.encoder if key == "inputs" and architecture.encoder else architecture.decoder
        if isinstance(stack.positions, Learned):
            # With one stack, inputs and targets share the positions.
            room = stack.positions.max_length // (1 if architecture.encoder else len(keys))
            lengths[key] = min(each.size(key, room), room)
        else:
            lengths[key] = max(each.size(key, 512), 512)
    return lengths
