import itertools
import json
import logging

import jax
import numpy as np
import optax
import pytest

from meshlm.data import Bytes, Ids, Problem, SpanCorruption
from meshlm.errors import UserError
from meshlm.evaluation import Evaluator
from meshlm.mesh import chips
from meshlm.optimizers import SGD, AdamW
from meshlm.training import (
    Callback,
    CancelBatch,
    CancelEpoch,
    CancelFit,
    CancelTraining,
    CancelValidation,
    CheckpointStore,
    Diverged,
    Loop,
    Optimization,
    Timetable,
    TrainState,
    TrainStep,
)
from meshlm.training.callbacks import Checkpoints, EarlyStopping, MetricsFile, ProgressBar, TensorBoard
from meshlm.training.progress import Averages
from tests import tiny

EVENTS = [name.removeprefix("on_") for name in vars(Callback) if name.startswith("on_")]


@pytest.fixture(scope="module")
def make_loop(tmp_path_factory):
    """Loops with two training batches an epoch and one validation batch, which share their compiled step."""
    folder = tmp_path_factory.mktemp("data")
    (folder / "train").write_text("2 3\n4 5 6\n7\n8 9 2\n")
    (folder / "validation").write_text("2 3\n")
    files = {f"{split}_file": str(folder / split) for split in ("train", "validation")}
    problem = Problem(vocabulary=Ids(30), rows="padded", sequence_length=4, **files)
    vocabularies, model, layout = (
        problem.build_vocabularies(),
        tiny.language_model(num_layers=1),
        tiny.one_device(),
    )
    batches = problem.dataset("train", vocabularies).training_batches(2, 0)
    evaluator = Evaluator(model, layout, problem.dataset("validation", vocabularies), 2)
    step = TrainStep(model, layout, Optimization(optimizer=SGD(), learning_rate=0.1), total_steps=0)

    def make(*callbacks, store=None, **options):
        timetable = Timetable(**options)
        step.total_steps = timetable.total_steps(batches.count)
        state, progress = step.start_from(tiny.placed_weights(model, layout)), None
        if store and (restored := store.restore_latest(step.abstract_state._asdict())):
            state, progress = state._replace(**restored[0]), restored[1].progress
        return Loop(
            step, state, batches, timetable, evaluator=evaluator, callbacks=callbacks, progress=progress
        )

    return make


def test_mfu_is_logged_only_for_a_known_chip(make_loop, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "meshlm")

    def logged():
        seen = []
        loop = make_loop(on(batch_end=lambda loop: seen.append(loop.metrics)), train_steps=1, log_period=1)
        loop.fit()
        return seen[0]

    assert "mfu" not in logged()
    monkeypatch.setitem(chips._GPU_FLOPS, "cpu", 1e6)
    metrics = logged()
    # For each of 8 tokens: projections, half of the pairs, the feed-forward layer and the logits.
    flops = 6 * 8 * (4 * 16 * 32 + 4 * 32 + 2 * 16 * 32 + 16 * 32)
    assert metrics["mfu"] == pytest.approx(flops / 1e6 / metrics["step_seconds"])
    assert all(part in caplog.text for part in ("2 for each multiply-add", "self-attention is halved"))


def on(**handlers):
    """A callback from functions of the loop."""
    methods = {
        f"on_{event}": lambda _, loop, handler=handler: handler(loop) for event, handler in handlers.items()
    }
    return type("Made", (Callback,), methods)()


def recorder():
    seen = []
    return seen, on(**{event: lambda _, event=event: seen.append(event) for event in EVENTS})


def raising(event, cancel, occurrence=1):
    count = itertools.count(1)

    def handler(loop):
        if next(count) == occurrence:
            raise cancel

    return on(**{event: handler})


BATCH = ["batch_start", "update_start", "batch_end"]
VALIDATION = ["validation_start", "batch_start", "inference_prediction_end", "batch_end", "validation_end"]
OPENING = ["epoch_start", "training_start"]
EPOCH = [*OPENING, *BATCH, *BATCH, "training_end", *VALIDATION, "epoch_end"]


def test_the_twelve_events_come_in_order(make_loop):
    seen, callback = recorder()
    make_loop(callback, epochs=2).fit()
    assert seen == ["fit_start", *EPOCH, *EPOCH, "fit_end"]
    assert len(set(seen)) == 12


@pytest.mark.parametrize(
    ("event", "cancel", "expected"),
    [
        ("batch_start", CancelBatch, [*OPENING, "batch_start", "batch_end", *EPOCH[5:], *EPOCH]),
        (
            "update_start",
            CancelTraining,
            [*OPENING, *BATCH, "training_end", *VALIDATION, "epoch_end", *EPOCH],
        ),
        ("inference_prediction_end", CancelValidation, [*EPOCH, *EPOCH]),
        ("validation_start", CancelValidation, [*EPOCH[:10], "validation_end", "epoch_end", *EPOCH]),
        ("batch_end", CancelEpoch, [*OPENING, *BATCH, "training_end", "epoch_end", *EPOCH]),
        ("epoch_start", CancelEpoch, ["epoch_start", "epoch_end", *EPOCH]),
        ("update_start", CancelFit, [*OPENING, *BATCH, "training_end", "epoch_end"]),
        ("fit_start", CancelFit, []),
    ],
)
def test_each_cancellation_skips_its_part_and_still_ends_it(make_loop, event, cancel, expected):
    seen, callback = recorder()
    make_loop(raising(event, cancel), callback, epochs=2).fit()
    assert seen == ["fit_start", *expected, "fit_end"]


def test_cancelling_what_is_not_happening_is_an_error(make_loop):
    with pytest.raises(UserError, match="CancelValidation when there was none"):
        make_loop(raising("training_start", CancelValidation), epochs=1).fit()


def test_a_callback_sees_where_the_loop_stands(make_loop):
    seen = []

    def look(loop):
        tokens = int((loop.batch["targets_segmentation"] > 0).sum().array)
        assert tokens == (loop.output.weight.sum() if loop.validating else loop.output.tokens)
        assert 0 < loop.loss < 20
        seen.append((loop.validating, loop.epoch_index, loop.epoch_count, loop.batch_index, loop.batch_count))

    make_loop(on(batch_end=look), epochs=2).fit()
    assert seen == [
        (v, epoch, 2, i, n) for epoch in (0, 1) for v, i, n in [(False, 0, 2), (False, 1, 2), (True, 0, 1)]
    ]


@pytest.mark.parametrize("how", ["zeroed", "cancelled"])
def test_a_callback_can_change_or_drop_the_gradients(make_loop, how):
    def intervene(loop):
        assert optax.tree.norm(loop.gradients) > 0
        if how == "cancelled":
            raise CancelBatch
        loop.gradients = optax.tree.zeros_like(loop.gradients)

    loop = make_loop(on(update_start=intervene), train_steps=3)
    tiny.assert_trees_close(loop.fit().weights, tiny.random_weights(loop.step.model), tolerance=0)
    assert loop.progress.step == 3


def test_the_step_in_two_halves_trains_as_the_fused_one(make_loop):
    halves, fused = (make_loop(*callbacks, train_steps=3).fit() for callbacks in ([on(update_start=id)], []))
    tiny.assert_trees_close(halves.weights, fused.weights)


def test_gradients_of_a_fused_step_are_refused_with_the_fix(make_loop):
    with pytest.raises(UserError, match="needs_gradients"):
        make_loop(on(batch_end=lambda loop: loop.gradients), train_steps=1).fit()


def test_callbacks_given_to_fit_last_for_that_call(make_loop):
    seen, callback = recorder()
    loop = make_loop(train_steps=4)
    loop.fit([callback, raising("batch_end", CancelFit)])
    events = len(seen)
    loop.fit()
    assert (loop.progress.step, len(seen)) == (4, events)


def test_a_fit_that_is_cancelled_inside_an_epoch_goes_on_from_the_same_batch(make_loop):
    loop = make_loop(train_steps=4)
    loop.fit([raising("batch_end", CancelFit)])
    tiny.assert_trees_close(loop.fit().weights, make_loop(train_steps=4).fit().weights, tolerance=0)


def test_shipped_callbacks_keep_the_step_fused_and_wait_for_it_only_to_log(make_loop, tmp_path, monkeypatch):
    shipped = [
        ProgressBar(),
        MetricsFile(tmp_path),
        TensorBoard(tmp_path),
        Checkpoints(CheckpointStore(tmp_path / "c"), period=99),
    ]
    loop = make_loop(*shipped, train_steps=9, log_period=4, eval_period=99)
    reads, read = set(), Averages.settle
    monkeypatch.setattr(Averages, "settle", lambda self: (reads.add(loop.progress.step), read(self)))
    monkeypatch.setattr(loop.step, "gradients", None)
    monkeypatch.setattr(Loop, "loss", property(lambda _: pytest.fail("a callback read the loss")))
    loop.fit()
    assert reads == {4, 8, 9}


def metrics_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_log_is_the_mean_over_tokens_since_the_last_and_the_last_step_is_logged_and_validated(
    make_loop, tmp_path
):
    terms = []
    watch = on(
        batch_end=lambda loop: (
            loop.validating or terms.append(jax.device_get(loop.output.losses["likelihood"]))
        )
    )
    make_loop(watch, MetricsFile(tmp_path), train_steps=5, log_period=3, eval_period=4).fit()
    lines = metrics_in(tmp_path)
    assert [(x["step"], x["split"]) for x in lines] == [
        (3, "train"),
        (4, "validation"),
        (5, "train"),
        (5, "validation"),
    ]
    assert lines[0]["loss"] == pytest.approx(
        sum(x.total for x in terms[:3]) / sum(x.weight for x in terms[:3])
    )
    assert lines[0]["perplexity"] == pytest.approx(np.exp(lines[0]["loss"]))
    assert lines[0]["tokens_per_second"] * lines[0]["step_seconds"] * 3 == pytest.approx(
        sum(x.weight for x in terms[:3])
    )


def test_tensorboard_gets_the_same_numbers(make_loop, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    make_loop(MetricsFile(tmp_path), TensorBoard(tmp_path), epochs=1).fit()
    data, scalars = next((tmp_path / "tensorboard").iterdir()).read_bytes(), {}
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    for line, name in itertools.product(metrics_in(tmp_path), ("loss", "perplexity", "accuracy")):
        assert scalars[line["step"], f"{line['split']}/{name}"] == pytest.approx(line[name])


def test_validation_does_not_change_the_weights(make_loop):
    silent = make_loop(train_steps=4)
    silent.evaluator = None
    tiny.assert_trees_close(
        silent.fit().weights, make_loop(train_steps=4, eval_period=1).fit().weights, tolerance=0
    )


def scripted_losses(*losses):
    def replace(loop):
        loop.metrics["loss"] = losses[loop.progress.step - 1]

    return on(validation_end=replace)


def test_the_latest_few_and_the_best_checkpoints_are_kept(make_loop, tmp_path):
    store = CheckpointStore(tmp_path)
    make_loop(
        scripted_losses(5, 4, 2, 3, 3, 6, 6),
        Checkpoints(store, period=2, keep=2),
        train_steps=7,
        eval_period=1,
    ).fit()
    assert (store.steps(), store.best_step()) == ([3, 6, 7], 3)


def test_a_validation_that_fails_costs_no_training_and_is_run_again(make_loop, tmp_path):
    store = CheckpointStore(tmp_path)
    with pytest.raises(MemoryError):
        failing = raising("validation_start", MemoryError)
        make_loop(failing, Checkpoints(store, period=3), train_steps=4, eval_period=3).fit()
    assert (store.steps(), store.best_step()) == ([3], None)
    make_loop(
        scripted_losses(9, 9, 1, 2), Checkpoints(store, period=3), store=store, train_steps=4, eval_period=3
    ).fit()
    assert (store.steps(), store.best_step()) == ([3, 4], 3)


def test_early_stopping_saves_its_last_step_and_stays_stopped(make_loop, tmp_path):
    store = CheckpointStore(tmp_path)
    for _ in range(2):
        callbacks = (
            scripted_losses(5, 6, 4, 3.95, 7, 1),
            EarlyStopping(patience=2, min_delta=0.1),
            Checkpoints(store, period=99),
        )
        loop = make_loop(*callbacks, store=store, train_steps=6, eval_period=1)
        loop.fit()
        assert loop.progress.step == store.steps()[-1] == 5


def test_an_unknown_metric_is_refused_before_the_first_step(make_loop):
    loop = make_loop(EarlyStopping(metric="acuracy"), train_steps=1)
    with pytest.raises(UserError, match="Did you mean 'accuracy'"):
        loop.fit()
    assert loop.progress.step == 0


@pytest.mark.parametrize(
    ("step", "message"), [(2, "weights are not finite at step 2"), (3, "loss is not finite at step 4")]
)
def test_weights_that_are_not_finite_stop_the_run_and_evict_nothing(make_loop, tmp_path, step, message):
    def poison(loop):
        if loop.progress.step == step:
            loop.state = loop.state._replace(weights=optax.tree.scale(np.nan, loop.state.weights))

    store = CheckpointStore(tmp_path)
    period = step - 1
    with pytest.raises(Diverged, match=message):
        make_loop(
            on(batch_end=poison), Checkpoints(store, period=period, keep=1), train_steps=9, eval_period=99
        ).fit()
    assert store.steps() == [period]


@pytest.mark.parametrize("event", ["batch_end", "validation_end"])
def test_a_crash_at_any_step_leaves_no_line_missing_or_doubled(make_loop, tmp_path, event):
    def run(folder, *first):
        store = CheckpointStore(folder / "checkpoints")
        folder.mkdir(exist_ok=True)
        callbacks = MetricsFile(folder), *first, Checkpoints(store, period=2)
        weights = make_loop(*callbacks, store=store, train_steps=7, log_period=3, eval_period=4).fit().weights
        return weights, [{k: v for k, v in line.items() if "second" not in k} for line in metrics_in(folder)]

    expected = run(tmp_path / "whole")
    for occurrence in (3, 6, 7) if event == "batch_end" else (1, 2):
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path / str(occurrence), raising(event, KeyboardInterrupt, occurrence))
        weights, lines = run(tmp_path / str(occurrence))
        tiny.assert_trees_close(weights, expected[0], tolerance=0)
        assert lines == expected[1]


def test_ten_steps_equal_four_a_crash_and_six_and_validation_changes_nothing(tmp_path):
    """With shuffling, packing, noise and dropout. The crash is inside an epoch, and another epoch follows."""
    (tmp_path / "text").write_text("".join(f"{n}{'abcdef'[: 2 + n % 5]}\n" for n in range(24)))
    problem = Problem(
        vocabulary=Bytes(extra_ids=4),
        noise=SpanCorruption(),
        train_file=str(tmp_path / "text"),
        sequence_length=16,
    )
    vocabularies, layout = problem.build_vocabularies(), tiny.one_device()
    model = tiny.language_model(vocabularies.targets.size, num_layers=1, dropout=0.3)
    step = TrainStep(model, layout, Optimization(optimizer=AdamW(), learning_rate=0.1), total_steps=10)

    def run(*callbacks, restored=None, evaluator=None):
        batches = problem.dataset("train", vocabularies).training_batches(2, 0)
        assert 4 < batches.count(0) < 10
        if restored:
            state, progress = TrainState(**restored[0]), restored[1].progress
        else:
            state, progress = step.start_from(tiny.placed_weights(model, layout)), None
        timetable = Timetable(train_steps=10, eval_period=3)
        return Loop(step, state, batches, timetable, evaluator=evaluator, progress=progress).fit(callbacks)

    expected, store = run(), CheckpointStore(tmp_path / "checkpoints")
    evaluator = Evaluator(model, layout, problem.dataset("train", vocabularies), 16)
    with pytest.raises(KeyboardInterrupt):
        run(Checkpoints(store, period=4), raising("batch_end", KeyboardInterrupt, 4))
    restored = store.restore_latest(step.abstract_state._asdict())
    assert restored[1].progress.step == 4
    tiny.assert_trees_close(run(restored=restored, evaluator=evaluator), expected, tolerance=0)


def test_the_progress_bar_is_live_on_a_terminal_and_plain_lines_elsewhere(make_loop, capsys, monkeypatch):
    for terminal in (False, True):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "120")
        make_loop(ProgressBar(), train_steps=2).fit()
        shown = capsys.readouterr()
        assert not shown.out
        assert ("\x1b[" in shown.err) == terminal
        assert all(
            part in shown.err for part in ("loss", "tokens/s", "left", "ms/step", "for data)", "validation")
        )


def test_at_most_two_steps_are_in_flight(make_loop):
    class Waiting(Callback):
        def on_batch_end(self, loop):
            if not loop.validating:
                waited.append(loop.progress.sums.get("metrics", {}).get("gradient_norm", [0, 0])[1])

    waited = []
    make_loop(Waiting(), train_steps=6, eval_period=100).fit()
    assert waited[:5] == [0, 1, 2, 3, 4]


def test_the_clock_saves_too_and_such_checkpoints_displace_no_others(make_loop, tmp_path):
    class Listing(Callback):
        def on_batch_end(self, loop):
            store.wait()
            seen.append(store.steps())

    store, seen = CheckpointStore(tmp_path), []
    make_loop(
        Checkpoints(store, period=3, minutes=1e-9, keep=2), Listing(), train_steps=8, eval_period=100
    ).fit()
    assert [steps[-1] for steps in seen[:8]] == list(range(1, 9))
    assert {3, 6, 7} <= set(seen[6]) and not {1, 2, 4, 5} & set(seen[6])
    assert Checkpoints(store).minutes == 15
