"""The versions of what meshlm stores. Every later release must read each of them.

Raise one when an older release could misread what is written. Keep the code that reads the older version, and
add folders of the new one to tests/released.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshlm.errors import UserError


class NewerFormat(UserError):
    """Something was stored by a later release. It is not damaged, so nothing may replace it."""


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of stored thing, whose main JSON file has its `format_version`."""

    name: str
    version: int

    def stamped(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format_version": self.version, **fields}

    def check(self, fields: Mapping[str, Any], place: object) -> None:
        """Raises `NewerFormat`, or a `KeyError` or `TypeError` if the fields are damaged."""
        if (version := fields["format_version"]) > self.version:
            raise NewerFormat(
                f"The {self.name} {place} has format version {version}, and this meshlm reads up to "
                f"{self.version}. Upgrade meshlm."
            )


MODEL_FOLDER = Format("model folder", 2)
FIRST_MODEL_FOLDER = 1  # A run that began in such a folder keeps that release's way of making examples.
CHECKPOINT = Format("checkpoint", 1)
VOCABULARY = Format("vocabulary", 1)
CACHE_ENTRY = Format("cache entry", 1)
SWEEP = Format("sweep", 2)

# Gin names that the first release lacked. A researcher's stored run may have a class of its own so named.
LATER_NAMES = frozenset({
    "ChatFiles", "Convolution", "DPO", "Fp8Products", "GatedDeltaNet", "Int8Products", "LatentAttention",
    "MuP", "Pointer", "PreferenceFiles", "PretrainedTokenizer", "Ranking", "SkipSpikes",
    "WeightsAndBiases", "YaRNPositions",
})  # fmt: skip
