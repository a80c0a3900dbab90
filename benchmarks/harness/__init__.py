"""Runs contenders as processes, in turn, and reports their figures."""
