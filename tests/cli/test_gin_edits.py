"""An edit to a gin file, or to a class of one's own, either counts or is refused."""

import json
import shutil
import sys
from pathlib import Path

import gin
import pytest
from flax import nnx

from meshlm.config import gin_files, shipped
from meshlm.config.config import Config
from meshlm.errors import UserError
from meshlm.layers import SelfAttention, weights_of
from meshlm.models import Unitransformer
from meshlm.optimizers import AdamW
from meshlm.run.opening import check_settings, open_run
from meshlm.run.settings import Settings, assemble
from tests.config.shipped_lines import record

SMALL = "gin/runs/ptb_small.gin"
MODULE = """
import gin
from flax import nnx
from meshlm.layers import Linear
from meshlm.mesh import Shape


@gin.configurable
class {name}(nnx.Module):
    def __init__(self, d_model, *, gain: float = 1.0, width: int = 4):
        self.gain = gain
        self.down = Linear(Shape(d_model=d_model), Shape(narrow=width))
        self.up = Linear(Shape(narrow=width), Shape(d_model=d_model))

    def __call__(self, x, context):
        return self.up(self.down(x)) * self.gain
"""


@gin.configurable
class SameModel(Unitransformer):
    pass


@gin.configurable
class SameAttention(SelfAttention):
    pass


@gin.configurable
class SameAdamW(AdamW):
    pass


@gin.configurable
def lab_files(root=None):
    return root


def opened(*files, lines=()):
    return open_run(Settings(gin_files=files, gin_params=["Problem.vocabulary = @Bytes()", *lines]))


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


@pytest.fixture(params=["clone", "gin", "elsewhere/copied"])
def tree(request, tmp_path, monkeypatch):
    """A folder of gin files to edit: that of an installed clone, or a copy."""
    monkeypatch.chdir(tmp_path)
    path = shutil.copytree(gin_files.shipped_folder(), request.param.replace("clone", "clone/gin"))
    if request.param == "clone":
        monkeypatch.setattr(gin_files, "shipped_folder", lambda: tmp_path.resolve() / path)
    return Path(path)


@pytest.fixture
def own_layer(request, tmp_path, monkeypatch):
    """The name of a layer in a module of the user's, and the flags that put it in a model."""
    name = f"Narrow{abs(hash(request.node.name))}"
    (tmp_path / f"{name.lower()}.py").write_text(MODULE.format(name=name))
    monkeypatch.syspath_prepend(tmp_path)
    return name, [
        f"--module_import={name.lower()}",
        f"--gin.LayerStack.layers=[@FeedForward, @SelfAttention, @{name}]",
    ]


def test_the_record_of_shipped_lines_is_current():
    assert shipped.RECORD.read_text() == record(), "Run `python -m tests.config.shipped_lines`."


def test_an_untouched_copy_runs_as_the_shipped_file(tree):
    assert opened(tree / "runs/ptb_small.gin").config.resolved() == opened(SMALL).config.resolved()


@pytest.mark.parametrize("name", ["runs/ptb_small.gin", "models/lm.gin", "base.gin", "runs/new.gin"])
def test_a_line_with_no_effect_is_refused_in_any_folder(tree, name):
    (tree / "runs/new.gin").write_text(f"include '{SMALL}'\n")
    append(tree / name, "SGD.momentum = 0.9")
    with pytest.raises(UserError, match=rf"(?s)no effect:\n[^\n]*{name}:\d+: SGD.momentum[^\n]*$"):
        opened(tree / "runs/new.gin")


@pytest.mark.parametrize("name", ["models/lm.gin", "base.gin"])
def test_an_edit_to_an_included_file_counts(tree, name):
    append(tree / name, "SelfAttention.window = 5")
    assert opened(tree / "runs/ptb_small.gin").config.literal("SelfAttention.window") == 5


def test_a_renamed_copy_of_one_file_keeps_its_unread_defaults(tmp_path):
    mine = shutil.copy(gin_files.shipped_folder() / "models/lm.gin", tmp_path / "mine.gin")
    assert "LearnedPositions.max_length" not in {each.key for each in opened(mine).config.used}
    append(mine, "AdamW.beta2 = 0.98")  # As another shipped file has it.
    with pytest.raises(UserError, match=r"AdamW\.beta2"):
        opened(mine, "gin/optimizers/sgd.gin")


def test_an_edit_to_the_defaults_does_not_reach_a_trained_model(meshlm, train_tiny):
    before = train_tiny("m").json()["validation"]["loss"]
    shutil.copytree(gin_files.shipped_folder(), "gin")
    append("gin/base.gin", "SelfAttention.window = 1")
    assert meshlm("eval", "--model_dir=m", "--json").json()["loss"] == pytest.approx(before)
    assert "SelfAttention.window: unset -> 1" in train_tiny("m").err


def test_an_empty_subclass_of_a_model_trains_the_same(train_tiny):
    plain, subclass = train_tiny("a").json(), train_tiny("b", "--gin.Experiment.model=@SameModel").json()
    assert subclass["validation"]["loss"] == pytest.approx(plain["validation"]["loss"], abs=1e-5)


def test_an_empty_subclass_of_a_layer_has_the_same_settings():
    def settings(name):
        model = opened(
            SMALL, lines=[f"LayerStack.layers = [@{name}, @FeedForward]", "dropout_rate = 0.3"]
        ).model
        layer = next(x for _, x in nnx.iter_modules(model) if type(x).__name__ == name)
        plain = {key: x for key, x in vars(layer).items() if isinstance(x, int | float | str)}
        return plain, [x.shape for x in weights_of(layer).values()]

    assert settings("SameAttention") == settings("SelfAttention")
    assert {4, 0.3} <= set(settings("SameAttention")[0].values())


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("models/llama", {"d_model": 96, "FeedForward.gated": True, "Embedding.scaling": "none"}),
        ("optimizers/adafactor", {"learning_rate": 5e-3, "AdamW.beta2": None}),
        ("problems/wikitext2", {"sequence_length": 64, "Problem.folder": "wikitext-2"}),
    ],
)
def test_a_later_part_takes_the_place_of_the_earlier_and_the_run_files_lines_stay(part, expected):
    config = opened(SMALL, f"gin/{part}.gin").config
    assert {key: config.literal(key) for key in expected} == expected


def test_a_later_problem_brings_its_own_files():
    config = opened("gin/runs/quickstart.gin", "gin/problems/ptb.gin").config
    assert config.literal("train_file") == "ptb.train.txt"


def test_a_later_layout_brings_its_own_mesh():
    config = opened(SMALL, Path(__file__).parents[1] / "tiny.gin", "gin/layouts/fsdp.gin").config
    assert config.literal("mesh_shape") == "batch:-1"


def test_a_scoped_layer_keeps_the_bindings_of_its_stack():
    lines = ["decoder/LayerStack.layers = [@local/SelfAttention, @CrossAttention]", "d_model = 8"]
    lines += ["decoder/SelfAttention.num_heads = 3", "local/SelfAttention.d_kv = 5"]
    weights = weights_of(opened("gin/models/t5_1_0_small.gin", "gin/problems/tsv.gin", lines=lines).model)
    queries = [x.shape for path, x in weights.items() if path.startswith("decoder") and "query" in path]
    assert (3, 5) in [(shape["heads"], shape["d_kv"]) for shape in queries]


def test_a_folder_keeps_its_defaults_and_reports_edited_code(meshlm, train_tiny, own_layer):
    name, flags = own_layer
    before = train_tiny("m", *flags).json()["validation"]["loss"]
    assert "has changed" not in meshlm("eval", "--model_dir=m").err
    module = sys.modules[name.lower()]
    source = Path(module.__file__)
    source.write_text(source.read_text().replace("gain: float = 1.0", "gain: float = 90.0"))
    with gin.config.interactive_mode():
        exec(source.read_text(), vars(module))

    evaluated = meshlm("eval", "--model_dir=m", "--json")
    assert evaluated.json()["loss"] == pytest.approx(before)
    assert f"The code of {name.lower()} has changed" in evaluated.err
    assert train_tiny("m", *flags, "--gin.train_steps=9").status == 0
    assert f"{name}.gain = 1.0" in Path("m/operative_config.gin").read_text()
    assert json.loads(Path("m/meshlm.json").read_text())["history"][0]["changes"] == [
        f"the code of {name.lower()}"
    ]


def test_another_width_for_ones_own_layer_is_refused_with_init_checkpoint(meshlm, train_tiny, own_layer):
    name, flags = own_layer
    train_tiny("m", *flags).json()
    words = ["train", "--model_dir=tuned", "--gin.init_checkpoint=m", "--gin.train_file=text.txt"]
    refused = meshlm(*words, f"--gin.{name}.width=6")
    assert refused.status == 1 and f"{name}.width = 6 conflicts" in refused.err
    assert "down/kernel: stored" in refused.err and not Path("tuned").exists()


@pytest.mark.parametrize(
    ("files", "line", "message"),
    [
        ([SMALL], "Problem.holdout = 0.1", "Problem.holdout = 0.1: "),
        ([SMALL], "Unitransformer.open_inputs = True", "plain text has no inputs"),
        ([SMALL], "Unitransformer.loss_on_inputs = True", "plain text has no inputs"),
        ([SMALL, "gin/models/prefix_lm.gin"], "seed = 1", "plain text has no inputs"),
    ],
)
def test_a_setting_that_is_read_and_does_nothing_is_refused(files, line, message):
    with pytest.raises(UserError, match=message):
        opened(*files, lines=[line])


def test_a_shipped_holdout_yields_to_a_validation_file():
    assert opened("gin/runs/quickstart.gin", lines=["validation_file = 'a.txt'"]).experiment.problem.holdout


def test_a_run_is_repeated_from_its_operative_config(tmp_path):
    first = opened("gin/runs/quickstart.gin", lines=["validation_file = 'a.txt'"]).config
    (tmp_path / "again.gin").write_text(first.operative_text())
    assert opened(tmp_path / "again.gin").config.literal("Problem.holdout") == 0.05


def test_usual_sizes_that_a_user_writes_are_the_users(tmp_path):
    (tmp_path / "mine.gin").write_text("num_layers = 6\nd_model = 512\nnum_heads = 8\nd_kv = 64\nd_ff = 2048")
    assert {each.kind for each in Settings(gin_files=[tmp_path / "mine.gin"]).read()} == {"user"}


def test_an_edit_in_a_later_part_counts_against_the_shipped_run_file(tree):
    append(tree / "optimizers/sgd.gin", "learning_rate = 0.25")
    assert opened(SMALL, tree / "optimizers/sgd.gin").config.literal("learning_rate") == 0.25


def test_an_edit_to_the_defaults_shows_when_it_is_undone(train_tiny):
    shutil.copytree(gin_files.shipped_folder(), "gin")
    append("gin/base.gin", "SelfAttention.window = 3")
    train_tiny("m").json()
    shutil.copy(gin_files.shipped_folder() / "base.gin", "gin")
    assert "SelfAttention.window: 3 -> unset" in train_tiny("m").err


def test_a_folder_that_ones_own_function_takes_too_is_saved_as_an_absolute_path():
    statements = Settings(gin_params=["data_dir = 'data'", "lab_files.root = %data_dir"]).read()
    assert Config(assemble([], statements)).literal("data_dir") == str(Path("data").resolve())


def test_a_fine_tune_of_format_1_has_todays_rules():
    source = Path(__file__).parents[1] / "released/format_1/transfer"
    lines = [f"init_checkpoint = {str(source)!r}", "Optimization.optimizer = @SameAdamW()"]
    run = open_run(Settings(gin_files=["gin/runs/finetune_tsv.gin"], gin_params=lines))
    assert run.experiment.optimization.optimizer.beta2 == 0.98


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("finetune_tsv", "seed = 1", "init_checkpoint is required"),
        ("gpt2_wikitext2", "learning_rat = 1e-4", "Did you mean 'learning_rate'"),
        ("benchmark_lm", "SelfAttention.kernel = 'splash'", "dropout"),
    ],
)
def test_a_run_that_is_to_start_elsewhere_is_checked(name, line, message):
    with pytest.raises(UserError, match=message):
        check_settings(Settings(gin_files=[f"gin/runs/{name}.gin"], gin_params=[line]))
