"""The studies that `audit.studies` names: those of the SALSA paper, for any methods.

They are decision boundaries, Grad-CAM, model inversion and malicious requests.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor

from fedunlearn.commands.context import Context
from fedunlearn.commands.experiments.audit_sets import AuditSets, partition_client_rows
from fedunlearn.commands.experiments.evaluator import ModelEvaluator, compute_percentage
from fedunlearn.commands.setup.connection import connect_simulation
from fedunlearn.core.errors import InputError
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.attacks import inversion
from fedunlearn.numerics.attacks.gradcam import compute_gradcam
from fedunlearn.numerics.attacks.malicious_inputs import push_across_boundary
from fedunlearn.numerics.generators import create_generator
from fedunlearn.numerics.models.batching import BatchTransform, compute_outputs
from fedunlearn.numerics.models.weights import Weights, load_weights
from fedunlearn.reporting import galleries
from fedunlearn.reporting.plotting import Picture
from fedunlearn.runtime.engines.simulation import start_engine, stop_engine
from fedunlearn.unlearning.checked_result import CheckedResult, run_and_check_method
from fedunlearn.unlearning.methods.context import UnlearningContext

PERTURBED_FRACTION, PERTURBATION_BATCH_SIZE = 0.5, 256

Models = Mapping[str, Weights]
MetricsByModel = dict[str, dict[str, float]]

GRID_SIZE = 200
POINT_COUNT = 600
IMAGE_COUNT = 4
MAX_PUBLIC_ROW_COUNT = 3000


def check_studies(context: Context, federation: Federation, audit_sets: AuditSets) -> None:
    """Raise an InputError for a study that the data or the model does not support."""
    spec, example = federation.spec, audit_sets.test.take(torch.arange(1))
    has_images = len(spec.shape) == 3 and spec.shape[0] in (1, 3)
    is_invertible = (
        audit_sets.classes and len(audit_sets.test.y[~audit_sets.forgotten_class_mask].unique()) > 1
    )
    requirements = {
        "boundaries": (spec.shape == [2], "rows of two features, as in data=moons"),
        "gradcam": (has_images, "images"),
        "inversion": (
            has_images and is_invertible,
            "images, request.classes, and two retained classes",
        ),
        "malicious": (not (spec.integer_inputs or spec.columns), "rows of floats"),
    }
    for name in context.config.audit.studies:
        if not requirements[name][0]:
            raise InputError(
                f"The study '{name}' needs {requirements[name][1]}.", code="study-unsupported"
            )
        if name == "gradcam":
            compute_gradcam(
                federation.model,
                BatchTransform.for_model(federation.model, example.x),
                example.x,
                example.y,
            )


def run_studies(
    context: Context, evaluator: ModelEvaluator, rows: list[CheckedResult]
) -> list[Picture]:
    """Run the configured studies, add their metrics to `rows`, and return their pictures."""
    models, pictures = {row.result.name: row.method_result.weights for row in rows}, []
    for name in filter(STUDIES.__contains__, context.config.audit.studies):
        with context.progress.stage(f"Study: {name}"):
            picture, metrics_by_model = STUDIES[name](evaluator, models)
        pictures.append(picture)
        for row in rows:
            row.result.metrics |= metrics_by_model.get(row.result.name, {})
    return pictures


def run_malicious_requests(
    context: Context,
    job: UnlearningContext,
    evaluator: ModelEvaluator,
    benign_results: list[CheckedResult],
) -> list[CheckedResult]:
    """Rerun the methods after the clients perturb half their forget rows toward another class.

    As in the SALSA paper, that is the retained class with the highest recall.
    """
    audit_sets, federation = evaluator.audit_sets, job.federation
    is_correct, labels = (
        evaluator.evaluate_model(job.original, include_traces=False).test_scores,
        audit_sets.test.y,
    )
    retained_classes = labels[~audit_sets.forgotten_class_mask].unique().tolist()
    target = max(
        retained_classes, key=lambda label: compute_percentage(is_correct[labels == label])
    )
    clients = {}
    for client in partition_client_rows(context, federation):
        x = client.dataset.x[np.arange(len(client.dataset))]
        perturbed_indices = client.forget_indices.numpy()[
            : round(PERTURBED_FRACTION * len(client.forget_indices))
        ]
        for part in (
            perturbed_indices[index : index + PERTURBATION_BATCH_SIZE]
            for index in range(0, len(perturbed_indices), PERTURBATION_BATCH_SIZE)
        ):
            batch = torch.tensor(x[part])
            x[part] = push_across_boundary(
                evaluator.model, evaluator.transform, batch, target
            ).numpy()
        clients[client.name] = replace(client.dataset, x=x)
    stop_engine(federation)
    attacked = replace(federation, transport=connect_simulation(context, clients))
    start_engine(attacked)
    malicious_results = [
        run_and_check_method(
            replace(job, federation=attacked),
            checked_result.settings,
            f"{checked_result.result.name}, malicious",
        )
        for checked_result in benign_results
        if checked_result.settings
    ]
    stop_engine(attacked)
    start_engine(federation)
    return malicious_results


def plot_boundaries(evaluator: ModelEvaluator, models: Models) -> tuple[Picture, MetricsByModel]:
    """Plot each model's decision regions over a two-dimensional input."""
    audit_sets = evaluator.audit_sets
    low, high = audit_sets.test.x.amin(0) - 0.3, audit_sets.test.x.amax(0) + 0.3
    grid = torch.cartesian_prod(
        *(torch.linspace(low[index], high[index], GRID_SIZE) for index in range(2))
    )
    regions = {
        name: _build_query_function(evaluator, weights)(grid)
        .argmax(1)
        .view(GRID_SIZE, GRID_SIZE)
        .T.numpy()
        for name, weights in models.items()
    }
    forget_fraction = len(audit_sets.forget) / (len(audit_sets.forget) + len(audit_sets.retain))
    retain, forget = (
        part.take(
            torch.randperm(len(part), generator=create_generator(0, "points"))[
                : round(POINT_COUNT * size)
            ]
        )
        for part, size in (
            (audit_sets.retain, 1 - forget_fraction),
            (audit_sets.forget, forget_fraction),
        )
    )
    extent = float(low[0]), float(high[0]), float(low[1]), float(high[1])
    return galleries.draw_decision_regions(regions, extent, retain, forget), {}


def plot_gradcam(evaluator: ModelEvaluator, models: Models) -> tuple[Picture, MetricsByModel]:
    """Plot each model's Grad-CAM heatmaps on forget images and retained images."""
    audit_sets, heatmaps = evaluator.audit_sets, {}
    parts = [
        batch.take(torch.arange(len(batch))[:IMAGE_COUNT])
        for batch in (audit_sets.forget, audit_sets.retain)
    ]
    x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
    for name, weights in models.items():
        load_weights(evaluator.model, weights)
        heatmaps[name] = compute_gradcam(evaluator.model, evaluator.transform, x, y)
    caption = (
        f"Where each model finds evidence for the true class, in {len(parts[0])} forget images and"
        f" then {len(parts[1])} retained ones. A column has one scale for all models."
    )
    return galleries.draw_image_grid(
        "Grad-CAM", caption, {"images": x} | dict.fromkeys(heatmaps, x), heatmaps
    ), {}


def run_model_inversion(
    evaluator: ModelEvaluator, models: Models
) -> tuple[Picture, MetricsByModel]:
    """Invert a forgotten and a retained class. The attacker's prior has seen neither."""
    audit_sets, test = evaluator.audit_sets, evaluator.audit_sets.test
    retained = int(test.y[~audit_sets.forgotten_class_mask][0])
    labels = {"inversion": audit_sets.classes[0], "inversion_retained": retained}
    is_public = ~audit_sets.forgotten_class_mask & (test.y != retained)
    prior = inversion.Prior.fit(test.x[is_public][:MAX_PUBLIC_ROW_COUNT])
    classifier = KNeighborsClassifier().fit(test.x.flatten(1).numpy(), test.y.numpy())
    rows = {"real": torch.cat([test.x[test.y == label][:IMAGE_COUNT] for label in labels.values()])}
    metrics_by_model: MetricsByModel = {}
    for name, weights in models.items():
        query_model = _build_query_function(evaluator, weights)
        reconstructions = {
            key: inversion.invert_class(
                query_model, label, prior, create_generator(evaluator.seed, "inversion")
            )
            for key, label in labels.items()
        }
        rows[name] = torch.cat([images[:IMAGE_COUNT] for images in reconstructions.values()])
        metrics_by_model[name] = {
            key: 100 * float(np.mean(classifier.predict(images.flatten(1).numpy()) == labels[key]))
            for key, images in reconstructions.items()
        }
    caption = (
        "What an attacker who can only query finds for the forgotten class (left) and for a"
        " retained one (right). An evolutionary search over principal components of public images"
        " stands in for the paper's attack with a StyleGAN. The test images' nearest neighbours"
        " classify the results."
    )
    return galleries.draw_image_grid("Model inversion", caption, rows), metrics_by_model


def _build_query_function(
    evaluator: ModelEvaluator, weights: Weights
) -> Callable[[Tensor], Tensor]:
    load_weights(evaluator.model, weights)
    return lambda x: compute_outputs(evaluator.model, evaluator.transform, x).log_softmax(1)


STUDIES = {
    "boundaries": plot_boundaries,
    "gradcam": plot_gradcam,
    "inversion": run_model_inversion,
}
