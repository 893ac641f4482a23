"""What real ranks reported at a failure, as JSON, so that a rule can be tested without ranks.

tools/capture_scenes.py writes the files. Calls and exceptions are stored as a recording stores
them (docs/recording-format.md), and a state refers to a rank's calls by their place in its list.
"""

import json
import zlib
from pathlib import Path

from rankbook._core.protocol import Death, State
from rankbook._core.records import SequenceNumber
from rankbook._core.text import remember_cell
from rankbook._diagnose import deadlock
from rankbook._diagnose.scene import Scene
from rankbook._features.recording import format as stored

FOLDER = Path(__file__).with_name("diagnose") / "scenes"
CELL = "<px cell of a scene>"
_PLAIN, _CALLS = ("job", "active", "may_wake", "step"), ("waits", "maybe", "recent")


def dumps(scene, code):
    """One line for each call, and times in seconds since the first."""
    calls = [call for state in scene.states.values() for call in _calls(state)]
    times = [call.start for call in calls] + [raised.time for raised in scene.raised.values()]
    origin = min(times, default=0)
    ranks = {}
    for rank in sorted({*scene.states, *scene.raised, *scene.deaths}):
        own = ranks[rank] = {"running": rank in scene.running}
        if rank in scene.states:
            own |= _dump_state(scene.states[rank], origin)
        if rank in scene.raised:
            raised = scene.raised[rank]
            own["raised"] = stored.dump_raised(raised) | {"time": round(raised.time - origin, 6)}
        if rank in scene.deaths:
            own["death"] = scene.deaths[rank][:3]
    whole = {"checksum": zlib.crc32(code.encode()), "sent_to": scene.sent_to, "ranks": ranks}
    return _lines(whole).replace(scene.cell, CELL) + "\n"


def load(name, code):
    """The stuck ranks are not stored, but found anew."""
    whole = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    assert whole["checksum"] == zlib.crc32(code.encode()), f"Run tools/capture_scenes.py {name}"
    remember_cell(CELL, code, None)
    scene = Scene(CELL, tuple(whole["sent_to"]), running=set())
    for key, own in whole["ranks"].items():
        rank = int(key)
        scene.running |= {rank} if own["running"] else set()
        if "calls" in own:
            scene.states[rank] = _load_state(own, rank)
        if "raised" in own:
            scene.raised[rank] = stored.load_raised(own["raised"])
        if "death" in own:
            status, stack, stale = own["death"]
            scene.deaths[rank] = Death(status, stored.load_frames(stack), stale)
    resting = {rank for rank, state in scene.states.items() if not state.active}
    scene.stuck = deadlock.stuck(scene.states, resting, scene.deaths)
    return scene


def _calls(state):
    lists = [*(getattr(state, name) for name in _CALLS), *state.sharing.values()]
    found = [*filter(None, [state.held]), *state.found.values()]
    return sorted({*found, *(call for each in lists for call in each)}, key=lambda call: call.seq)


def _dump_state(state, origin):
    calls = _calls(state)
    place = calls.index
    data = {name: getattr(state, name) for name in (*_PLAIN, "stack", "threads", "parked")}
    data |= {name: [*map(place, getattr(state, name))] for name in _CALLS}
    data |= {name: [*getattr(state, name).items()] for name in ("counts", "counts_at_start")}
    data["held"] = [*map(place, filter(None, [state.held]))]
    data["found"] = [(sequence, place(call)) for sequence, call in state.found.items()]
    data["sharing"] = [(channel, [*map(place, each)]) for channel, each in state.sharing.items()]
    data = {name: value for name, value in data.items() if value}
    return data | {"calls": [_dump_call(call, origin) for call in calls]}


def _dump_call(call, origin):
    times = [time and round(time - origin, 6) for time in (call.start, call.end)]
    own = {"seq": call.seq, "number": call._sequence.number, "step": call._step, "times": times}
    return own | stored.dump_template(call)


def _load_state(data, rank):
    calls = [_load_call(each, rank) for each in data["calls"]]
    state = State(**{name: data[name] for name in _PLAIN if name in data})
    for name in _CALLS:
        setattr(state, name, [calls[place] for place in data.get(name, ())])
    for name in ("stack", "threads"):
        setattr(state, name, stored.load_frames(data.get(name, ())))
    for name in ("counts", "counts_at_start"):
        setattr(state, name, {stored.load_channel(c): n for c, n in data.get(name, ())})
    for place in data.get("held", ()):
        state.held = calls[place]
    if "parked" in data:
        (state.parked,) = stored.load_frames([data["parked"]])
    for (channel, number), place in data.get("found", ()):
        state.found[SequenceNumber(stored.load_channel(channel), number)] = calls[place]
    for channel, places in data.get("sharing", ()):
        state.sharing[stored.load_channel(channel)] = [calls[place] for place in places]
    return state


def _load_call(data, rank):
    call = stored.load_template(data, rank)
    call.seq, call._step, (call.start, call.end) = data["seq"], data["step"], data["times"]
    call._sequence = call._sequence._replace(number=data["number"])
    return call


def _lines(value, margin=""):
    inner = margin + " "
    if isinstance(value, dict) and len(margin) < 3:
        items = [f'{inner}"{key}": {_lines(item, inner)}' for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{margin}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{margin}]"
    return json.dumps(value)
