import jax
import numpy as np
import optax
import pytest

from meshlm import optimizers
from meshlm.errors import UserError
from meshlm.mesh import named
from tests import tiny

SCHEDULES = {
    "constant": lambda value=1.0: optimizers.Product([value]),
    "constant_learning_rate": lambda learning_rate: optimizers.Product([learning_rate]),
    "linear_warmup": optimizers.LinearWarmup,
    "linear_decay": optimizers.LinearDecay,
    "truncated_rsqrt": optimizers.TruncatedRsqrt,
    "learning_rate_schedule_noam": optimizers.Noam,
    "linear_decay_learning_rate": lambda initial_lr=0.1, offset=0: optimizers.Product(
        [initial_lr, optimizers.LinearDecay(1)], offset=offset
    ),
    "slanted_triangular": lambda max_learning_rate=0.01, start_step=0, **rest: optimizers.SlantedTriangular(
        maximum=max_learning_rate, delay=start_step, **rest
    ),
    "product_learning_rate": lambda factors, offset=0: optimizers.Product(
        [schedule(each) for each in factors], offset=offset
    ),
}


def schedule(case):
    return SCHEDULES[case["schedule"]](**case["kwargs"]) if isinstance(case, dict) else case


@pytest.mark.parametrize("case", tiny.reference("schedules")["cases"], ids=lambda case: case["schedule"])
def test_schedules_agree_with_mesh_tensorflow_but_are_never_negative(case):
    values = [schedule(case)(np.int32(step), case["total_train_steps"]) for step in case["steps"]]
    np.testing.assert_allclose(values, np.maximum(case["values"], 0), rtol=1e-4, atol=1e-9)


def test_the_cosine_is_optaxs():
    steps = np.arange(0, 120, 7)
    np.testing.assert_allclose(
        optimizers.CosineDecay(0.1)(steps, 100), optax.cosine_decay_schedule(1.0, 100, 0.1)(steps), atol=1e-6
    )


def history(transformation, weights, gradients):
    @jax.jit
    def update(weights, state, gradient):
        updates, state = transformation.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    state, results = transformation.init(weights), []
    for gradient in gradients:
        weights, state = update(weights, state, gradient)
        results.append(weights)
    return results, state


@pytest.mark.parametrize(("name", "facts"), tiny.reference("adafactor")["variables"].items())
def test_adafactor_agrees_with_mesh_tensorflow(name, facts):
    values = np.load(tiny.REFERENCE / "adafactor.npz")

    def tree(array):
        return {"x": named(array, *"abc"[: array.ndim])}

    steps, state = history(
        optimizers.Adafactor()(0.01), tree(values[f"{name}/init"]), map(tree, values[f"{name}/grads"])
    )
    for step in facts["stored_steps"]:
        np.testing.assert_allclose(
            steps[step - 1]["x"].array, values[f"{name}/after_{step}"], rtol=1e-4, atol=1e-7
        )
    for slot in facts["slots"]:
        ours = state.moments["x"][{"slot_v": "whole", "slot_vr": "row", "slot_vc": "column"}[slot]]
        np.testing.assert_allclose(ours.array, values[f"{name}/{slot}"], rtol=1e-4)


def test_adafactor_treats_stacked_attention_weights_as_one_matrix_a_layer():
    generator = np.random.default_rng(0)
    first, *gradients = (
        generator.normal(size=(4, 2, 128, 4, 40)) * np.array([1, 50])[:, None, None, None]
    ).astype("f")
    first, *gradients = ({"q": named(x, "layers", "d_model", "heads", "d_kv")} for x in [first, *gradients])

    def matrices(tree):
        return list(tree["q"].array.reshape(2, 128, 160))

    ours, state = history(optimizers.Adafactor()(0.01), first, gradients)
    theirs, _ = history(optax.adafactor(0.01), matrices(first), map(matrices, gradients))
    tiny.assert_trees_close(matrices(ours[-1]), theirs[-1])
    assert sum(x.size for x in jax.tree.leaves(state.moments)) == 2 * (128 + 160)


def test_adamw_decays_matrices_only():
    shapes = {
        "a/kernel": ("layers", "d_model", "d_ff"),
        "a/scale": ("layers", "d_model"),
        "a/bias": ("heads", "d_kv"),
    }
    weights = {path: named(np.ones([2] * len(names), "f"), *names) for path, names in shapes.items()}
    (after,), _ = history(
        optimizers.AdamW(weight_decay=0.5)(0.5), weights, [jax.tree.map(np.zeros_like, weights)]
    )
    assert {path: x.array.max() for path, x in after.items()} == {"a/kernel": 0.75, "a/scale": 1, "a/bias": 1}


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [(optimizers.SGD(), -0.8), (optimizers.SGD(momentum=0.5), -1.0), (optimizers.Adam(), -0.2)],
)
def test_two_steps_on_a_constant_gradient(optimizer, expected):
    steps, _ = history(optimizer(0.1), {"x": named([0.0], "a")}, [{"x": named([4.0], "a")}] * 2)
    assert steps[-1]["x"].array[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (optimizers.AdamW, "beta2", 1.0),
        (optimizers.Adafactor, "clipping_threshold", 0.0),
        (optimizers.LinearWarmup, "steps_or_fraction", -100),
        (optimizers.LinearDecay, "steps_or_fraction", -0.1),
        (optimizers.Noam, "warmup_steps", 0),
    ],
)
def test_an_option_out_of_range_is_refused_at_once(kind, name, value):
    with pytest.raises(UserError, match=f"{name} must be"):
        kind(**{name: value})
