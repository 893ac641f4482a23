"""The comparison, as an experiment on copies: which runs are made, and what each is given.

A first short run shows the reference's tensors. The next has the ranks' samples, and any data that
still differs is given to one more. The last ones add noise, to measure the rounding error.
"""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np

from rankbook._core.options import MAX_STEPS
from rankbook._features.audit.compare import metrics, observations, parity, patterns, rates, start
from rankbook._features.audit.compare.matching import Array, match_tensors
from rankbook._features.audit.compare.measure import (
    Comparison,
    TensorError,
    noise_size,
    rows_at,
    training_rows,
)
from rankbook._features.audit.compare.observations import NotChecked, TracedTensor
from rankbook._features.audit.compare.values import value_rows
from rankbook._features.audit.config import DETAILED_STEPS, RunConfig
from rankbook._features.audit.records import FINAL, GRADIENT, LOADED, Log
from rankbook._features.audit.runs import data
from rankbook._features.audit.runs.earlier import Replay
from rankbook._features.audit.runs.reference import ReferenceRun, ReferenceRunError

# The sign and the seed of the noise in each run. Where a number lies on the edge of a decision,
# such as a ReLU's zero or the sign that Adam takes, one of two opposite noises tips it over.
TRIALS = (1, 0), (-1, 0), (1, 1), (-1, 1)
# The steps of a short run with noise. The second shows what the first update makes of the noise.
SHORT = 2
# With a usual error above this, a short run would not be enough.
CLOSE = 1e-3


class Experiment:
    def __init__(
        self, runs: ReferenceRun, real: list[Log], replay: Replay, entitled: set[int]
    ) -> None:
        self.runs, self.real, self.replay, self.entitled = runs, real, replay, entitled
        self.options = runs.task.cell.options
        self.same_code = not self.options.reference
        # The ranks' side: the real run, or a second one.
        self.logs = real
        self.load = functools.lru_cache(maxsize=256)(self._load)
        self.trains = any(step.backwards for log in real for step in log.steps)
        self.no_dropout = False
        # The reference's optimizer steps before the ranks' first, or the other way round.
        self.offset = self.skip = 0
        # For a resumed run: the step of the reference's whose batch it begins with instead.
        self.repeats: int | None = None
        self.overlap: TracedTensor | None = None
        self.supply, self.loss_scale, self.own_rates = data.Supply(), 1.0, False
        # Why the reference could not be given some data.
        self.refusal = ""

    def _load(self, digest: str) -> Array:
        return np.load(Path(self.runs.store, digest), mmap_mode="r")  # type: ignore[no-any-return]

    def carry_out(self) -> None:
        dropout = any(step.masks for log in self.real for step in log.steps)
        if dropout and self.options.against != len(self.real):
            self._repeat_ranks()
        self._scout()
        if not self.same_code:
            self._align()
        masks = [[log.steps[0].masks for log in logs] for logs in (self.logs, self.scouts)]
        if any(map(any, masks)) and masks[0] != masks[1] and not self.no_dropout:
            self._repeat_ranks()
            self._scout()
        self._choose_start()
        self._give_data()
        self._measure()
        if self._allow_for_convention():
            self.comparison = self._compared(self._run("running the reference"))
            self._measure()
        self.metrics = metrics.compare(self.comparison, self.rows, self._scrambled)

    def _base(self, log: Log, steps: int, last: int | None) -> RunConfig:
        theirs = [each.counters for each in self.real]
        shared = [n for n in self.replay.counters if len({own.get(n) for own in theirs}) == 1]
        counters = {name: theirs[0][name] for name in shared}
        folder = str(self.runs.store)
        return RunConfig(folder, log.generators, counters, steps, last, no_dropout=self.no_dropout)

    def _repeat_ranks(self, skip: int = 0) -> None:
        self.no_dropout |= not skip or any(step.masks for log in self.real for step in log.steps)
        if self.runs.lab.settings.machines > 1:
            raise ReferenceRunError("dropout can be switched off only in a lab on one machine.")
        last = None if self._goes_to_the_end(self.real) else self.options.steps
        configs = [self._base(log, self.options.steps, last) for log in self.real]
        configs = [
            dataclasses.replace(each, as_rank=True, skip=skip or max(0, -self.offset))
            for each in configs
        ]
        self.logs = self.runs.run(
            configs, "running the ranks again" + " without dropout" * self.no_dropout
        )

    def _goes_to_the_end(self, logs: list[Log]) -> bool:
        """That is worth its time if there is a result there to compare."""
        evaluates = any(log.evaluations for log in logs)
        return (
            bool(self.options.compare) or not logs[0].went_on or (evaluates and not logs[0].outran)
        )

    def _first_configs(self, steps: int) -> list[RunConfig]:
        # As many processes as there are ranks each begin as their rank did.
        size, alike = self.options.against, self.options.against == len(self.real)
        own = [self._base(self.real[process * alike], steps, steps) for process in range(size)]
        for process, config in enumerate(own):
            config.skip, config.detailed = self.skip, 0
            config.generators = config.generators * (alike or not process)
        return own

    def _scout(self) -> None:
        self.scouts = self.runs.run(self._first_configs(1), "matching the tensors")
        if any(log.local_tensors for log in self.logs) and not self.skip:
            _check_has_model(self.scouts)
        self.matching, self.alone = match_tensors(self.logs, self.scouts, self.load), self.scouts[0]
        own_data = Comparison(
            self.logs, self.scouts, self.matching, self.load, self._noise(self.scouts)
        )
        self.overlap = observations.overlap(own_data)
        if self.same_code or (not self.offset and observations.first_other_data(own_data) == 0):
            self.supply = data.join_samples(self.logs, self.scouts)
        met = 1 + max((p.step for log in self.logs for p in log.local_tensors.values()), default=0)
        if met > 1:
            # A later model is met at the same step only if the epochs are as long as the ranks'.
            configs = [self._with_data(each, n) for n, each in enumerate(self._first_configs(met))]
            self.scouts = self.runs.run(configs, "matching the tensors")
            self.matching = match_tensors(self.logs, self.scouts, self.load)

    def _align(self) -> None:
        """One of the two runs may have resumed from a later step of the other."""
        ahead = start.optimizer_count(self.logs) - start.optimizer_count(self.scouts)
        loaded = any(
            p.origin.how == LOADED for log in self.logs for p in log.local_tensors.values()
        )
        if self.replay.trained and not self.runs.entry.script:
            return
        if ahead < 0:
            self.offset = ahead
            self._repeat_ranks(-ahead)
            if not self.logs[0].recorded:
                raise ReferenceRunError(
                    f"the reference run begins after step {-ahead}, and the ranks end before it."
                )
        elif ahead or (loaded and not self.matching.certain):
            self._find_resumed_step(ahead, search=loaded)
        if self.offset:
            self.supply = data.Supply()
            self._scout()

    def _find_resumed_step(self, count: int, search: bool) -> None:
        """By the weights, or else by the optimizer's `count`, which a bad resume may have lost."""
        for steps in [count + 1] * bool(count) + [MAX_STEPS] * search:
            configs = [
                dataclasses.replace(each, views=self.matching.views[process], no_dropout=False)
                for process, each in enumerate(self._first_configs(min(steps, MAX_STEPS)))
            ]
            course = self.runs.run(configs, "looking for the step at which the ranks resume")
            found = start.nearest_step(self.logs, course, self.matching)
            if found or not course[0].outran:
                break
        self.offset = found or count
        if course[0].recorded <= self.offset > 0 and not course[0].outran:
            raise ReferenceRunError(
                f"the ranks resume after step {self.offset}, and the reference run ends "
                "before that."
            )
        self.skip = sum(each.step < self.offset for each in course[0].updates)
        self.skip += max(0, self.offset - len(course[0].steps))
        self.repeats = observations.step_with_the_same_rows(self.logs, course, self.offset)

    def _choose_start(self) -> None:
        @functools.cache
        def again() -> list[Log]:
            configs = self._first_configs(max(log.recorded for log in self.scouts))
            configs = [self._with_data(each, process) for process, each in enumerate(configs)]
            configs[0].generators = self.real[-1].generators
            return self.runs.run(configs, "seeing whether the starting weights are random")

        def is_random(key: tuple[int, int]) -> bool:
            one, other = (logs[key[0]].local_tensors.get(key[1]) for logs in (self.scouts, again()))
            return bool(one and other and one.digest != other.digest)

        before = self.replay.trained and not self.runs.entry.script
        known = start.Circumstances(self.same_code, before, bool(self.offset), is_random)
        self.start = start.compare(self.logs, self.scouts, self.matching, self.load, known)

    def _with_data(self, config: RunConfig, process: int) -> RunConfig:
        supply = self.supply
        config.joints, config.lengths = (
            supply.joints.get(process, {}),
            supply.lengths.get(process, {}),
        )
        config.sources, config.arguments = (
            supply.sources.get(process, {}),
            supply.arguments.get(process, {}),
        )
        config.batch_norms = {name for log in self.logs for name in log.batch_norms}
        config.owners = data.owners(self.logs) if config.batch_norms else []
        return config

    def configs(self) -> list[RunConfig]:
        count, found = len(self.logs[0].steps), []
        # A reference with larger batches than its own would go on for more steps than the ranks.
        ends = self._goes_to_the_end(self.logs) and not self.logs[0].outran
        last = None if self.options.compare else count + 1 if ends else self.options.steps
        for process, config in enumerate(self._first_configs(self.options.steps)):
            config.last, config.views = last, self.matching.views[process]
            config.detailed = DETAILED_STEPS
            config.given = self.start.given.get(process, {})
            config.settings = [{} for _ in range(count)]
            for (own, tensor), holders in self.matching.holders.items():
                for each in reversed(holders) if own == process else ():
                    for wanted, step in zip(
                        config.settings, self.logs[each.rank].steps, strict=False
                    ):
                        if known := step.settings.get(each.local_tensor.number):
                            only_rate = {"lr": known["lr"]} if "lr" in known else {}
                            wanted[tensor] = only_rate if self.supply.growth == 1 else known
            config.use_settings, config.loss_scale = not self.own_rates, self.loss_scale
            found.append(self._with_data(config, process))
        return found

    def _run(self, purpose: str, **changes: object) -> list[Log]:
        configs = [dataclasses.replace(each, **changes) for each in self.configs()]  # type: ignore[arg-type]
        return self.runs.run(configs, purpose)

    def _noise(self, references: list[Log]) -> float:
        stored = [p for log in self.logs for p in log.local_tensors.values()]
        stored += [value.local_tensor for log in self.logs for value in log.values.values()]
        eps = max(log.eps for log in [*self.logs, *references])
        return noise_size(eps or max((each.eps for each in stored), default=0))

    def _compared(self, references: list[Log]) -> Comparison:
        supply = self.supply
        return Comparison(
            *(self.logs, references, self.matching, self.load, self._noise(references), []),
            *(supply.growth, bool(supply.sources), bool(supply.arguments), supply.withheld),
            self.runs.task.result.calls,
        )

    def _give_data(self) -> None:
        try:
            self.comparison = self._compared(self._run("running the reference"))
        except ReferenceRunError:
            if not self.supply.joints or self.runs.timed_out:
                raise
            self.supply = data.Supply()
            self.comparison = self._compared(self._run("running the reference"))
        # The first step in which the model gets other data in the reference run.
        self.first_other = observations.first_other_data(self.comparison, only_arguments=True)
        for arguments in (False, True):
            step = observations.first_other_data(self.comparison, only_arguments=arguments)
            if step is None or self.overlap:
                return
            before, references = self.supply, self.comparison.references
            self.supply = data.copied(before)
            self.supply.has_inputs = self.first_other is None
            data.add_tensors(self.supply, self.logs, references, self.same_code, arguments)
            if (self.supply.sources, self.supply.arguments) == (before.sources, before.arguments):
                self.comparison.withheld = self.supply.withheld
                continue
            try:
                self.comparison = self._compared(
                    self._run("running the reference on the ranks' data")
                )
            except ReferenceRunError:
                self.supply, self.comparison.withheld = before, True
                self.refusal = (
                    "The reference run failed when it was given the ranks' batches as one."
                )
                return

    def _measure(self) -> None:
        comparison = self.comparison
        if self._agrees_within_early_rounding():
            return
        for sign, seed in TRIALS:
            noise = {"noise": sign * comparison.noise, "seed": seed, "in_sums": not self.trains}
            comparison.perturbed.append(self._run("measuring rounding error", **noise))
            self.rows = training_rows(comparison) + value_rows(comparison, self.entitled)
            if self._is_settled(parity.first_off(comparison, self.rows)):
                return

    def _agrees_within_early_rounding(self) -> bool:
        """A tolerance only grows with the steps, so that of the first ones is often enough."""
        whole = self.comparison
        if not self.trains or whole.steps <= 2 * SHORT or self.options.compare:
            return False
        last = [row.error for row in rows_at(whole, whole.steps - 1, FINAL)]
        schedule = rates.compare(whole, may_scale=False)
        if not last or np.median(last) > CLOSE or (schedule and schedule.first):
            return False
        if metrics.needs_tolerance(whole):
            return False
        limits = {"steps": SHORT, "last": SHORT, "detailed": 1}
        run = self._run("measuring rounding error", noise=whole.noise, **limits)
        short = dataclasses.replace(whole, perturbed=[run], noisy_steps=SHORT)
        rows = training_rows(short)
        if any(row.off for row in rows):
            return False
        self.comparison, self.rows = short, rows
        return True

    def _is_settled(self, row: TensorError | None) -> bool:
        if row is None or row.error > max(0.05, 100 * row.tolerance):
            return True
        return isinstance(parity.explain(self.comparison, row, self.rows, self.start), NotChecked)

    def _allow_for_convention(self) -> bool:
        """A gradient may rightly be scaled, if the learning rate or the batch makes up for it."""
        row, references = parity.first_off(self.comparison, self.rows), self.comparison.references
        if not (row and row.kind == GRADIENT and (times := patterns.scale(row))):
            return False
        pairs = [pair[1:] for own in references[0].rates.values() for pair in own if pair[2]]
        if pairs and math.isclose(times * pairs[0][0], pairs[0][1], rel_tol=0.01):
            self.own_rates = True
        elif math.isclose(times * self.supply.growth, 1, rel_tol=0.01) and self._loss_is_a_sum():
            self.loss_scale = 1 / self.supply.growth
        return self.own_rates or self.loss_scale != 1

    def _loss_is_a_sum(self) -> bool:
        """On rank 0's batch alone, the reference then has rank 0's loss."""
        ours, joined = self.logs[0].steps[0].loss, self.comparison.references[0].steps[0].loss
        mean = np.mean([log.steps[0].loss or 0 for log in self.logs])
        if not (ours and joined and math.isclose(joined, mean * self.supply.growth, rel_tol=0.01)):
            return False
        whole, self.supply = self.supply, data.first_rank_only(self.supply)
        try:
            alone = self._run("seeing whether the loss is a sum", steps=1, last=1)[0].steps[0].loss
        finally:
            self.supply = whole
        return alone is not None and math.isclose(alone, ours, rel_tol=0.01)

    def _scrambled(self) -> list[Log] | None:
        counts = [max(1, count // 2) for count in self.comparison.references[0].evaluations]
        try:
            return self._run("seeing which numbers are metrics", scrambled=counts)
        except ReferenceRunError:
            return None


def _check_has_model(scouts: list[Log]) -> None:
    if not any(log.local_tensors or log.values for log in scouts):
        last = scouts[0].printed.strip().rpartition("\n")[2]
        raise ReferenceRunError(
            f"the reference run, with a world_size of {len(scouts)}, ended without using a model."
            + f" It last printed:\n  {last[:200]}" * bool(last)
            + "\nIf the program needs more ranks, give their number as against= (--against)."
        )
