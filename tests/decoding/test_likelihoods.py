"""Packed scoring with shared contexts, against each request alone and all of its logits."""

import jax
import numpy as np
import pytest
from flax import nnx

from meshlm import layers
from meshlm.decoding import likelihoods as module
from meshlm.decoding.decoder import Decoder
from meshlm.decoding.likelihoods import likelihoods
from meshlm.decoding.requests import Request, as_arrays, longest
from meshlm.mesh import NamedTensor, make_layout, named, where
from tests import tiny


class Shift(nnx.Module):
    """Reads the token before, whatever the mask says."""

    def __init__(self, d_model):
        pass

    def __call__(self, x, context):
        before = NamedTensor(jax.numpy.roll(x.array, 1, x.names.index("length")), x.names)
        return where(context.starts(), 0, before)


def causal(**options):
    return tiny.language_model(model={"start_id": None}, **options)


CASES = {
    "causal": (lambda: causal(positions="learned"), False, "batch:1"),
    "split": (lambda: causal(attention={"window": 5}, positions="relative"), False, "batch:2,model:2"),
    "own layer": (lambda: causal(layers=[Shift], num_layers=1), False, "batch:1"),
    "recurrent": (lambda: causal(layers=[layers.LSTM], positions="learned"), False, "batch:1"),
    "convolution": (lambda: causal(initial_sublayers=[layers.Convolution], num_layers=1), False, "batch:1"),
    "pointer": (
        lambda: tiny.language_model(model={"start_id": None, "pointer": layers.Pointer}, num_layers=1),
        False,
        "batch:2,model:2",
    ),
    "prefix": (lambda: tiny.language_model(model={"open_inputs": True}), True, "batch:1"),
    "loss on inputs": (lambda: tiny.language_model(model={"loss_on_inputs": True}), True, "batch:1"),
    "encoder": (lambda: tiny.encoder_decoder(positions="relative"), True, "batch:1"),
}


def questions(paired):
    """Contexts with one to four continuations each, in no order."""
    random, requests = np.random.default_rng(0), []
    for number in range(40):
        context = random.integers(30, size=random.integers(1, 30)).tolist()
        for _ in range(1 + number % 4):
            ids = random.integers(30, size=random.choice([1, 1, 1, 2, 9])).tolist()
            requests.append(Request(context, ids) if paired else Request(None, context + ids, len(context)))
    # One of these is the model's first choice.
    requests += [Request([3, 4], [x]) if paired else Request(None, [3, 4, x], 2) for x in range(30)]
    return [requests[i] for i in random.permutation(len(requests))]


def alone(model, requests):
    @jax.jit
    def run(model, features):
        found = model(features)
        logits = found.logits.transpose("batch", "length", "vocab").array
        return jax.nn.log_softmax(logits), found.labels.ids.array, found.labels.segment.array

    arrays = as_arrays(requests, len(requests), longest(requests))
    with tiny.one_device().active():
        rows = jax.device_get(run(model, {key: named(x, "batch", "length") for key, x in arrays.items()}))
    for request, scores, ids, segment in zip(requests, *rows, strict=True):
        places = np.flatnonzero(segment)[request.given - len(request.targets) :]
        yield scores[places, ids[places]].sum(), (scores[places].argmax(-1) == ids[places]).all()


@pytest.mark.parametrize(
    "case", ["causal", *(pytest.param(name, marks=pytest.mark.slow) for name in list(CASES)[1:])]
)
def test_each_request_scores_as_it_does_alone(case, monkeypatch):
    make, paired, mesh = CASES[case]
    monkeypatch.setattr(module, "_TOKENS_ON_CPU", 512)
    model, requests = make(), questions(paired)
    layout, weights = make_layout(mesh, "batch:batch,heads:model,vocab:model"), tiny.random_weights(model)
    decoder = Decoder(model, layout, 1)
    decoder.use(dict(weights))
    found = likelihoods(decoder.ready("model"), layout, requests)
    log_probability, greedy = zip(*alone(layers.with_weights(model, weights), requests), strict=True)
    np.testing.assert_allclose(found.log_probability, log_probability, rtol=1e-5, atol=1e-4)
    assert found.greedy.tolist() == list(greedy) and any(greedy)


def test_choices_read_their_context_once():
    context = list(range(20))
    requests = [Request(None, [*context, choice], 20) for choice in range(4)]
    assert [each.sizes for each in module._segments(causal(), requests)] == [{"targets": 19 + 4}]
