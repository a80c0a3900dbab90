"""Gin: registration, strict parsing, provenance, and building a run. No other package imports gin."""
