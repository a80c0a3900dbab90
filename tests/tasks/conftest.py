import random

import numpy as np
import pytest

from meshlm.data.vocabularies.subwords import SentencePieceVocabulary
from meshlm.tasks import libraries

WORDS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier"}


def sentences(count, seed):
    generator = random.Random(seed)
    chosen = [generator.choices(list(WORDS), k=generator.randint(1, 3)) for _ in range(count)]
    return [(" ".join(each), " ".join(map(WORDS.get, each))) for each in chosen]


@pytest.fixture(scope="session")
def pairs():
    return {"train": sentences(120, 0), "validation": sentences(13, 1), "test": sentences(5, 2)}


@pytest.fixture(scope="session")
def tfds_dir(tmp_path_factory, pairs):
    """A folder in which TFDS has prepared the pairs, as `toy_pairs`, with three files to train on."""
    tfds, folder = libraries.tensorflow_datasets(), tmp_path_factory.mktemp("tfds")

    class ToyPairs(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            texts = {name: tfds.features.Text() for name in ("en", "de", "text")}
            about = {
                "size": tfds.features.ClassLabel(names=["short", "long"]),
                "number": tfds.features.Scalar(np.int64),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(texts | {"about": about})
            )

        def _split_generators(self, manager):
            return {split: self._generate_examples(each) for split, each in pairs.items()}

        def _generate_examples(self, each):
            for n, (en, de) in enumerate(each):
                yield (
                    n,
                    {
                        "en": en,
                        "de": de,
                        "text": f"{en} {de}",
                        "about": {"size": int(" " in en), "number": n},
                    },
                )

    options = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    ToyPairs(data_dir=folder).download_and_prepare(download_config=options)
    return str(folder)


@pytest.fixture(scope="session")
def seqio():
    return libraries.seqio()


@pytest.fixture(scope="session")
def pieces(seqio, pairs, tmp_path_factory):
    """A seqio SentencePiece vocabulary in which each word is a piece."""
    folder = tmp_path_factory.mktemp("pieces")
    SentencePieceVocabulary.train(map(" ".join, pairs["train"]), size=320).save(folder)
    return seqio.SentencePieceVocabulary(str(folder / "sentencepiece.model"), extra_ids=4)


@pytest.fixture
def register(seqio, pairs, tmp_path, monkeypatch):
    """Registers a Task, for one test. By default it reads the pairs from tab-separated files."""
    tf = libraries.tensorflow()
    monkeypatch.setattr(seqio.TaskRegistry, "_REGISTRY", {})
    monkeypatch.setattr(seqio.MixtureRegistry, "_REGISTRY", {})
    monkeypatch.setattr(seqio.utils, "_TFDS_DATA_DIR_OVERRIDE", None)
    for split, each in pairs.items():
        for file in range(3):
            (tmp_path / f"{split}-{file}").write_text("".join(f"{en}\t{de}\n" for en, de in each[file::3]))

    def register(
        name="toy", *, prefix="", after=(), vocabulary=None, add_eos=True, keys=("inputs", "targets"), **rest
    ):
        @seqio.map_over_dataset
        def parse(line):
            columns = tf.strings.split(line, "\t")
            return {key: {"inputs": prefix + columns[0], "targets": columns[1]}[key] for key in keys}

        feature = seqio.Feature(vocabulary or seqio.ByteVocabulary(), add_eos=add_eos)
        settings = {
            "source": seqio.TextLineDataSource({split: str(tmp_path / f"{split}-*") for split in pairs}),
            "preprocessors": [parse, seqio.preprocessors.tokenize, *after, seqio.preprocessors.append_eos],
        }
        seqio.TaskRegistry.remove(name)
        return seqio.TaskRegistry.add(name, output_features=dict.fromkeys(keys, feature), **settings | rest)

    return register
