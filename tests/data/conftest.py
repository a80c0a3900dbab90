import pytest

from meshlm.data import Ids, Problem


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes or a list of lines to a new file, and returns its path."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(f"{line}\n" for line in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def dataset(write):
    """Makes the training split of some lines, which by default are token ids."""

    def dataset(lines, **settings):
        problem = Problem(**{"vocabulary": Ids(100_000), "train_file": write("train", lines), **settings})
        return problem.dataset("train", problem.build_vocabularies())

    return dataset
