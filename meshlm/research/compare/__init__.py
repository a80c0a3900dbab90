"""`meshlm compare`: from saved results to a table, its intervals and a plot. Begin with `comparison.py`."""
