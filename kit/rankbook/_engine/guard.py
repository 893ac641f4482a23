"""Keeps calls that disagree from the transport, where gloo would abort or add the wrong things.

The first rank to reach a slot writes its call's signature to the store, and the others compare
theirs with it. Nobody waits unless there is a disagreement.
"""

import json

import torch.distributed as dist

from rankbook._records import Call

# Keys are reused in a ring, so that a long loop leaves the store no larger. A rank that lags a
# peer by more calls than this goes unchecked.
RING = 1024


class Guard:
    """Entries read 'epoch:number|signature|layout|splits'."""

    def __init__(self, store: dist.Store) -> None:
        self.store = store
        self.epoch = 0
        # The last value seen under each key, which a write must name.
        self.seen: dict[str, str] = {}

    def claim(self, call: Call, layout: str = "") -> str | None:
        """None if the call disagrees with a peer's, and otherwise the first caller's layout."""
        key, stamp = self._address(call)
        rows = {} if call._splits is None else {str(call.members.index(call.rank)): call._splits}
        mine = f"{stamp}|{call._signature}|{layout}|{json.dumps(rows) if rows else ''}"
        expected = self.seen.get(key, "")
        if expected.startswith(f"{stamp}|"):
            expected = ""
        while (found := self._swap(key, expected, mine)) != mine:
            expected = found
            their_stamp, signature, their_layout, splits = found.split("|")
            if their_stamp != stamp:
                epoch, number = map(int, their_stamp.split(":"))
                if (epoch, number) > (self.epoch, call._slot.number):
                    break
                continue
            if signature != call._signature:
                return layout if self._is_withdrawn(call) else None
            if not rows:
                return their_layout
            theirs = json.loads(splits)
            me, (sent, awaited) = next(iter(rows.items()))
            for other, (their_sent, their_awaited) in theirs.items():
                ours = (sent[int(other)], awaited[int(other)])
                if other != me and ours != (their_awaited[int(me)], their_sent[int(me)]):
                    return None
            mine = f"{stamp}|{signature}|{their_layout}|{json.dumps(theirs | rows)}"
        return layout

    def withdraw(self, call: Call) -> None:
        """The call failed on its own arguments, so its slot is free again."""
        key, stamp = self._address(call)
        self.store.set(f"{key}/withdrawn/{call._signature}", stamp)
        if self.seen.get(key, "").startswith(f"{stamp}|{call._signature}|"):
            self._swap(key, self.seen[key], "-1:0|||")

    def _is_withdrawn(self, call: Call) -> bool:
        """A peer made this very call, saw it fail and went on. Let it fail here too."""
        key, stamp = self._address(call)
        key = f"{key}/withdrawn/{call._signature}"
        return self.store.check([key]) and self.store.get(key).decode() == stamp

    def _swap(self, key: str, expected: str, value: str) -> str:
        if len(self.seen) > 16 * RING:
            self.seen.clear()
        found = self.seen[key] = self.store.compare_set(key, expected, value).decode()
        return found

    def _address(self, call: Call) -> tuple[str, str]:
        (group, src, dst, tag), number = call._slot
        return f"{group}/{src}/{dst}/{tag}/{number % RING}", f"{self.epoch}:{number}"
