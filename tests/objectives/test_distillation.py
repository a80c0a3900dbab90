import types

import jax
import numpy as np
import pytest

from meshlm import layers
from meshlm.errors import UserError
from meshlm.mesh import make_layout
from meshlm.objectives import Distillation, Step
from meshlm.optimizers import SGD
from meshlm.training import Optimization, TrainStep
from tests import tiny

PAIRS = ("inputs", "targets")
SMALL = {"num_layers": 1}


def distillation(teacher, **options):
    return Distillation(teacher=types.SimpleNamespace(model=teacher), **options)


def outcome_of(student, teacher, arrays, **options):
    @jax.jit
    def run(weights, taught, batch):
        step = Step(np.int32(1), 4, layers.Randomness.seeded(0), taught)
        return distillation(teacher, **options)(layers.with_weights(student, weights), batch, step)

    return run(tiny.random_weights(student), tiny.random_weights(teacher, seed=1), tiny.features(arrays))


def log_softmax(x):
    x = x.astype(np.float64)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def divergences(student, teacher, arrays, temperature=1.0):
    """KL(teacher || student) at each position, over the vocabulary's 30 ids."""
    q, p = (tiny.logits_function(x, seed=seed)(arrays) for seed, x in enumerate((student, teacher)))
    p, q = log_softmax(p[..., :30] / temperature), log_softmax(q[..., :30] / temperature)
    return (np.exp(p) * (p - q)).sum(-1)


@pytest.mark.parametrize(
    ("make", "keys", "table"),
    [(tiny.language_model, ("targets",), {"divisor": 1}), (tiny.encoder_decoder, PAIRS, {"size": 37})],
)
def test_the_loss_is_numpys_whatever_rows_the_teachers_embedding_has(make, keys, table):
    student, teacher = make(**SMALL), make(**SMALL, dropout=0.5, embedding=table)
    arrays = tiny.packed_rows(3, 8, keys)
    outcome = outcome_of(student, teacher, arrays, temperature=2.0, soft_weight=lambda step, all: step / all)
    real = arrays["targets_segmentation"] > 0
    soft = 4 * divergences(student, teacher, arrays, 2.0)[real].mean()
    scores = log_softmax(tiny.logits_function(student)(arrays)[..., :30])
    hard = -np.take_along_axis(scores, arrays["targets"][..., None], -1)[real].mean()
    found = [outcome.metrics["soft_loss"].value(), outcome.metrics["hard_loss"].value(), outcome.loss()]
    np.testing.assert_allclose(found, [soft, hard, 0.25 * soft + 0.75 * hard], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "first_taught"), [({}, 0), ({"start_id": None}, 1), ({"open_inputs": True}, 3)]
)
def test_a_teacher_teaches_only_the_tokens_that_it_has_to_predict(options, first_taught):
    student = tiny.language_model(**SMALL, model={"loss_on_inputs": True})
    teacher = tiny.language_model(**SMALL, model=options)
    arrays = {"inputs": [[5, 6, 1]], "targets": [[7, 1]]}
    total = outcome_of(student, teacher, arrays).metrics["soft_loss"].total
    assert total == pytest.approx(divergences(student, teacher, arrays)[0, first_taught:].sum(), rel=1e-4)


def step_for(student, teacher, layout, **options):
    optimization = Optimization(optimizer=SGD(), learning_rate=1, objective=distillation(teacher), **options)
    return TrainStep(student, layout, optimization, total_steps=4)


def test_layout_and_microbatches_do_not_change_the_gradients():
    student = tiny.language_model(**SMALL, dropout=0.1)
    teacher = tiny.language_model(**SMALL, embedding={"divisor": 20})

    def gradients(layout, count):
        weights, taught = tiny.placed_weights(student, layout), tiny.placed_weights(teacher, layout, seed=1)
        step = step_for(student, teacher, layout, num_microbatches=count)
        step.teacher = taught
        return step.gradients(weights, layout.place(tiny.packed_rows(4, 8)), 0)

    sharded = make_layout("batch:2,model:4", parameter_layout_rules="d_model:batch")
    tiny.assert_trees_close(gradients(sharded, 2), gradients(tiny.one_device(), 1))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (tiny.encoder_decoder, "teacher is a Bitransformer and the student a Unitransformer"),
        (lambda: tiny.language_model(positions="learned"), "teacher cannot read these rows"),
        (lambda: tiny.language_model(attention={"num_heads": 3}), "teacher runs under the student's layout"),
    ],
)
def test_a_teacher_that_does_not_fit_is_named(teacher, message):
    layout = make_layout("model:2")
    batch = layout.place(tiny.packed_rows(1, 40, PAIRS))
    with pytest.raises(UserError, match=message):
        step_for(tiny.language_model(**SMALL), teacher(), layout).trace(batch)


@pytest.mark.parametrize("option", [{"temperature": 0}, {"soft_weight": 1.5}])
def test_options_out_of_range_are_refused(option):
    with pytest.raises(UserError, match=next(iter(option))):
        distillation(None, **option)
