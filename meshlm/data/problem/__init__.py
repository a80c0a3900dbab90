"""A problem's settings, and the splits, vocabularies and datasets that are made from them."""
