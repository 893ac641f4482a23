"""Updates a stored report's code to today's package.

A pushed value of rankbook's own, such as a sweep, is written as code that names its class by a
private module. When such a module or class moves, it gets a row here, the longer name first.
"""

import re

# The first row that fits is used, so a name comes before its module.
_MOVED = {
    "_records.Kind": "_core.findings.Kind",
    "_core.records.Kind": "_core.findings.Kind",
    "_records": "_core.records",
    "_protocol": "_core.protocol",
    "_memory_log": "_features.memory.log",
    "_sweep.result": "_features.sweep.result",
    "_sweep_curves": "_core.curves",
    "_figures.theme": "_plot.theme",
    "_notebook.exercise.verdict.Row": "_features.exercises.verdict.RankResult",
    "_notebook.exercise.verdict": "_features.exercises.verdict",
    "_features.exercises.verdict.Row": "_features.exercises.verdict.RankResult",
    "_features.sweep.curves": "_core.curves",
    "_features.traffic.figure": "_views.traffic.figure",
}
_NAME = re.compile(rf"\brankbook\.({'|'.join(map(re.escape, _MOVED))})\b")


def migrated(code: str) -> str:
    return _NAME.sub(lambda found: f"rankbook.{_MOVED[found[1]]}", code)
