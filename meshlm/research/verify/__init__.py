"""`meshlm verify`: the promises, checked on a small copy of a model. Begin with `verifying.py`."""
