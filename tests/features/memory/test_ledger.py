import itertools
import random
from collections import Counter

import pytest

from rankbook._core.memory_ledger import MOMENTS, MemoryBlock, MemoryLedger
from rankbook._core.records import MEMORY_KINDS


@pytest.mark.parametrize("seed", range(5))
def test_kinds_that_are_learnt_late_count_from_the_start(seed):
    chance, ledger = random.Random(seed), MemoryLedger(itertools.count().__next__)
    ledger.begin()
    live, history = {}, [{}]
    for _ in range(6000):
        block = chance.choice(list(live)) if live else None
        if block is None or len(live) < chance.randrange(30):
            block = MemoryBlock(module=("model", str(chance.randrange(3))))
            live[block] = chance.randrange(1, 1000)
        elif chance.random() < 0.3:
            ledger.relabel(block, chance.choice(MEMORY_KINDS))
            continue
        else:
            del live[block]
        ledger.stepped |= chance.random() < 0.002
        ledger.enter("forward")
        ledger.resize(block, live.get(block, 0))
        history.append(dict(live))

    moments, top, modules = ledger.breakdown()

    assert len(moments) <= 3 * MOMENTS
    assert top.allocated == max(sum(held.values()) for held in history)
    for moment in moments:
        held = history[moment.number].items()
        assert moment.sizes == [sum(n for b, n in held if b.kind == kind) for kind in MEMORY_KINDS]
    expected = Counter()
    for block, nbytes in history[top.number].items():
        expected[block.module[1]] += nbytes
    assert {name: sum(own.values()) for name, own in modules.items()} == expected
