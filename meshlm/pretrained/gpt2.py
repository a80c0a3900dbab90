"""GPT-2, as transformers stores it."""

import dataclasses
import re
from typing import Any

from meshlm.pretrained.architecture import Architecture, Learned, Stack
from meshlm.pretrained.family import ACTIVATIONS, HEAD, Family, activation_name
from meshlm.pretrained.options import Options
from meshlm.pretrained.weight_map import Entry, attention, block, feed_forward


def _read(options: Options) -> tuple[Architecture, int]:
    options.require({"add_cross_attention": False, "scale_attn_by_inverse_layer_idx": False})
    d_model, num_heads = options.size("n_embd", 768), options.size("n_head", 12)
    length = options.size("n_positions", 1024)
    stack = Stack(
        num_layers=options.size("n_layer", 12),
        num_heads=num_heads,
        num_memory_heads=num_heads,
        d_kv=d_model // num_heads,
        d_ff=options.size("n_inner", 4 * d_model),
        activation=options.choice("activation_function", ACTIVATIONS, "gelu_new"),
        gated=False,
        positions=Learned(length),
        norm="LayerNorm",
        epsilon=options.number("layer_norm_epsilon", 1e-5),
        scale_scores=options.flag("scale_attn_weights", True),
        attention_bias=True,
        feed_forward_bias=True,
    )
    architecture = Architecture(
        d_model=d_model,
        decoder=stack,
        rows=options.size("vocab_size", 50257),
        tied=options.flag("tie_word_embeddings", True),
        scaling="none",
        start_id=None,
        dropout_rate=options.number("resid_pdrop", 0.1),
    )
    return architecture, length


def _write(architecture: Architecture, length: int) -> dict[str, Any]:
    stack = architecture.decoder
    assert isinstance(stack.positions, Learned)
    return {
        "n_embd": architecture.d_model,
        "n_layer": stack.num_layers,
        "n_head": stack.num_heads,
        "n_inner": stack.d_ff,
        "n_positions": stack.positions.max_length,
        "activation_function": activation_name(stack),
        "layer_norm_epsilon": stack.epsilon,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), architecture.dropout_rate),
    }


def _entries(architecture: Architecture) -> list[Entry]:
    prefix = "transformer.h.{layer}"
    names = [f"{prefix}.attn.{part}.weight" for part in ("c_attn", "c_attn", "c_attn", "c_proj")]
    fused = {"query": (0, 3), "key": (1, 3), "value": (2, 3), "output": (0, 1)}
    entries = [
        dataclasses.replace(entry, part=fused[entry.path.split("/")[-2]])
        for entry in attention("decoder", "self_attention", names, outputs_first=False)
    ]
    names = [f"{prefix}.mlp.{part}.weight" for part in ("c_fc", "c_fc", "c_proj")]
    entries += feed_forward("decoder", names, outputs_first=False)
    for ours, theirs in {
        block("decoder", "self_attention", "layer_norm"): f"{prefix}.ln_1",
        block("decoder", "feed_forward", "layer_norm"): f"{prefix}.ln_2",
        "decoder/final/layer_norm": "transformer.ln_f",
    }.items():
        entries.append(Entry(f"{ours}/scale", f"{theirs}.weight", "d_model"))
        entries.append(Entry(f"{ours}/bias", f"{theirs}.bias", "d_model"))
    return [
        Entry("embedding/table", "transformer.wte.weight", "vocab d_model"),
        Entry("decoder/positions/table", "transformer.wpe.weight", "positions d_model"),
        *entries,
        HEAD,
    ]


GPT2 = Family(
    name="gpt2",
    model_class="GPT2LMHeadModel",
    read=_read,
    write=_write,
    entries=_entries,
    eos_id=50256,
    prefix="transformer.",
    tables=("transformer.wte.weight",),
    unused=re.compile(r".*\.attn\.(masked_)?bias"),
)
