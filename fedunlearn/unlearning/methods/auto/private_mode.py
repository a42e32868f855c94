"""`auto` under differential privacy, where clients send no curvature and no scores."""

from dataclasses import replace

from fedunlearn.federation.server.federation import Federation
from fedunlearn.privacy.differential_privacy.guarantee import has_client_or_class
from fedunlearn.privacy.differential_privacy.server import query_budgets
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.finetune import Finetune
from fedunlearn.unlearning.methods.interface import MethodResult
from fedunlearn.unlearning.methods.retrain import Retrain, run_retraining


def get_planned_round_count(federation: Federation) -> int:
    """Return the number of rounds that `auto` runs if the privacy budget allows them."""
    if has_client_or_class(federation.request):
        return federation.train.rounds
    return min(Finetune().rounds, federation.train.rounds)


def run_private_auto(job: UnlearningContext) -> MethodResult:
    """Run fine-tuning or retraining, for as many of the planned rounds as the budget allows."""
    federation, planned_rounds = job.federation, get_planned_round_count(job.federation)
    budgets = query_budgets(federation, federation.clients.training_clients).values()
    rounds = min(planned_rounds, *(budget.remaining_rounds for budget in budgets))
    notes = []
    if rounds < planned_rounds:
        notes.append(f"The privacy budget allowed only {rounds} of {planned_rounds} rounds.")
    if not has_client_or_class(federation.request):
        steps = [f"Trained for {rounds} rounds without the rows. ε bounds what is left of them."]
        details = {"selected": Finetune.name, "steps": steps}
        return MethodResult(job.relearn(job.weights, rounds), details=details, notes=notes)
    steps = ["Retrained, because ε bounds single rows, and not a client or a class."]
    details = {"selected": Retrain.name, "steps": steps}
    return replace(run_retraining(job, rounds), details=details, notes=notes)
