"""The bug report format: what is kept, scrubbing, writing and reading."""
