"""Imports TensorFlow, TFDS and seqio when they are first needed, and keeps them to the job of reading."""

import functools
import logging
from typing import Any

_logger = logging.getLogger(__name__)


@functools.cache
def tensorflow() -> Any:
    """TensorFlow with no accelerator, whose memory it would otherwise take from JAX."""
    import tensorflow as tf

    try:
        for kind in ("GPU", "TPU"):
            tf.config.set_visible_devices([], kind)
    except RuntimeError:
        _logger.warning(
            "TensorFlow ran an operation while your modules were imported, so it may hold accelerator "
            "memory. Begin them with tf.config.set_visible_devices([], 'GPU')."
        )
    return tf


@functools.cache
def tensorflow_datasets() -> Any:
    """TFDS, which is not to look anything up in its public bucket or its list of community data sets."""
    tensorflow()
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    gcs_utils._is_gcs_disabled = True
    return tfds


@functools.cache
def seqio() -> Any:
    tensorflow_datasets()
    import seqio

    return seqio
