"""Holds back mismatched calls, on which gloo would abort or compute a wrong result.

The first rank to reach a sequence number writes its call's signature where all can see it, and the
others compare theirs with it. No rank waits unless they differ.
"""

import hashlib
import json
from functools import lru_cache
from pathlib import Path

import torch.distributed as dist

from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._diagnose import mismatch
from rankbook._rank.watch.shared_table import SharedTable

# Keys are reused in a ring, so that a long loop takes no more room. A rank that lags a peer by
# more calls than this goes unchecked.
RING = 1024
# Its stamp sorts before all others.
_EMPTY = "-||"
# The members for which an entry of the table has a bit each.
_MOST_EVEN = 256
# Of an epoch and a call's number. The widths are fixed, so a later stamp is a greater string.
_stamp = "{:06x}:{:012x}".format


def _short(text: str, most: int = 40) -> str:
    return text if len(text) <= most else hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


@lru_cache(maxsize=4096)
def _entry(terms: tuple[str, ...], layout: str) -> str:
    """All but its stamp."""
    signature, *unit = terms
    carried = [_short(unit[0], 0), unit[1]] if unit else []
    return f"|{'#'.join([_short(signature), *carried])}|{_short(layout, 16)}"


@lru_cache(maxsize=1024)
def _row(channel: Channel) -> str:
    return "/".join(map(str, channel))


class Guard:
    """Entries read 'stamp|signature|layout', and for splits 'stamp|rows|' or 'stamp|bits|size'.

    The signature of a call of FSDP2's ends in '#name#age' of its unit.
    """

    def __init__(self, store: dist.Store, shared_file: Path | None) -> None:
        self.store = store
        self.swap = (SharedTable(shared_file, store) if shared_file else store).compare_set
        self.has_table = bool(shared_file)
        self.epoch = 0
        # The last value seen under each key, which a write must name.
        self.seen: dict[str, str] = {}

    def claim(self, call: Call, layout: str = "") -> bool | None:
        """None if the call disagrees with a peer's. Otherwise, whether the layouts differ."""
        channel, number = call._sequence
        key, stamp = f"{_row(channel)}/{number % RING}", _stamp(self.epoch, number)
        mine = stamp + _entry(mismatch.terms(call) if call._unit else (call._signature,), layout)
        # Write over an older call's entry, unless a peer has been here or has long gone past.
        entry, layouts_differ = self.seen.get(key, ""), False
        if entry.startswith(f"{stamp}|"):
            entry = ""
        elif len(self.seen) > 16 * RING:
            self.seen.clear()
        while (entry := self.swap(key, entry, mine).decode()) != mine:
            theirs, signature, layout = entry.split("|")
            if theirs == stamp:
                _, own_signature, own_layout = mine.split("|")
                if mismatch.terms_differ(own_signature.split("#"), signature.split("#")):
                    self.seen[key] = entry
                    return False if self._is_withdrawn(call) else None
                layouts_differ = layout != own_layout
            if theirs >= stamp:
                break
        self.seen[key] = entry
        if splits := call._splits:
            me, (sent, awaited) = call.members.index(call.rank), splits
            if sent[me] != awaited[me]:
                return None
            sizes = {*sent, *awaited}
            size, even = self._join_even(f"even/{key}", stamp, me, sizes, len(sent))
            is_even = even >> me & 1 and sizes == {size}
            if not (is_even or self._splits_agree(key, stamp, me, splits, size, even)):
                return None
        return layouts_differ

    def _splits_agree(
        self, key: str, stamp: str, me: int, splits: mismatch.Splits, size: int, even: int
    ) -> bool:
        """Each member checks its splits against those of the members before it, and adds them.

        `size` and `even` are what `_join_even` gave.
        """
        sent, awaited = splits
        others = (n for n in range(len(sent)) if even >> n & 1 and n != me)
        if any(sent[n] != size or awaited[n] != size for n in others):
            return False
        key = f"{key}/splits"
        entry = self.seen.get(key, "")
        entry = "" if entry.startswith(f"{stamp}|") else entry
        while True:
            theirs, text, _ = (entry or _EMPTY).split("|")
            if theirs > stamp:
                return True
            rows = json.loads(text) if theirs == stamp else {}
            earlier = rows.keys() - {str(me)}
            if any(mismatch.splits_differ(me, splits, int(n), rows[n]) for n in earlier):
                return False
            wanted = f"{stamp}|{json.dumps(rows | {str(me): splits})}|"
            entry = self.seen[key] = self.store.compare_set(key, entry, wanted).decode()
            if entry == wanted:
                return True

    def _join_even(
        self, key: str, stamp: str, me: int, sizes: set[int], members: int
    ) -> tuple[int, int]:
        """Splits are too long for the table, unless they all have one size. Members with such
        splits enter only a bit, until one with others closes the entry.

        Returns the size, and the bits of the members that are in.
        """
        if not self.has_table or members > _MOST_EVEN:
            return 0, 0
        entry = self.seen.get(key) or _EMPTY
        entry = _EMPTY if entry.startswith(f"{stamp}|") else entry
        while True:
            theirs, bits, size = entry.split("|")
            if theirs > stamp:
                return 0, 0
            if theirs < stamp:
                bits, size = "0", str(min(sizes))
            even = int(bits.lstrip("!"), 16)
            if not bits.startswith("!"):
                bits = f"{even | 1 << me:x}" if sizes == {int(size)} else f"!{even:x}"
            wanted = f"{stamp}|{bits}|{size}"
            entry = self.seen[key] = self.swap(key, entry, wanted).decode()
            if entry == wanted:
                return int(size), int(bits.lstrip("!"), 16)

    def barrier(self, call: Call, parties: int, step: int) -> bool:
        """Whether all the parties have arrived at a call's store barrier.

        A `step` of 1 counts this rank in. One of -1 cancels the barrier, unless all have arrived.
        """
        key, stamp = self._address(call._sequence)
        key = f"barrier/{key}"
        entry = self.swap(key, "", _EMPTY).decode()
        while True:
            theirs, number, _ = entry.split("|")
            count = int(number) if theirs == stamp else parties * (theirs > stamp)
            if not (step and 0 <= count < parties):
                return count >= parties
            mine = f"{stamp}|{count + 1 if step > 0 else -1}|{call.rank}"
            entry = self.swap(key, entry, mine).decode()
            step = 0 if entry == mine else step

    def peek(self, sequence: SequenceNumber) -> str | None:
        """A message's signature if its number has been claimed, or '' if that is long past."""
        key, stamp = self._address(sequence)
        theirs, signature, _ = self.swap(key, "", _EMPTY).decode().split("|")
        if theirs == stamp:
            return signature
        return "" if theirs > stamp else None

    def withdraw(self, call: Call) -> None:
        """The call failed on its own arguments, so its sequence number is free again."""
        key, stamp = self._address(call._sequence)
        self.store.set(f"{key}/withdrawn/{call._signature}", stamp)
        if self.seen.get(key, "").startswith(f"{stamp}|{_short(call._signature)}"):
            self.swap(key, self.seen.pop(key), _EMPTY)
        entry = self.seen.pop(f"even/{key}", "")
        while entry.startswith(f"{stamp}|"):
            _, bits, size = entry.split("|")
            rest = int(bits.lstrip("!"), 16) & ~(1 << call.members.index(call.rank))
            wanted = f"{stamp}|{'!' * bits.startswith('!')}{rest:x}|{size}"
            entry = self.swap(f"even/{key}", entry, wanted).decode()
            entry = "" if entry == wanted else entry
        if splits := self.seen.pop(f"{key}/splits", ""):
            self.store.compare_set(f"{key}/splits", splits, _EMPTY)

    def _is_withdrawn(self, call: Call) -> bool:
        """A peer made this very call, saw it fail and went on. Let it fail here too."""
        key, stamp = self._address(call._sequence)
        key = f"{key}/withdrawn/{call._signature}"
        return self.store.check([key]) and self.store.get(key).decode() == stamp

    def _address(self, sequence: SequenceNumber) -> tuple[str, str]:
        channel, number = sequence
        return f"{_row(channel)}/{number % RING}", _stamp(self.epoch, number)
