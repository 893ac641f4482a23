"""Keeps the runs that rankbook makes for itself from changing anything of the user's.

The operating system refuses (`system`). So that a program which saves a checkpoint goes on all the
same, Python's file calls (`file_calls`) are sent to a copy-on-write view of the files (`view`).
`sandbox` puts these together.
"""

# Tells a process that it is part of a confined run, and where that run's scratch folder is.
FOLDER_VARIABLE = "RANKBOOK_SANDBOX"
