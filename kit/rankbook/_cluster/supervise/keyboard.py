"""Connects the notebook's input box to the ranks that are in a debugger, one at a time."""

import signal
import threading
from collections.abc import Mapping

from rankbook._cluster.cluster import Cluster
from rankbook._core.protocol import State

_QUIT = ("q", "quit", "exit")


class Keyboard:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.rank = -1
        self.answered: dict[str, int] = {}
        # The job in which the user has quit a debugger, which goes for every rank's.
        self.quit: int | None = None

    def serve(self, states: Mapping[int, State]) -> None:
        """Ask for one line, if a rank wants one. An interrupt at the prompt is raised."""
        engines = self.cluster.engines
        prompts = {
            rank: state.prompt
            for rank, state in states.items()
            if state.prompt and state.prompt.number > self.answered.get(engines.get(rank, ""), 0)
        }
        # A rank that was told to step keeps the box, unless it now waits for another rank.
        last = states.get(self.rank)
        stepping = last and last.job is not None and last.active and self.rank not in prompts
        if not prompts or stepping:
            return
        self.rank = self.rank if self.rank in prompts else min(prompts)
        self.answered[engines.get(self.rank, "")] = prompts[self.rank].number
        prompt, job, line = prompts[self.rank], states[self.rank].job, "quit"
        if job is None or job != self.quit:
            print(prompt.text, end="", flush=True)
            line = _read(
                f"(rank {self.rank}) {prompt.label}", "exit" if prompt.label else "continue"
            )
        self.cluster.send([self.rank], "answer", line)
        command = "" if prompt.label else line.strip()
        if command in _QUIT:
            self.quit = job
        if command in ("c", "cont", "continue", *_QUIT):
            self.rank = -1


def _read(prompt: str, otherwise: str) -> str:
    main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler) if main else None
    try:
        return input(prompt)
    except (EOFError, NotImplementedError, OSError):
        print("There is no input box here, so the rank continues.")
        return otherwise
    finally:
        if main:
            signal.signal(signal.SIGINT, previous)
