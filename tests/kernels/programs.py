"""What the tests of the native library run in processes of their own."""

import hashlib
import sys
from pathlib import Path

import jax
import numpy as np

from meshlm.kernels.cpu import library
from tests.kernels.cases import CASES, LARGE


def run_each(cases):
    """Without `jit`, each operand and result has an allocation of its own."""
    for case in cases:
        yield from map(np.asarray, jax.tree.leaves(case.results(*case.build())))


def digest():
    found = hashlib.sha256(b"".join(x.tobytes() for x in run_each(LARGE))).hexdigest()
    threads = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
    print(found, sum("XLAEigen" in name for name in threads))


def overrun():
    """Runs every case, and then gives a kernel too short an operand."""
    print(len(list(run_each(each for each in CASES + LARGE if each.native))), flush=True)
    x, scale = jax.numpy.ones((1, 256)), jax.numpy.ones(240)
    jax.block_until_ready(library.call("norm_forward", [x.shape], x, scale, None, centred=0, epsilon=1))


if __name__ == "__main__":
    {"digest": digest, "overrun": overrun}[sys.argv[1]]()
