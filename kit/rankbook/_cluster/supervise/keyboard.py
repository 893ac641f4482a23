"""Lends the notebook's input box to the ranks that are in a debugger, one at a time."""

import signal
import threading
from collections.abc import Mapping

from rankbook._cluster.cluster import Cluster
from rankbook._core.protocol import State


class Keyboard:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.rank = -1
        self.answered: dict[str, int] = {}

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
        print(prompts[self.rank].text, end="", flush=True)
        line = _read(f"(rank {self.rank}) ")
        self.cluster.send([self.rank], "answer", line)
        if line.strip() in ("c", "cont", "continue", "q", "quit", "exit"):
            self.rank = -1


def _read(prompt: str) -> str:
    main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler) if main else None
    try:
        return input(prompt)
    except (EOFError, NotImplementedError, OSError):
        print("There is no input box here, so the rank continues.")
        return "continue"
    finally:
        if main:
            signal.signal(signal.SIGINT, previous)
