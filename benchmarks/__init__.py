"""The benchmarks, which scripts/benchmark.py runs. They are not part of the installed package.

`harness` runs contenders as processes and reports their figures, `workloads` says what they do, and `peers`
holds the programs that meshlm is compared with. meshlm is driven through its commands and public names alone,
so an older release on PYTHONPATH can be measured too.
"""
