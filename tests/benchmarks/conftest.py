from tests.pretrained.conftest import offered, transformers  # noqa: F401
