"""Rows for attribute transfer: labelled sentences, their noise, and what the cycle rewrites."""
