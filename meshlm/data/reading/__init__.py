"""From the names of files to examples of raw text."""
