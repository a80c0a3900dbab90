"""Reads the architecture off a built model, so that it does not matter which gin files made it."""

import dataclasses
from typing import Any

from meshlm import layers
from meshlm.errors import UserError
from meshlm.models import Bitransformer, Model, Unitransformer
from meshlm.pretrained.architecture import Architecture, Learned, Relative, Rotary, Stack
from meshlm.pretrained.family import ACTIVATIONS

_POSITIONS: dict[type, Any] = {
    layers.LearnedPositions: Learned,
    layers.RelativePositions: Relative,
    layers.RotaryPositions: Rotary,
}
_RESIDUAL = "residual"


def architecture_of(model: Model) -> Architecture:
    """Raises `UserError` with the reason if no `Architecture` describes the model.

    Classes are compared exactly, since a subclass may compute anything.
    """
    _require(model, Unitransformer, Bitransformer)
    _require(model.embedding, layers.Embedding)
    if model.attributes is not None:
        raise UserError("it has an attribute embedding, where control codes alone would do")
    _refuse_options(model.embedding, d_embedding="projection", use_bias="bias", logit_cap="logit_cap")
    two_stacks = isinstance(model, Bitransformer)
    attention = getattr(model.decoder.blocks, "self_attention", None)
    return Architecture(
        d_model=model.embedding.d_model,
        encoder=_stack(model.encoder, attends_to_encoder=False) if isinstance(model, Bitransformer) else None,
        decoder=_stack(model.decoder, attends_to_encoder=two_stacks),
        rows=model.embedding.size,
        tied=model.embedding.output is None,
        scaling=model.embedding.scaling,
        shared_embedding=getattr(model, "input_embedding", None) is None,
        start_id=model.start_id,
        open_inputs=model.open_inputs,
        dropout_rate=attention.layer.dropout_rate if attention else 0.0,
    )


def _stack(stack: layers.LayerStack, *, attends_to_encoder: bool) -> Stack:
    _require(stack, layers.LayerStack)
    _refuse_options(stack, share_weights="share_weights")
    if stack.period > 1:
        raise UserError("its blocks have different layers")
    chains = _steps(stack.blocks)
    inner = [chain.layer for chain in chains]
    wanted = [layers.SelfAttention, *[layers.CrossAttention] * attends_to_encoder, layers.FeedForward]
    if [type(layer) for layer in inner] != wanted:
        raise UserError(f"a block has the layers {_names(inner)}, not {_names(wanted)}")
    norms = []
    for chain in chains:
        steps = _steps(chain)
        if len(steps) != 3 or steps[1] is not chain.layer or steps[2] != _RESIDUAL:
            raise UserError(f"the sublayers are {_names(steps)}, not a norm, the layer and the residual")
        norms.append(steps[0])
    initial, final = _steps(stack.initial), _steps(stack.final)
    if initial or len(final) != 1:
        raise UserError(
            f"a stack begins with {_names(initial)} and ends with {_names(final)}, not [] and a norm"
        )
    norms += final
    for norm in norms:
        _require(norm, layers.RMSNorm, layers.LayerNorm)
    *attentions, feed_forward = inner
    if feed_forward.activation not in ACTIVATIONS.values():
        raise UserError(f"it has FeedForward.activation = {feed_forward.activation!r}")
    norm, epsilon = _only({(type(each).__name__, each.epsilon) for each in norms}, "the norms of a stack")
    num_heads, num_memory_heads, d_kv, scale_scores, attention_bias = _only(
        set(map(_attention, attentions)), "the options of SelfAttention and CrossAttention"
    )
    return Stack(
        num_layers=stack.num_layers,
        num_heads=num_heads,
        num_memory_heads=num_memory_heads,
        d_kv=d_kv,
        d_ff=feed_forward.hidden.kernel.get_value().shape["d_ff"],
        activation=feed_forward.activation,
        gated=feed_forward.gate is not None,
        positions=_positions(stack.positions),
        norm=norm,
        epsilon=epsilon,
        scale_scores=scale_scores,
        attention_bias=attention_bias,
        feed_forward_bias=feed_forward.hidden.bias is not None,
    )


def _attention(layer: layers.SelfAttention) -> tuple[int, int, int, bool, bool]:
    _refuse_options(
        layer, window="window", score_cap="score_cap", query_key_norm="query_norm", talking_heads="mix_scores"
    )
    d_kv, d_value = (each.kernel.get_value().shape["d_kv"] for each in (layer.key, layer.value))
    if d_kv != d_value:
        raise UserError(f"d_value ({d_value}) is not d_kv ({d_kv})")
    num_memory_heads = layer.num_heads // layer.group_size
    return layer.num_heads, num_memory_heads, d_kv, layer.scale_scores, layer.query.bias is not None


def _positions(positions: layers.Positions) -> Learned | Relative | Rotary:
    _require(positions, *_POSITIONS)
    kind = _POSITIONS[type(positions)]
    return kind(**{field.name: getattr(positions, field.name) for field in dataclasses.fields(kind)})


def _steps(chain: Any) -> list[Any]:
    """What a chain applies outside training."""
    steps = (getattr(chain, name) for name in chain.order)
    return [_RESIDUAL if step is None else step for step in steps if type(step) is not layers.Dropout]


def _require(part: object, *classes: type) -> None:
    if type(part) not in classes:
        raise UserError(
            f"it has {type(part).__name__} in place of {' or '.join(x.__name__ for x in classes)}"
        )


def _refuse_options(part: object, **attributes: str) -> None:
    """Each keyword is an option, and its value the attribute that is None or False without it."""
    for option, attribute in attributes.items():
        if (value := getattr(part, attribute)) is not None and value is not False:
            raise UserError(f"it has {type(part).__name__}.{option}")


def _only(values: set[Any], subject: str) -> Any:
    if len(values) > 1:
        raise UserError(f"{subject} are not all the same")
    return values.pop()


def _names(parts: list[Any]) -> str:
    names = (x if isinstance(x, str) else (x if isinstance(x, type) else type(x)).__name__ for x in parts)
    return f"[{', '.join(names)}]"
