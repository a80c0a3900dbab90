"""`meshlm sweep`: a grid of variants and seeds, each a process of its own. Begin with `sweeping.py`."""
