"""The pointer and the convolution against NumPy, and the mixture's loss against that of its logits."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from meshlm import layers
from meshlm.errors import UserError
from meshlm.mesh import named
from tests import tiny

POINTER = {"pointer": functools.partial(layers.Pointer, d_kv=4)}
MODELS = {"context": tiny.language_model, "input": tiny.encoder_decoder}


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))


@pytest.mark.parametrize("copies", MODELS)
def test_a_prediction_is_the_mixture_of_the_softmax_and_what_was_read(copies):
    model = MODELS[copies](model=POINTER, num_layers=1)
    weights = tiny.random_weights(model)
    model = layers.with_weights(model, weights)
    batch = {"targets": [[7, 9, 7, 4, 1]]} | ({"inputs": [[5, 9, 5, 1]]} if copies == "input" else {})

    @jax.jit
    def run(features):
        found, memory = model(features), model.condition(features, None)[1]
        read = memory.states if memory else found.hidden
        return [
            x.array[0] for x in (found.logits, model.predict(found.hidden, None).logits, found.hidden, read)
        ]

    mixed, plain, hidden, read = map(np.asarray, run(tiny.features(batch)))
    query, key, sentinel, bias = (
        weights[f"pointer/{x}"].array for x in ("query/kernel", "key/kernel", "sentinel", "sentinel_bias")
    )
    keys = read @ key + np.pad(read @ query, [(1, 0), (0, 0)])[:-1]
    ids = batch["inputs"][0] if copies == "input" else [0, *batch["targets"][0][:-1]]
    for place, state in enumerate(hidden):
        seen = len(ids) if copies == "input" else place + 1
        *shares, rest = softmax(np.append(keys[:seen] @ (state @ query) / 2, state @ sentinel + bias))
        expected = rest * softmax(plain[place]) + np.bincount(ids[:seen], shares, plain.shape[1])
        np.testing.assert_allclose(np.exp(mixed[place]), expected, atol=1e-5)


@pytest.mark.parametrize("copies", MODELS)
def test_the_loss_its_gradients_and_the_accuracy_are_those_of_the_logits(copies):
    model = MODELS[copies](8, model=POINTER, num_layers=1, embedding={"tokens_at_once": 16})
    keys = ("inputs", "targets") if copies == "input" else ("targets",)
    batch = tiny.features({k: x % 8 if k in keys else x for k, x in tiny.packed_rows(8, 12, keys).items()})

    def fused(weights):
        found = layers.with_weights(model, weights)(batch)
        loss, scores = found.cross_entropy()
        return loss.total, (scores.correct * found.labels.weight).transpose("batch", "length").array

    def whole(weights):
        found = layers.with_weights(model, weights)(batch)
        logits, ids, weight = found.logits.array, found.labels.ids.array, found.labels.weight.array
        of_labels = (jax.nn.log_softmax(logits) * jax.nn.one_hot(ids, 8)).sum(-1)
        return -(of_labels * weight).sum(), (logits.argmax(-1) == ids) * weight

    weights = tiny.random_weights(model, scale=0.3)
    found, expected = (jax.jit(jax.value_and_grad(f, has_aux=True))(weights) for f in (fused, whole))
    tiny.assert_trees_close(found, expected, 1e-4)
    assert expected[0][1].sum() > 2


def test_a_pointer_needs_one_vocabulary():
    with pytest.raises(UserError, match="one vocabulary"):
        tiny.encoder_decoder(30, 45, model=POINTER)


def test_a_convolution_filters_each_example_alone():
    model = tiny.language_model(initial_sublayers=[layers.Convolution])
    weights = tiny.random_weights(model)
    model = layers.with_weights(model, weights)
    [layer] = (x for _, x in nnx.iter_modules(model) if isinstance(x, layers.Convolution))
    x, taps = np.random.default_rng(0).normal(size=(1, 9, 16)).astype(np.float32), layer.taps.read().array
    batch = tiny.features({"targets": [[5] * 9], "targets_segmentation": [[1] * 6 + [2] * 3]})
    context = model.context(model.condition(batch, None)[0], None)
    found = layer(named(x, "batch", "length", "d_model"), context).array[0]
    for part in (slice(6), slice(6, 9)):
        filtered = [np.convolve(a, b)[: len(a)] for a, b in zip(x[0, part].T, taps.T, strict=True)]
        np.testing.assert_allclose(found[part], x[0, part] + np.transpose(filtered), atol=1e-5)
