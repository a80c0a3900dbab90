"""T5 1.0, T5 1.1 and Flan-T5, as transformers stores them."""

import dataclasses
import re
from typing import Any

from meshlm.errors import UserError
from meshlm.pretrained.architecture import Architecture, Relative, Stack
from meshlm.pretrained.family import ACTIVATIONS, HEAD, Family, activation_name
from meshlm.pretrained.options import Options
from meshlm.pretrained.weight_map import Entry, attention, block, feed_forward


def _read(options: Options) -> tuple[Architecture, int]:
    options.require({"is_encoder_decoder": True, "is_decoder": False})
    projections = {"gated-" * gated + name: (name, gated) for name in ACTIVATIONS for gated in (False, True)}
    projections["gated-gelu"] = ("gelu_new", True)
    activation, gated = options.choice("feed_forward_proj", projections, "relu")
    num_heads = options.size("num_heads", 8)
    positions = Relative(
        options.size("relative_attention_num_buckets", 32),
        options.size("relative_attention_max_distance", 128),
        bidirectional=True,
    )
    encoder = Stack(
        num_layers=options.size("num_layers", 6),
        num_heads=num_heads,
        num_memory_heads=num_heads,
        d_kv=options.size("d_kv", 64),
        d_ff=options.size("d_ff", 2048),
        activation=options.choice("dense_act_fn", ACTIVATIONS, activation),
        gated=options.flag("is_gated_act", gated),
        positions=positions,
        epsilon=options.number("layer_norm_epsilon", 1e-6),
    )
    decoder = dataclasses.replace(
        encoder,
        num_layers=options.size("num_decoder_layers", encoder.num_layers),
        positions=dataclasses.replace(positions, bidirectional=False),
    )
    tied = options.flag("tie_word_embeddings", True)
    architecture = Architecture(
        d_model=options.size("d_model", 512),
        encoder=encoder,
        decoder=decoder,
        rows=options.size("vocab_size", 32128),
        tied=tied,
        # Since version 5, transformers saves every T5 as tied, and tells 1.1 from 1.0 by this option.
        scaling="logits" if options.flag("scale_decoder_outputs", tied) else "none",
        start_id=options.get("decoder_start_token_id") or 0,
        dropout_rate=options.number("dropout_rate", 0.1),
    )
    return architecture, options.size("n_positions", 512)


def _write(architecture: Architecture, length: int) -> dict[str, Any]:
    stack = architecture.encoder
    assert stack is not None
    if not isinstance(stack.positions, Relative):
        raise UserError("its one encoder-decoder is T5, whose stacks have RelativePositions")
    activation = activation_name(stack)
    projection = "gated-" * stack.gated + activation
    return {
        "is_encoder_decoder": True,
        "d_model": architecture.d_model,
        "num_layers": stack.num_layers,
        "num_decoder_layers": architecture.decoder.num_layers,
        "num_heads": stack.num_heads,
        "d_kv": stack.d_kv,
        "d_ff": stack.d_ff,
        "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
        "dense_act_fn": activation,
        "relative_attention_num_buckets": stack.positions.num_buckets,
        "relative_attention_max_distance": stack.positions.max_distance,
        "layer_norm_epsilon": stack.epsilon,
        "dropout_rate": architecture.dropout_rate,
        "decoder_start_token_id": architecture.start_id,
        "n_positions": length,
    }


def _entries(architecture: Architecture) -> list[Entry]:
    entries = [Entry("embedding/table", "shared.weight", "vocab d_model"), HEAD]
    for name, stack in architecture.stacks.items():
        bias = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        entries.append(Entry(f"{name}/positions/table", bias, "buckets heads"))
        entries.append(Entry(f"{name}/final/rms_norm/scale", f"{name}.final_layer_norm.weight", "d_model"))
        layers = {"self_attention": "SelfAttention"}
        layers |= {"cross_attention": "EncDecAttention"} if name == "decoder" else {}
        for number, (ours, theirs) in enumerate((layers | {"feed_forward": "DenseReluDense"}).items()):
            prefix = f"{name}.block.{{layer}}.layer.{number}"
            entries.append(
                Entry(block(name, ours, "rms_norm/scale"), f"{prefix}.layer_norm.weight", "d_model")
            )
            if ours == "feed_forward":
                parts = ("wi_0", "wi_1" if stack.gated else "wi", "wo")
                entries += feed_forward(
                    name, [f"{prefix}.{theirs}.{x}.weight" for x in parts], outputs_first=True
                )
            else:
                entries += attention(
                    name, ours, [f"{prefix}.{theirs}.{x}.weight" for x in "qkvo"], outputs_first=True
                )
    return entries


T5 = Family(
    name="t5",
    model_class="T5ForConditionalGeneration",
    read=_read,
    write=_write,
    entries=_entries,
    eos_id=1,
    tables=("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    unused=re.compile(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"),
)
