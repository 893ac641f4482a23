import pytest

from rankbook._cluster.history.entry import STOPPED, Entry, Symptom
from rankbook._features.report.selection import standing


def cell(kind="", error="", **facts):
    return Entry("pass", symptoms=[Symptom(kind, "", "", error, "")] if kind else [], **facts)


CELLS = {
    "hang": lambda: cell("hang", called=True),
    "crash": lambda: cell("crash"),
    "interrupt": lambda: cell("error", STOPPED),
    "typo": lambda: cell("error", "NameError"),
    "typo_after_a_call": lambda: cell("error", "NameError", called=True),
    "attribute": lambda: cell("error", "AttributeError"),
    "assertion": lambda: cell("error", "AssertionError"),
    "look": cell,
    "some_ranks_talk": lambda: cell(called=True),
    "all_talk": lambda: cell(called=True, all_communicated=True),
    "warning": lambda: cell("hazard", called=True, all_communicated=True),
    "local_warning": lambda: cell("hazard", called=True),
}


@pytest.mark.parametrize(
    "story",
    [
        "*hang attribute look typo assertion",
        "*hang some_ranks_talk local_warning",
        "hang all_talk",
        "hang all_talk *assertion",
        "hang *warning",
        "hang *typo_after_a_call look",
        "hang *crash attribute",
        "hang *interrupt",
        "*assertion attribute",
        "typo *assertion",
        "typo look",
        "look *typo",
        "*warning all_talk attribute",
        "warning *assertion",
    ],
)
def test_the_starred_cell_is_the_subject(story):
    entries = {word: CELLS[word.lstrip("*")]() for word in story.split()}
    expected = next((entry for word, entry in entries.items() if word[0] == "*"), None)
    assert standing(list(entries.values()))[0] is expected
