import errno
import shutil
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest

from meshlm import layers
from meshlm.errors import UserError
from meshlm.mesh import make_layout
from meshlm.training import CheckpointStore, Progress, checkpoint_files
from meshlm.training.checkpoint_files import Rank
from tests import tiny

MODEL = tiny.language_model()


def like(model=MODEL, layout=None):
    return (layout or tiny.one_device()).abstract(layers.weights_of(model))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    store = CheckpointStore(tmp_path_factory.mktemp("checkpoints"), "words")
    for step, rank in [(1, Rank(0.5)), (2, Rank(0.7)), (10, None)]:
        weights = tiny.placed_weights(MODEL, make_layout("model:8"), seed=step)
        store.save({"weights": weights}, Progress(step=step), rank=rank)
    store.wait()
    return store.folder


@pytest.fixture
def store(written, tmp_path):
    return CheckpointStore(shutil.copytree(written, tmp_path / "moved"), "words")


@pytest.mark.parametrize(("which", "step"), [("latest", 10), ("best", 1), ("2", 2)])
def test_a_checkpoint_restores_onto_another_mesh_bit_for_bit(store, which, step):
    wanted = like(layout=make_layout("batch:4,model:2", parameter_layout_rules="d_model:batch"))
    weights, found = store.weights(which, wanted)
    assert found == step
    tiny.assert_trees_close(weights, tiny.random_weights(MODEL, seed=step), tolerance=0)
    assert all(weights[path].array.sharding == x.array.sharding for path, x in wanted.items())


def test_the_best_is_chosen_among_checkpoints_that_were_validated_alike(store):
    store.amend(Progress(step=2), rank=Rank(8.0, "other data"))
    store.amend(Progress(step=10), rank=Rank(9.0, "other data"))
    assert store.best_step() == 2


def test_checkpoints_can_be_averaged(store):
    expected = jax.tree.map(
        lambda a, b: (a + b) / 2, *(tiny.random_weights(MODEL, seed=step) for step in (2, 10))
    )
    tiny.assert_trees_close(store.weights("average:2", like())[0], expected)


@pytest.mark.parametrize(
    ("which", "message"), [("7", r"one of \[1, 2, 10\]"), ("average:4", "Average fewer")]
)
def test_a_checkpoint_that_is_not_there(store, which, message):
    with pytest.raises(UserError, match=message):
        store.weights(which, like())


def test_a_scanned_stack_loads_an_unrolled_one(store):
    weights, _ = store.weights(2, like(tiny.language_model(scan=True)))
    tiny.assert_trees_close(weights, tiny.random_weights(MODEL, seed=2), tolerance=0)


def test_two_layers_do_not_load_into_three(store):
    with pytest.raises(UserError, match=r"query/kernel: stored \(2, 16, 8, 4\), needs \(3, 16, 8, 4\)"):
        store.weights("latest", like(tiny.language_model(num_layers=3)))


def test_another_vocabulary_is_refused(store):
    with pytest.raises(UserError, match="another vocabulary"):
        CheckpointStore(store.folder, "other words").weights("latest", like())


def damage(folder, how):
    largest = max(
        (path for path in Path(folder, "weights").rglob("d/*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    data = bytearray(largest.read_bytes())
    if how == "flipped":
        for place in range(len(data) // 3, len(data) // 2, 97):
            data[place] ^= 1
        largest.write_bytes(data)
    elif how == "truncated":
        largest.write_bytes(data[: len(data) // 2])
    else:
        shutil.rmtree(folder / how)


@pytest.mark.parametrize("how", ["flipped", "truncated", "record", "weights"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(store, how, caplog):
    damage(store.folder / "10", how)
    assert store.weights("latest", like())[1] == 2
    assert "10 is damaged" in caplog.text
    store.resume_from(2)
    assert store.steps() == [1, 2]
    assert (store.folder / "10.damaged").is_dir()


def test_if_all_are_damaged_nothing_is_touched(store):
    for step in store.steps():
        damage(store.folder / str(step), "truncated")
    before = sorted(Path(store.folder).rglob("*"))
    with pytest.raises(UserError, match="Every checkpoint"):
        store.restore_latest({"weights": like()})
    assert sorted(Path(store.folder).rglob("*")) == before


def test_old_checkpoints_go_only_once_the_new_one_is_whole(store, monkeypatch):
    whole_at_removal, remove = [], store.prune
    monkeypatch.setattr(store, "prune", lambda keep: (whole_at_removal.append(store.steps()), remove(keep)))
    weights = tiny.placed_weights(MODEL, tiny.one_device())
    store.save({"weights": weights}, Progress(step=11), keep=1)
    # Training goes on, and uses up its buffers, while the checkpoint is written.
    jax.jit(lambda tree: jax.tree.map(lambda x: -x, tree), donate_argnums=0)(weights)
    store.wait()
    assert (whole_at_removal, store.steps()) == ([[1, 2, 10, 11]], [1, 11])
    tiny.assert_trees_close(store.weights(11, like())[0], tiny.random_weights(MODEL), tolerance=0)


@pytest.mark.parametrize("failures", [2, 99])
def test_an_error_of_the_disk_is_not_damage(store, monkeypatch, failures):
    restore, errors = ocp.CompositeCheckpointHandler.restore, [OSError(errno.EIO, "I/O error")] * failures

    def flaky(*arguments):
        if errors:
            raise errors.pop()
        return restore(*arguments)

    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "restore", flaky)
    monkeypatch.setattr(checkpoint_files, "_PAUSES", (0, 0, 0))
    if failures == 2:
        assert store.weights("latest", like())[1] == 10
    else:
        with pytest.raises(UserError, match=r"10 cannot be read .*try again"):
            store.restore_latest({"weights": like()})
