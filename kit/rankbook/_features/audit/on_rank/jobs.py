"""The jobs of an audit."""

import os
import pickle
import random
import sys
from typing import Any

import numpy as np
import torch

from rankbook._core.protocol import Outcome
from rankbook._features.audit.config import RunConfig
from rankbook._features.audit.on_rank import files, reading
from rankbook._features.audit.on_rank.control import reference
from rankbook._rank.agent import Agent

MAX_MESSAGE = 1 << 26
_first_names: dict[str, Any] = {}


def take(_: dict[str, Any], known: set[str]) -> dict[str, bytes]:
    """Empties the stash, a part at each call."""
    found, size = {}, 0
    while reading.stash and size < MAX_MESSAGE:
        digest, data = reading.stash.popitem()
        if digest not in known:
            found[digest], size = data, size + len(data)
    return found


def keep_files_in(_: dict[str, Any], folder: str) -> None:
    files.keep_in = folder


def make_room(agent: Agent, _: Outcome) -> None:
    """The reference run shares the device. Freeing memory would wait for an unfinished call."""
    if agent.device.type != "cpu" and not (agent.streams and agent.streams.unfinished()):
        torch.get_device_module(agent.device).empty_cache()


def reset(agent: Agent, _: Outcome, home: str, journal: str, since: float) -> None:
    """In the reference run. It is mostly as good as a restart, and saves the imports."""
    if not _first_names:
        _first_names.update(agent.namespace)
    agent.frames.release()
    agent.reruns.changes.undo()
    agent.namespace.clear()
    agent.namespace.update(_first_names)
    os.chdir(home)
    sys.path[:] = [entry or home for entry in sys.path]
    # Compiling takes long, and nothing inside a compiled graph can be controlled.
    torch.compiler.set_stance("force_eager")
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    seed = agent.groups.spec["seed"] + agent.names["rank"]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    files.note_uses(journal, since)


def instruct(agent: Agent, _: Outcome, everyones: list[RunConfig]) -> None:
    config = reference.config = everyones[agent.names["rank"]]
    agent.namespace.update(config.counters)
    if config.generators:
        of_torch, of_numpy, of_python = pickle.loads(config.generators)
        reading.set_generator_states(agent.device, of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
