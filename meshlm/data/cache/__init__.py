"""Tokenizing a split once, and reading any of its tokens later."""
