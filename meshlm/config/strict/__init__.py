"""Gin, read strictly: with origins, types and an account of what was used. It knows nothing of models."""
