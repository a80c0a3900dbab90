"""XLA's rate on a product of two large square matrices. The argument is how many turns to take."""

import json
import statistics
import sys
import timeit

import jax
import jax.numpy as jnp


def main() -> None:
    size, dtype = (2048, "float32") if jax.default_backend() == "cpu" else (8192, "bfloat16")
    x, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.matmul)
    seconds = []
    for turn in range(int(sys.argv[1])):
        times = timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=9)
        seconds.append(statistics.median(times))
        print("step", turn, file=sys.stderr)
    print(json.dumps({"GFLOP/s": 2e-9 * size**3 / statistics.fmean(seconds[1:])}))


if __name__ == "__main__":
    main()
