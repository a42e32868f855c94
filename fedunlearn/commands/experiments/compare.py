"""The commands `run` and `compare`: methods side by side with retraining."""

from dataclasses import replace

from fedunlearn.commands.commit import commit_request, save_model_copy
from fedunlearn.commands.context import Context
from fedunlearn.commands.experiments import EXPERIMENT_OPTIONS
from fedunlearn.commands.experiments.audit_checks import drop_inconclusive_forgetting_checks
from fedunlearn.commands.experiments.audit_metrics import fill_result
from fedunlearn.commands.experiments.audit_sets import AuditSets, collect_audit_sets
from fedunlearn.commands.experiments.comparison import Comparison
from fedunlearn.commands.experiments.custom_metrics import add_custom_metrics, load_custom_metrics
from fedunlearn.commands.experiments.evaluator import ModelEvaluation, ModelEvaluator
from fedunlearn.commands.experiments.references import (
    relearn_retained_rows,
    reseed_context,
    train_reference,
    use_separate_budget,
)
from fedunlearn.commands.experiments.shadows import train_shadows
from fedunlearn.commands.experiments.studies import (
    check_studies,
    run_malicious_requests,
    run_studies,
)
from fedunlearn.commands.forget import ALREADY_PROCESSED
from fedunlearn.commands.setup.preflight import prepare_federation, resolve_request
from fedunlearn.commands.setup.unlearning_context import build_unlearning_context
from fedunlearn.commands.train import build_training_result, ensure_trained
from fedunlearn.core.config.method_registry import build_method
from fedunlearn.core.config.schema import IMAGE_SETS
from fedunlearn.core.config.variants import expand_method_variants
from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.core.metrics import POINTS, Metric
from fedunlearn.core.results import (
    ORIGINAL,
    RETRAINED,
    SECOND_RETRAINED,
    Guarantee,
    ModelResult,
    Results,
)
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.record_index import RecordIndex
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.privacy.differential_privacy.budget_checks import require_request_budget
from fedunlearn.reporting import summaries
from fedunlearn.reporting.glossary import REFERENCES
from fedunlearn.reporting.plotting import Picture
from fedunlearn.reporting.result_files import render_result_files
from fedunlearn.runtime.engines.simulation import start_engine
from fedunlearn.unlearning.checked_result import (
    CheckedResult,
    check_result,
    run_and_check_method,
)
from fedunlearn.unlearning.checks.evaluation import compute_metrics, evaluate_models
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.interface import Method, MethodResult

DEMO_CLASS = 7
DEMO_BASELINE = "reset"  # the method of Balordi et al.
DEMO_OPTIONS = replace(EXPERIMENT_OPTIONS, extends_training=True)


def run_demo(context: Context) -> Results:
    """Run the command `run`: train, honor the request, and audit the result against retraining."""
    is_classifier = get_task_class(context.config.task["name"]).is_classifier
    baselines = []
    if context.config.request.is_empty and context.config.data.name in IMAGE_SETS and is_classifier:
        context = context.replace_settings("request", classes=[DEMO_CLASS])
        if "method.name" not in context.explicit_keys and not context.config.privacy.epsilon:
            baselines = [build_method({"name": DEMO_BASELINE})]
    context = context.enable_history_for([context.config.method])
    config = context.config
    methods = [config.method, *baselines]
    full_federation = prepare_federation(context, methods)
    federation = resolve_request(context, full_federation, methods)
    if not federation.request:
        return Results(command="run", headline=ALREADY_PROCESSED)
    job, audit_sets = _prepare_experiment(context, full_federation, federation, methods)
    require_request_budget(context.config, context.run.directory, job.federation, config.method)
    checked_results = [run_and_check_method(job, method) for method in methods]
    models, pictures = _run_audit(context, job, audit_sets, checked_results)
    return commit_request(context, job, checked_results[0], models, keep=True, pictures=pictures)


def run_compare(context: Context) -> Results:
    """Run the command `compare`: audit each method against retraining, and commit no model."""
    has_history = not context.run.directory.exists or (
        context.history.is_complete and not context.run.forgotten - context.run.inheritance.request
    )
    privacy = context.config.privacy
    has_history = has_history and (not privacy.secure or "history" in privacy.reveal)
    variants = expand_method_variants(context.config, context.explicit_keys, has_history)
    methods = list(variants.values())
    context = context.enable_history_for(methods)
    full_federation = prepare_federation(context, methods)
    federation = resolve_request(context, full_federation, methods)
    if not federation.request:
        raise InputError(
            "All of this request was honoured before, so there is nothing to compare.",
            code="already-forgotten",
        )
    job, audit_sets = _prepare_experiment(context, full_federation, federation, methods)
    checked_results, failed_results = [], []
    for name, settings in variants.items():
        try:
            with context.progress.stage(name):
                checked_results.append(
                    run_and_check_method(use_separate_budget(job), settings, name)
                )
        except FedUnlearnError as error:  # a divergence is a result of the comparison
            failed_results.append(ModelResult(name=name, error=str(error)))
    models, pictures = _run_audit(context, job, audit_sets, checked_results)
    request_description = federation.request.describe(federation.spec.labels)
    results = Results(
        command="compare",
        request=request_description,
        headline=summaries.format_comparison_headline(
            request_description,
            [checked_result.result for checked_result in checked_results] + failed_results,
        ),
        notes=context.notes,
        score=federation.task.metric.name,
        models=models + failed_results,
        epsilon=context.run.directory.read_manifest().epsilon,
    )
    context.run.directory.commit(
        context.run.directory.read_manifest(), render_result_files(results, pictures)
    )
    return results


def _prepare_experiment(
    context: Context, full_federation: Federation, federation: Federation, methods: list[Method]
) -> tuple[UnlearningContext, AuditSets]:
    load_custom_metrics(context.config.audit)  # fail on an invalid name before training
    audit_sets = collect_audit_sets(context, federation)
    check_studies(context, federation, audit_sets)
    if context.data.test is None:
        context.notes.add("There is no data.test, so the clients' holdout rows serve as test data.")
    if full_federation.privacy.has_budget:
        context.notes.add(
            "ε covers the run's models, and not this experiment's others or its audit."
        )
    if ensure_trained(context, full_federation):
        federation = resolve_request(
            context,
            full_federation.with_scope(records=RecordIndex.from_directory(context.run.directory)),
            methods,
        )
    start_engine(federation)
    return build_unlearning_context(context, federation), audit_sets


def _run_audit(
    context: Context,
    job: UnlearningContext,
    audit_sets: AuditSets,
    checked_results: list[CheckedResult],
) -> tuple[list[ModelResult], list[Picture]]:
    """Return the audited results of the original, of `checked_results` and of both retrainings."""
    evaluator = ModelEvaluator(job, audit_sets)
    methods = {row.result.name: row.settings for row in checked_results if row.settings}
    first = train_reference(context, job, RETRAINED, evaluator.compute_retained_score)
    second = train_reference(context, reseed_context(job, "second"), SECOND_RETRAINED)
    rows = []
    for weights, training_result in (
        (job.original, build_training_result(context.run.directory.read_manifest())),
        (first.weights, first.result),
        (second.weights, second.result),
    ):
        # The same rule as in `forget`: a check can fail a retrained model only if it has collapsed.
        guarantee = Guarantee.APPROXIMATE if training_result.name == ORIGINAL else Guarantee.EXACT
        row = check_result(job, MethodResult(weights, guarantee=guarantee), training_result.name)
        row.result.curves = training_result.curves
        rows.append(row)
    rows[0].result.removal = rows[0].result.quality = None
    rows[1].result.cost = first.result.cost
    if "malicious" in context.config.audit.studies:
        checked_results = checked_results + run_malicious_requests(
            context, job, evaluator, checked_results
        )
    rows[1:1] = checked_results
    for row in rows:
        if row.method_result.guarantee is Guarantee.EXACT:  # its checks skip the watermarks
            row.result.metrics["marks_z"] = _measure_watermarks(job, row.method_result.weights)
    evaluations = []
    with context.progress.stage("Comparing each model with retraining", len(rows)) as advance:
        for row in rows:
            train_further = row.result.name not in (ORIGINAL, SECOND_RETRAINED) and bool(
                checked_results
            )
            with context.progress.stage(row.result.name):
                evaluations.append(
                    _evaluate_with_relapse(
                        context, job, evaluator, row.method_result.weights, train_further
                    )
                )
            advance()
    for checked_result in checked_results:
        save_model_copy(
            context.run.directory,
            job,
            checked_result.result.name,
            checked_result.method_result.weights,
        )
    shadows = train_shadows(context, job, evaluator, methods)
    comparison = Comparison(
        audit_sets,
        evaluations[0],
        evaluations[-2],
        evaluations[-1],
        shadows.trained if shadows else None,
        rows[-2].result.metrics["marks_z"],
        evaluator.metric,
        job.federation.spec.task.class_weights is not None,
        job.federation.task.discrimination,
    )
    for row, evaluation in zip(rows, evaluations, strict=True):
        # No method has run on a reference model, so its U-LiRA is LiRA.
        name, unlearned = row.result.name, shadows.unlearned if shadows else {}
        row_shadows = comparison.shadows if name in REFERENCES else unlearned.get(name)
        fill_result(comparison, row.result, evaluation, row_shadows)
    for checked_result in checked_results:
        if checked_result.method_result.guarantee is Guarantee.EXACT:
            drop_inconclusive_forgetting_checks(checked_result.result)
        checked_result.result.metrics |= _compute_speed_ups(
            checked_result.result, first.result, evaluator.metric
        )
    pictures = run_studies(context, evaluator, rows[:-1])
    add_custom_metrics(context, job, audit_sets, rows)
    return [row.result for row in rows], pictures


def _measure_watermarks(job: UnlearningContext, weights: Weights) -> float | None:
    (by_client,) = evaluate_models(job.federation, [weights], training_classes=[])
    return compute_metrics(job.federation, by_client)["marks_z"]


def _evaluate_with_relapse(
    context: Context,
    job: UnlearningContext,
    evaluator: ModelEvaluator,
    weights: Weights,
    train_further: bool,
) -> ModelEvaluation:
    config = context.config.audit
    evaluation = evaluator.evaluate_model(weights, config.traces)
    if not (train_further and config.relapse_rounds):
        return evaluation
    try:
        return replace(
            evaluation,
            after_more_rounds=evaluator.evaluate_forget_set(
                relearn_retained_rows(job, weights, config.relapse_rounds)
            ),
        )
    except FedUnlearnError as error:
        context.notes.add(f"One model could not be trained further: {error}")
        return evaluation


def _compute_speed_ups(
    result: ModelResult, reference: ModelResult, metric: Metric
) -> dict[str, float | None]:
    """Return the speed-ups over a full retraining, and over one stopped at the same score."""
    if result.cost is None or reference.cost is None:
        return {}
    score = result.metrics[f"retain_test_{metric.key}"] or 0
    curve = reference.curves["accuracy_by_second"]
    sign = 1 if metric.unit == POINTS else -1
    matched_seconds = next(
        (seconds for seconds, reference_score in curve if sign * reference_score >= sign * score),
        curve[-1][0],
    )
    return {
        "speed_up": reference.cost.seconds / result.cost.seconds,
        "matched_speed_up": matched_seconds / result.cost.seconds,
    }
