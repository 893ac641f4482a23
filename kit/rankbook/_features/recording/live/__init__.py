"""`rankbook explain --pid`: a job that was not recorded, explained from its stacks.

`ranks` finds its processes, `sampling` reads them through `spy` into a `snapshot`, and `judgement`
makes the finding from the snapshots of one or more machines.
"""
