"""`rankbook record` and `rankbook explain`: jobs that run without a lab.

`on_rank` writes a file for each rank. `read` turns those, or torch's flight-recorder dumps, into
traces, and the modules here turn traces into the usual findings and figures.
"""
