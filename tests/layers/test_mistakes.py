"""Layers and options that do not go together are refused, with the fix."""

import functools

import pytest

from meshlm import layers
from meshlm.config.experiment import CATALOG
from meshlm.config.strict.registry import find
from meshlm.errors import UserError

ATTENTION = functools.partial(layers.SelfAttention, num_heads=2, d_kv=4)
CROSS_ATTENTION = functools.partial(layers.CrossAttention, num_heads=4, d_kv=4)


def test_only_self_attention_has_a_window():
    assert layers.CrossAttention in CATALOG["d_model",]
    own, cross = (set(find(name).parameters) for name in ("SelfAttention", "CrossAttention"))
    assert own ^ cross == own - cross == {"window"}
    with pytest.raises(UserError, match="window must be above 0"):
        ATTENTION(8, window=0)
