import functools
import os

import pytest

from meshlm.errors import UserError
from meshlm.pretrained import hub
from meshlm.pretrained.vocabulary_files import TOKENIZER_FILES


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def transformers():
    """The independent answer. Tests that need it skip without it, except in CI."""
    try:
        import torch
        import transformers
    except ImportError:
        _unavailable("needs torch and transformers: install the extra `peers`")
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    return transformers


@pytest.fixture(scope="session")
def from_hub():
    """Gives the folder of a model on the hub. Tests that need one skip without it, except in CI."""

    @functools.cache
    def fetch(name):
        try:
            return hub.download(name, ["*config.json", "model.safetensors", *TOKENIZER_FILES])
        except UserError as error:
            return _unavailable(f"needs {name} from the Hugging Face hub: {error}")

    return fetch
