"""Check that the clients' privacy budgets allow a command, and record the spent epsilon."""

import math
from dataclasses import replace
from typing import ClassVar, Protocol

from fedunlearn.core.check_results import Check
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.notes import Notes
from fedunlearn.federation.server.federation import Federation
from fedunlearn.messages import BudgetStatus
from fedunlearn.privacy.differential_privacy.guarantee import has_client_or_class
from fedunlearn.privacy.differential_privacy.server import query_budgets
from fedunlearn.storage.run_directory import Manifest, RunDirectory
from fedunlearn.storage.run_state import RunState

NO_SCORES_NOTE = "Under differential privacy clients send no scores."
SPENT_EPSILON_PREFIX = "Each client has spent at most ε="


class BudgetedMethod(Protocol):
    """The part of an unlearning method that determines its privacy cost."""

    name: str
    adapts_to_privacy_budget: ClassVar[bool]

    def get_private_round_count(self, federation: Federation) -> int:
        """Return the number of rounds that the method spends of each client's budget."""
        ...


def require_training_budget(
    config: Config, directory: RunDirectory, federation: Federation
) -> None:
    """Raise an `InputError` if the remaining training rounds exceed a client's budget.

    Rounds that were planned earlier may use `privacy.reserve`, because a crash can repeat some.
    """
    if not federation.privacy.has_budget:
        return
    round_count, reserve = config.train.rounds, config.privacy.reserve
    if directory.exists:
        manifest = directory.read_manifest()
        round_count -= manifest.total_round_count
        if config.train.rounds <= manifest.config["train"]["rounds"]:
            reserve = 0
    budgets = _query_verified_budgets(directory, federation, round_count)
    allowed_rounds = {}
    for name, budget in budgets.items():
        reserved_rounds = reserve * (budget.remaining_rounds + budget.spent_rounds)
        allowed_rounds[name] = max(0, math.floor(budget.remaining_rounds - reserved_rounds + 1e-6))
    exhausted = sorted(name for name, count in allowed_rounds.items() if count < round_count)
    if not exhausted:
        return
    is_capped = any(b.remaining_rounds == b.remaining_rounds_under_cap for b in budgets.values())
    condition = f", if privacy.reserve={reserve:g} is to stay for requests" if reserve else ""
    remedy = "An operator's cap is the limit." if is_capped else "Raise privacy.epsilon."
    raise InputError(
        f"Training needs {round_count} more rounds, but the privacy budget of"
        f" {format_list(exhausted)} allows {min(allowed_rounds.values())}{condition}. {remedy}",
        code="training-exceeds-budget",
    )


def require_request_budget(
    config: Config, directory: RunDirectory, federation: Federation, method: BudgetedMethod
) -> None:
    """Raise an `InputError` that lists the options if `method` exceeds a client's budget."""
    if not federation.privacy.has_budget:
        return
    round_count = method.get_private_round_count(federation)
    budgets = _query_verified_budgets(directory, federation, round_count)
    remaining_rounds = min(budget.remaining_rounds for budget in budgets.values())
    if remaining_rounds >= round_count or (method.adapts_to_privacy_budget and config.accept):
        return
    required_epsilon = max(
        math.ceil(100 * max(budget.epsilon_after for budget in budgets.values())) / 100,
        config.privacy.epsilon or 0,
    )
    capped_clients = sorted(
        name for name, budget in budgets.items() if budget.remaining_rounds_under_cap < round_count
    )
    cap_note = ""
    if capped_clients:
        cap_note = f" The operators of {format_list(capped_clients)} must first raise their caps."
    if not has_client_or_class(federation.request):
        fallback = f"train for {remaining_rounds} rounds, and rely on each row's ε bound"
    elif remaining_rounds:
        fallback = f"retrain for only {remaining_rounds} rounds, which is exact but costs accuracy"
    else:
        fallback = "go back to the untrained model"
    raise InputError(
        f"The privacy budget is spent: method={method.name} needs {round_count} rounds, and"
        f" {remaining_rounds} are left. The choices are:\n"
        f"- privacy.epsilon={required_epsilon:g}, which weakens the guarantee for the retained"
        f" rows.{cap_note}\n- method=auto accept=true, to {fallback}.",
        code="request-exceeds-budget",
    )


def record_spent_epsilon(
    config: Config, run: RunState, notes: Notes, federation: Federation, manifest: Manifest
) -> Manifest:
    """Return `manifest` with each client's spent epsilon, and add a note that states the maximum.

    A withdrawing client that is unavailable counts as having spent its whole budget.
    """
    if (max_epsilon := config.privacy.epsilon) is None:
        return manifest
    spent_epsilon, stored_privacy = dict(manifest.epsilon), manifest.config["privacy"]
    for name in set(federation.request.clients) - {*federation.clients, *run.forgotten.clients}:
        spent_epsilon[name] = max(
            spent_epsilon.get(name, 0), stored_privacy["epsilon"], max_epsilon
        )
    for name, budget in query_budgets(federation, sorted(federation.clients)).items():
        spent_epsilon[name] = max(spent_epsilon.get(name, 0), budget.epsilon)
    notes[:] = [note for note in notes if not note.startswith(SPENT_EPSILON_PREFIX)]
    notes.add(
        f"{SPENT_EPSILON_PREFIX}{max(spent_epsilon.values()):.2f} of {max_epsilon:g}, at"
        f" δ={config.privacy.delta:g}. So the presence of one row changes the probability of any"
        " observation by at most a factor of e^ε, plus δ."
    )
    return replace(
        manifest,
        epsilon=dict(sorted(spent_epsilon.items())),
        config=manifest.config | {"privacy": stored_privacy | {"epsilon": max_epsilon}},
    )


def explain_unmeasured_checks(checks: list[Check], federation: Federation) -> list[Check]:
    """Return `checks`, with the reason in each unmeasured one if the clients send no scores."""
    if federation.privacy.sends_scores:
        return checks
    return [
        replace(check, note=NO_SCORES_NOTE) if check.value is None else check for check in checks
    ]


def _query_verified_budgets(
    directory: RunDirectory, federation: Federation, round_count: int
) -> dict[str, BudgetStatus]:
    """Return the training clients' budgets. None may report less than the run has recorded."""
    budgets = query_budgets(federation, federation.clients.training_clients, round_count)
    recorded = directory.read_manifest().epsilon if directory.exists else {}
    reset_clients = sorted(
        name for name, budget in budgets.items() if budget.epsilon < recorded.get(name, 0) - 1e-6
    )
    if reset_clients:
        raise FedUnlearnError(
            f"These clients have lost the record of what they spent: {format_list(reset_clients)}."
            " Restore their state directories, or add them to request.clients."
            " Nothing was changed.",
            code="budget-record-lost",
        )
    return budgets
