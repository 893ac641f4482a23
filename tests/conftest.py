import pytest
from hypothesis import settings

import rankbook

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def labs():
    """`labs(4)` is a running lab of 4 CPU ranks, shared by all tests that ask for the same."""
    running = {}

    def get(ranks, **options):
        key = ranks, repr(options)
        if key not in running:
            preload = ["torch._dynamo"] if ranks in (2, 3) else []
            running[key] = rankbook.Lab(ranks, device="cpu", seed=0, preload=preload, **options)
        return running[key]

    yield get
    for lab in running.values():
        lab.stop()
