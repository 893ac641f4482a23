"""Asks the ranks where they are, round after round, and notes which make no progress."""

import time
from collections.abc import Collection

from rankbook._cluster.cluster import Cluster
from rankbook._core.protocol import State
from rankbook._diagnose import deadlock

PERIOD = 0.1
# A rank that has not answered by then is left out of the round.
DEADLINE = 1.0


class Poller:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        # From the last complete round, and from the one under way.
        self.states: dict[int, State] = {}
        self._answers: dict[int, State] = {}
        # The latest from each rank, however old.
        self.last: dict[int, State] = {}
        # For each rank: what has not changed, since when, and for how many rounds.
        self._still: dict[int, tuple[object, float, int]] = {}
        self._token = 0
        self._asked = time.monotonic()

    def restart(self) -> None:
        """A quick cell should end before the first question is asked."""
        self.states, self._token, self._asked = {}, 0, time.monotonic()
        self._still.clear()

    def due(self) -> float:
        """Seconds until `advance` has something to do."""
        period = PERIOD * max(len(self.cluster.ranks) / 8, 1)
        return self._asked + (DEADLINE if self._token else period) - time.monotonic()

    def answer(self, rank: int, token: int, state: State) -> None:
        self.last[rank] = state
        if token == self._token:
            self._answers[rank] = state

    def advance(self, hurry: bool = False) -> bool:
        """Start or close a round if it is time. True when `states` is new."""
        now = time.monotonic()
        if not self._token:
            if hurry or self.due() <= 0:
                self._token, self._asked, self._answers = next(self.cluster.tokens), now, {}
                questions = deadlock.questions(self.states)
                self.cluster.send(self.cluster.ranks, "poll", *questions, token=self._token)
            return False
        if self.due() > 0 and not {*self.cluster.engines} <= {*self._answers}:
            return False
        self.states, self._token = deadlock.as_on_devices(self._answers), 0
        still: dict[int, tuple[object, float, int]] = {}
        for rank, state in self.states.items():
            if not state.active:
                key = state.job, state.progress
                old, since, rounds = self._still.get(rank, (None, now, 0))
                still[rank] = (key, since, rounds + 1) if key == old else (key, now, 0)
        self._still = still
        return True

    def still_for(self, rank: int) -> float:
        """Up to when the round was asked, so that every rank's stretch covers one same moment."""
        _, since, rounds = self._still.get(rank, (None, 0, 0))
        return self._asked - since if rounds >= 2 else 0

    def still(self, dead: Collection[int]) -> set[int]:
        return {
            rank
            for rank, state in self.states.items()
            if rank not in dead and self.still_for(rank) >= deadlock.patience(state)
        }
