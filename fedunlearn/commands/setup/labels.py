"""The class labels of a run: merge them from all datasets, and erase and restore them."""

from collections.abc import Sequence
from dataclasses import replace

from fedunlearn.core.config.schema import DataConfig, ModelSpec
from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.names import (
    MAX_NUMBERED_CLASS_COUNT,
    find_missing_value_labels,
    is_continuous,
    merge_labels,
    normalize_name,
    strip_final_period,
)
from fedunlearn.core.requests import Request
from fedunlearn.data.client_dataset import ClientDataset, get_class_indices
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.participants import Participants

# For each client and the test data: its labels if they are text, and its number of classes.
type LabelsByOwner = dict[str, tuple[Sequence[str] | None, int]]


def merge_class_labels(
    config: DataConfig, clients: Participants, test: ClientDataset | None
) -> tuple[list[str] | None, int]:
    """Return the class names, or None if the labels are class indices, and the class count."""
    labels_by_owner: LabelsByOwner = {
        f"Client {name}": (client.labels, client.classes) for name, client in clients.items()
    }
    if test is not None:
        labels_by_owner["The test data"] = test.labels, int(test.y.max()) + 1
    _validate_labels(config, clients, labels_by_owner)
    texts = [label for labels, _ in labels_by_owner.values() for label in labels or ()]
    if (names := merge_labels(texts)) is not None:
        return names, len(names)
    class_counts = [count for labels, count in labels_by_owner.values() if labels is None]
    return None, max([*class_counts, *(int(strip_final_period(text)) + 1 for text in texts)])


def _validate_labels(
    config: DataConfig, clients: Participants, labels_by_owner: LabelsByOwner
) -> None:
    """Reject labels that are not classes, unless `data.categories` says that they are."""
    categories = map(normalize_name, config.categories)
    if config.name != "files" or normalize_name(config.labels[0]) in categories:
        return
    all_labels = {label for labels, _ in labels_by_owner.values() for label in labels or ()}
    hint = f"If each is really a class, add {config.label} to data.categories."
    missing_value_labels = find_missing_value_labels(all_labels)
    for owner, (labels, _) in labels_by_owner.items():
        if missing_value_labels.intersection(labels or ()):
            raise InputError(
                f"{owner} has rows whose label denotes a missing value, as NA does. Label or remove"
                f" them. {hint}",
                code="missing-labels",
            )
    if is_continuous(all_labels, sum(client.retained for client in clients.values())):
        raise InputError(
            f"The labels are {len(all_labels)} different numbers, which look like measurements. Use"
            f" task=regression, group them into classes, or name another data.label. {hint}",
            code="continuous-labels",
        )
    used_classes = {
        index
        for client in clients.values()
        for index, sample_count in enumerate(client.retained_by_class)
        if sample_count
    }
    max_class_count = max(MAX_NUMBERED_CLASS_COUNT, 10 * len(used_classes))
    for owner, (labels, class_count) in labels_by_owner.items():
        if labels is None and class_count > max_class_count:
            raise InputError(
                f"{owner} has an outlier label: most class numbers below its highest have no rows."
                f" Correct it, or save the labels as text. {hint}",
                code="outlier-label",
            )


def erase_forgotten_labels(federation: Federation, requested_classes: Sequence[int]) -> ModelSpec:
    """Return the spec without the labels that only forgotten samples had, which would reveal them.

    A label is kept if a processed request names it, or if it is among `requested_classes`.
    """
    spec = federation.spec
    if spec.labels is None:
        return spec
    retained = {label for client in federation.clients.values() for label in client.labels or ()}
    kept_indices = {
        *get_class_indices(list(retained), spec),
        *federation.forgotten.classes,
        *requested_classes,
    }
    labels = [name if index in kept_indices else None for index, name in enumerate(spec.labels)]
    return replace(spec, labels=labels)


def restore_admitted_labels(federation: Federation, admitted: Request) -> ModelSpec:
    """Return the spec with the labels of the `admitted` data in place of erased ones.

    An erased label has kept its output, and its index in the sorted labels.
    """
    spec, clients = federation.spec, federation.collect_metadata(Request()).clients
    returning_clients = {*admitted.clients, *admitted.samples} - {*federation.forgotten.clients}
    if admitted.subject_ids:
        returning_clients.update(clients)
    if missing := sorted(returning_clients - clients.keys()):
        raise FedUnlearnError(
            "The run has erased labels that only forgotten rows had, and must ask for them again."
            f" Connect these clients first: {format_list(missing)}. Nothing was changed.",
            code="labels-need-client",
        )
    labels = list(spec.labels or ())
    returning_labels = {label for name in returning_clients for label in clients[name].labels or ()}
    for label in sorted(returning_labels):
        erased_indices = [index for index, name in enumerate(labels) if name is None]
        if erased_indices and get_class_indices([label], spec) == [-1]:
            predecessor_index = max(
                (index for index, name in enumerate(labels) if name is not None and name < label),
                default=-1,
            )
            later_indices = (index for index in erased_indices if index > predecessor_index)
            labels[next(later_indices, erased_indices[0])] = label
    return replace(spec, labels=labels)
