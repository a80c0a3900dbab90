"""`meshlm plan`: what a layout costs, without the hardware. Begin with `planning.py`."""
