"""Llama and the models that share its architecture, as transformers stores them."""

import dataclasses
import re
from typing import Any

from meshlm.errors import UserError
from meshlm.pretrained.architecture import Architecture, Rotary, Stack
from meshlm.pretrained.family import ACTIVATIONS, HEAD, Family, activation_name
from meshlm.pretrained.options import Options
from meshlm.pretrained.weight_map import Entry, attention, block, feed_forward


def _read(options: Options) -> tuple[Architecture, int]:
    options.require({"partial_rotary_factor": 1, "rope_interleaved": False})
    is_mistral = options.get("model_type") == "mistral"
    if options.get("sliding_window", 4096 if is_mistral else None) is not None:
        options.refuse("sliding_window", "models that attend to the whole text, where it is null")
    d_model, num_heads = options.size("hidden_size", 4096), options.size("num_attention_heads", 32)
    length = options.size("max_position_embeddings", 131072 if is_mistral else 2048)
    stack = Stack(
        num_layers=options.size("num_hidden_layers", 32),
        num_heads=num_heads,
        num_memory_heads=options.size("num_key_value_heads", 8 if is_mistral else num_heads),
        d_kv=options.size("head_dim", d_model // num_heads),
        d_ff=options.size("intermediate_size", 14336 if is_mistral else 11008),
        activation=options.choice("hidden_act", ACTIVATIONS, "silu"),
        gated=True,
        positions=_read_rotary(options, length),
        epsilon=options.number("rms_norm_eps", 1e-6),
        scale_scores=True,
        attention_bias=options.flag("attention_bias", False),
        feed_forward_bias=options.flag("mlp_bias", False),
    )
    architecture = Architecture(
        d_model=d_model,
        decoder=stack,
        rows=options.size("vocab_size", 32000),
        tied=options.flag("tie_word_embeddings", False),
        scaling="none",
        start_id=None,
        dropout_rate=options.number("attention_dropout", 0.0),
    )
    return architecture, length


def _read_rotary(options: Options, length: int) -> Rotary:
    # Version 5 of transformers moved rope_theta and rope_scaling into rope_parameters.
    newer, older = options.get("rope_parameters"), options.get("rope_scaling")
    values = older or newer or {}
    if not isinstance(values, dict):
        options.refuse("rope_scaling" if older else "rope_parameters", "a JSON object")
    rope = Options(values, options.file)
    rope.require({"partial_rotary_factor": 1})
    kinds = {kind: kind for kind in ("default", "linear", "llama3")}
    kind = rope.choice("rope_type", kinds, rope.choice("type", kinds, "default"))
    rotary = Rotary(rope.number("rope_theta", options.number("rope_theta", 10000)))
    if kind != "default":
        rotary = dataclasses.replace(rotary, stretch=rope.number("factor", 1))
    if kind == "llama3":
        length = rope.size("original_max_position_embeddings", length)
        turns = (rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4))
        rotary = dataclasses.replace(rotary, original_length=length, turns=turns)
    rope.refuse_unread(re.compile(""))
    return rotary


def _write(architecture: Architecture, length: int) -> dict[str, Any]:
    stack, rotary = architecture.decoder, architecture.decoder.positions
    assert isinstance(rotary, Rotary)
    if architecture.d_model % stack.num_heads:
        raise UserError("its Llama needs a d_model that is a multiple of num_heads")
    scaling: dict[str, Any] | None = None
    if rotary.original_length is not None:
        length = max(length, round(rotary.original_length * rotary.stretch))
        scaling = {
            "rope_type": "llama3",
            "factor": rotary.stretch,
            "original_max_position_embeddings": rotary.original_length,
            "low_freq_factor": rotary.turns[0],
            "high_freq_factor": rotary.turns[1],
        }
    elif rotary.stretch != 1:
        scaling = {"rope_type": "linear", "factor": rotary.stretch}
    return {
        "hidden_size": architecture.d_model,
        "num_hidden_layers": stack.num_layers,
        "num_attention_heads": stack.num_heads,
        "num_key_value_heads": stack.num_memory_heads,
        "head_dim": stack.d_kv,
        "intermediate_size": stack.d_ff,
        "hidden_act": activation_name(stack),
        "rms_norm_eps": stack.epsilon,
        "attention_bias": stack.attention_bias,
        "mlp_bias": stack.feed_forward_bias,
        "attention_dropout": architecture.dropout_rate,
        "max_position_embeddings": length,
        "rope_theta": rotary.base,
        "rope_scaling": scaling,
    }


def _entries(architecture: Architecture) -> list[Entry]:
    prefix = "model.layers.{layer}"
    projections = [f"{prefix}.self_attn.{part}_proj.weight" for part in "qkvo"]
    hidden = [f"{prefix}.mlp.{part}_proj.weight" for part in ("gate", "up", "down")]
    norms = {
        block("decoder", "self_attention", "rms_norm"): f"{prefix}.input_layernorm",
        block("decoder", "feed_forward", "rms_norm"): f"{prefix}.post_attention_layernorm",
        "decoder/final/rms_norm": "model.norm",
    }
    return [
        Entry("embedding/table", "model.embed_tokens.weight", "vocab d_model"),
        *attention("decoder", "self_attention", projections, outputs_first=True),
        *feed_forward("decoder", hidden, outputs_first=True),
        *(Entry(f"{ours}/scale", f"{theirs}.weight", "d_model") for ours, theirs in norms.items()),
        HEAD,
    ]


LLAMA = Family(
    name="llama",
    model_class="LlamaForCausalLM",
    read=_read,
    write=_write,
    entries=_entries,
    eos_id=2,
    prefix="model.",
    tables=("model.embed_tokens.weight",),
    unused=re.compile(r".*\.rotary_emb\.inv_freq"),
)
