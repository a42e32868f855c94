"""A client's privacy budget. Each expense is in its journal before the work starts."""

import sqlite3
from bisect import bisect_left
from dataclasses import astuple, dataclass

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.messages import BudgetStatus, PrivacyBudget
from fedunlearn.numerics.training.dp_sgd import draw_secure_normal
from fedunlearn.privacy.differential_privacy import accounting
from fedunlearn.privacy.differential_privacy.accounting import GaussianEvent, compute_epsilon
from fedunlearn.storage.client_journal import open_transaction

COUNT_NOISE = 30.0  # the sample count's deviation at ε = 1, which costs about 1% of the budget
MAX_ROUNDS = 10**7


@dataclass(frozen=True)
class SamplingPlan:
    """The parameters of DP-SGD in one run. All are derived from `noisy_sample_count`."""

    noisy_sample_count: int
    sample_rate: float
    noise_multiplier: float
    steps: int  # of one round

    @property
    def expected_batch_size(self) -> float:
        """Return the mean size of a Poisson batch, by the noisy count."""
        return self.sample_rate * self.noisy_sample_count

    def build_event(self, round_count: int) -> GaussianEvent:
        """Return the accountant's event for `round_count` rounds."""
        return GaussianEvent(self.noise_multiplier, self.sample_rate, round_count * self.steps)


class BudgetAccount:
    """A client's account for one run. Opening it for the first time fixes the run's `plan`."""

    def __init__(self, partition: RowPartition, budget: PrivacyBudget) -> None:
        accounting.require_opacus()
        self.budget = budget
        self.cap = partition.policy.budget_cap
        self.journal_path = partition.policy.get_journal_path(partition.name)
        if self.cap and budget.epsilon > self.cap.epsilon:
            raise QueryDeclinedError(
                f"Its operator caps privacy.epsilon at {self.cap.epsilon:g}.",
                code="epsilon-above-cap",
            )
        with open_transaction(self.journal_path) as journal:
            stored = journal.execute("SELECT * FROM plans WHERE run=?", [budget.run_key]).fetchone()
            if stored:
                self.plan = SamplingPlan(*stored[1:])
            else:
                self.plan = self._create_plan(journal, int((~partition.dataset.holdout).sum()))

    def spend_round(self) -> None:
        """Record one round, or raise QueryDeclinedError if it exceeds the budget or the cap."""
        with open_transaction(self.journal_path) as journal:
            self._spend_event(journal, self.plan.build_event(1))

    def compute_status(self, round_count: int) -> BudgetStatus:
        """Return the spent budget, and the ε that `round_count` further rounds would reach."""
        with open_transaction(self.journal_path) as journal:
            run_events, all_events = self._read_events(journal)
        plan, delta = self.plan, self.budget.delta
        rounds_under_budget = self._count_remaining_rounds(run_events, self.budget.epsilon, delta)
        rounds_under_cap = MAX_ROUNDS
        if self.cap:
            rounds_under_cap = self._count_remaining_rounds(all_events, *self.cap)
        spent_steps = sum(
            event.steps for event in run_events if event.noise_multiplier == plan.noise_multiplier
        )
        return BudgetStatus(
            epsilon=compute_epsilon(run_events, delta),
            epsilon_after=compute_epsilon([*run_events, plan.build_event(round_count)], delta),
            spent_rounds=spent_steps // plan.steps,
            remaining_rounds=min(rounds_under_budget, rounds_under_cap),
            remaining_rounds_under_cap=rounds_under_cap,
        )

    def _count_remaining_rounds(
        self, events: list[GaussianEvent], max_epsilon: float, delta: float
    ) -> int:
        def exceeds_limit(round_count: int) -> bool:
            next_event = self.plan.build_event(round_count)
            return compute_epsilon([*events, next_event], delta) > max_epsilon

        return bisect_left(range(1, MAX_ROUNDS), True, key=exceeds_limit)

    def _create_plan(self, journal: sqlite3.Connection, sample_count: int) -> SamplingPlan:
        budget = self.budget
        count_event = GaussianEvent(COUNT_NOISE / budget.epsilon, 1.0, 1)
        noise = count_event.noise_multiplier * float(draw_secure_normal(1))
        noisy_count = max(1, round(sample_count + noise))
        sample_rate = min(1.0, budget.batch_size / noisy_count)
        steps = max(1, round(budget.epochs / sample_rate))
        noise_multiplier = accounting.get_noise_multiplier(
            budget.epsilon, budget.delta, sample_rate, steps * budget.rounds, count_event
        )
        self._spend_event(journal, count_event)
        plan = SamplingPlan(noisy_count, sample_rate, noise_multiplier, steps)
        row = budget.run_key, *astuple(plan)
        journal.execute("INSERT INTO plans VALUES (?, ?, ?, ?, ?)", row)
        return plan

    def _spend_event(self, journal: sqlite3.Connection, event: GaussianEvent) -> None:
        run_events, all_events = self._read_events(journal)
        if self.cap and compute_epsilon([*all_events, event], self.cap.delta) > self.cap.epsilon:
            raise QueryDeclinedError(
                f"It has reached its operator's cap, ε={self.cap.epsilon:g} in all runs.",
                code="epsilon-cap-reached",
            )
        if compute_epsilon([*run_events, event], self.budget.delta) > self.budget.epsilon:
            raise QueryDeclinedError(
                f"It has spent privacy.epsilon={self.budget.epsilon:g}.", code="budget-exhausted"
            )
        journal.execute("INSERT INTO spent VALUES (?, ?, ?, ?)", (self.budget.run_key, *event))

    def _read_events(
        self, journal: sqlite3.Connection
    ) -> tuple[list[GaussianEvent], list[GaussianEvent]]:
        """Return the events of this run, and those of all runs."""
        rows = journal.execute(
            "SELECT run, noise, rate, SUM(steps) FROM spent GROUP BY run, noise, rate"
        ).fetchall()
        run_events = [GaussianEvent(*event) for key, *event in rows if key == self.budget.run_key]
        return run_events, [GaussianEvent(*event) for _, *event in rows]
