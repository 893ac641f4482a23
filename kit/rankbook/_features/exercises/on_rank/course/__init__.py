"""The course's exercises, a module a track.

Each has a function of its name in `rankbook.algorithms.solutions`, and its task states its rules.
"""

from rankbook._features.exercises.on_rank.course import (
    collectives,
    debugging,
    large_models,
    training,
)

EXERCISES = (
    collectives.EXERCISES | training.EXERCISES | large_models.EXERCISES | debugging.EXERCISES
)
