"""Partition a built-in data set among simulated clients, all in one process."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fedunlearn.core.config.schema import PLANE_SETS, BackdoorConfig, DataConfig, PartitionConfig
from fedunlearn.core.errors import InputError, build_unknown_name_error
from fedunlearn.core.seeds import derive_seed
from fedunlearn.data import builtin
from fedunlearn.data.client_dataset import ClientDataset, SourceDataset, draw_uniform_by_id
from fedunlearn.numerics.labeled_batch import LabeledBatch


@dataclass(frozen=True)
class SimulatedData:
    """A simulated federation's data.

    `unused` is the training data beyond `data.limit`. `backdoor_test` is the test data with the
    backdoor's trigger and label.
    """

    clients: dict[str, ClientDataset]
    test: ClientDataset | None
    unused: LabeledBatch | None = None
    backdoor_test: LabeledBatch | None = None
    subclasses: tuple[np.ndarray, np.ndarray] | None = None  # of the training and test splits


def load_built_in(data: DataConfig, partition: PartitionConfig, seed: int) -> SimulatedData:
    """Load a built-in data set, partition it, and plant `data.backdoor` if that is set."""
    convert_inputs: Callable[[np.ndarray], np.ndarray] = np.asarray
    subclasses = None
    if data.name in PLANE_SETS:
        (x, labels, train_subclasses), (test_x, test_labels, test_subclasses) = builtin.load_points(
            data.name, seed
        )
        subclasses = train_subclasses, test_subclasses
    else:
        (x, labels), (test_x, test_labels) = builtin.load_pixels(data)
        convert_inputs = partial(builtin.normalize_pixels, data.name)
    labels, used_count = labels.astype(np.int64), min(data.limit or len(labels), len(labels))
    clients = {}
    for client_index, indices in enumerate(partition_rows(labels[:used_count], partition, seed)):
        source = SourceDataset(convert_inputs(x[indices]), labels[indices], indices.astype(str))
        clients[str(client_index)] = source.split_holdout(data.holdout, seed)
    test_x, test_labels = convert_inputs(test_x), test_labels.astype(np.int64)
    test_ids = np.arange(len(test_x)).astype(str)
    test = SourceDataset(test_x, test_labels, test_ids).split_holdout(0, seed)
    unused = (
        _build_batch(convert_inputs(x[used_count:]), labels[used_count:])
        if used_count < len(labels)
        else None
    )
    backdoor_test = None
    if (name := data.backdoor.client) is not None:
        if name not in clients:
            raise build_unknown_name_error("client in data.backdoor.client", name, clients)
        if data.backdoor.label not in labels or data.name in PLANE_SETS:
            raise InputError(
                f"data.backdoor.label={data.backdoor.label} is not a class of images.",
                code="invalid-backdoor-label",
            )
        brightness = float(test_x.max())
        clients[name] = _poison_dataset(clients[name], data.backdoor, brightness, seed)
        other_class_x = test_x[test_labels != data.backdoor.label]
        trigger_x = _add_trigger(other_class_x, data.backdoor.size, brightness)
        backdoor_test = _build_batch(trigger_x, np.full(len(trigger_x), data.backdoor.label))
    return SimulatedData(clients, test, unused, backdoor_test, subclasses)


def _build_batch(x: np.ndarray, y: np.ndarray) -> LabeledBatch:
    return LabeledBatch(torch.from_numpy(x), torch.from_numpy(y).long())


def _add_trigger(images: np.ndarray, size: int, brightness: float) -> np.ndarray:
    """Return copies of `images` with a bright square in the lower right corner."""
    result = images.copy()
    result[..., -size:, -size:] = brightness
    return result


def select_backdoor_rows(ids: np.ndarray, config: BackdoorConfig, seed: int) -> np.ndarray:
    """Return the mask of the `ids` that get the backdoor's trigger and label."""
    return draw_uniform_by_id(ids, seed, "backdoor") < config.share


def _poison_dataset(
    dataset: ClientDataset, config: BackdoorConfig, brightness: float, seed: int
) -> ClientDataset:
    """Plant a backdoor, which shows from outside whether a model remembers this client."""
    is_poisoned = select_backdoor_rows(dataset.ids, config, seed)
    x = dataset.x[np.arange(len(dataset))]
    x[is_poisoned] = _add_trigger(x[is_poisoned], config.size, brightness)
    return ClientDataset(
        x, np.where(is_poisoned, config.label, dataset.y), dataset.ids, dataset.holdout
    )


def partition_rows(labels: np.ndarray, config: PartitionConfig, seed: int) -> list[np.ndarray]:
    """Return each client's sample indices, largest client first. Each sample has one client."""
    if config.clients > len(labels):
        raise InputError(
            f"partition.clients={config.clients} exceeds the {len(labels)} rows.",
            code="too-many-clients",
        )
    generator = np.random.default_rng(derive_seed(seed, "partition"))
    client_indices = np.empty(len(labels), int)
    if config.name == "iid":
        client_indices[generator.permutation(len(labels))] = np.arange(len(labels)) % config.clients
    else:
        classes = np.unique(labels)
        for label, weights in zip(
            classes, _draw_class_weights(len(classes), config, generator), strict=True
        ):
            indices = generator.permutation(np.flatnonzero(labels == label))
            quantiles = (np.arange(len(indices)) + 0.5) / len(indices)
            client_indices[indices] = np.searchsorted(np.cumsum(weights / weights.sum()), quantiles)
    sizes = np.bincount(client_indices, minlength=config.clients)
    if not sizes.all():
        raise InputError(
            f"partition={config.name} leaves {np.count_nonzero(sizes == 0)} clients with no rows."
            " Use fewer clients, or a more even split.",
            code="empty-partition",
        )
    parts = np.split(np.argsort(client_indices, kind="stable"), np.cumsum(sizes)[:-1])
    return sorted(parts, key=len, reverse=True)


def _draw_class_weights(
    class_count: int, config: PartitionConfig, generator: np.random.Generator
) -> np.ndarray:
    """Return each client's relative weight in each class, with shape (classes, clients)."""
    if config.name == "dirichlet":
        return generator.dirichlet(np.full(config.clients, config.concentration), class_count)
    is_preferred = np.arange(config.clients) % class_count == np.arange(class_count)[:, None]
    preference = 1.0 if config.name == "one_class" else config.preference
    if preference == 1 and config.clients < class_count:
        raise InputError(
            f"One class per client needs partition.clients={class_count} or more.",
            code="too-few-clients",
        )
    return np.where(is_preferred, preference, (1 - preference) / max(class_count - 1, 1))
