from pathlib import Path

import pytest

from meshlm.config.config import Config
from meshlm.research.verify.shrinking import shrunken
from meshlm.run.settings import Settings, assemble

# Each is close to another model that is verified, here or in test_contract.py.
CLOSE_TO_ANOTHER = (
    "modern.gin",
    "modern_portable.gin",
    "modern_encoder_decoder.gin",
    "rnn.gin",
    "switch.gin",
    "t5_1_0_large.gin",
    "t5_1_1_base.gin",
    "transformer_pre_norm.gin",
)


def distinct_model_files():
    """The sizes of one architecture shrink to the same model, so one stands for them all."""
    files = {}
    for path in sorted((Path(__file__).parents[2] / "gin" / "models").glob("*.gin")):
        config = shrunken(Config(assemble([], Settings(gin_files=[f"gin/models/{path.name}"]).read())))
        if config.get("Experiment.model"):
            values = {each.key: each.value for each in config.statements}
            files.setdefault(frozenset(values.items()), path.name)
    return list(files.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.exhaustive if x in CLOSE_TO_ANOTHER else ())
        for x in distinct_model_files()
    ],
)
def test_every_shipped_model_file_passes(meshlm, name):
    finished = meshlm("verify", f"--gin_file=gin/models/{name}")
    assert [line.split()[0] for line in finished.out.splitlines()] == ["passed"] * 8, (
        finished.out + finished.err
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param("transfer_tsv", marks=pytest.mark.exhaustive), "span_corruption", "ptb_rnn"]
)
def test_problems_with_other_features_pass(meshlm, name):
    finished = meshlm("verify", f"--gin_file=gin/runs/{name}.gin")
    assert finished.status == 0, finished.out + finished.err
