"""The sets of rows on which an experiment compares models."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedunlearn.commands.context import Context
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import InputError
from fedunlearn.core.seeds import derive_seed
from fedunlearn.data.simulated import select_backdoor_rows
from fedunlearn.data.targets import decode_targets
from fedunlearn.federation.client.partition import RowPartition, to_indices
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.generators import create_generator
from fedunlearn.numerics.labeled_batch import LabeledBatch

MAX_SAMPLE_COUNT = 5000  # of each training set: sufficient for an interval of about a point
MIN_UNSEEN_COUNT = 50
MAX_REFIT_COUNT = 500  # of the forgotten classes


@dataclass(frozen=True)
class AuditIds:
    """An integer for each row of these `AuditSets`, which the rows of one id share."""

    forget: np.ndarray
    test: np.ndarray
    withdrawing_holdout: np.ndarray
    attacked: np.ndarray  # the members, and then the unseen rows


@dataclass(frozen=True)
class AuditSets:
    """The rows of an audit. `unseen` has a row with the same label for each of `member_indices`.

    `member_indices` index `forget`. In a request for classes alone, they are the classes' rows. A
    model then gets a new head, fitted on `refit`, because the unlearned head hides those classes.
    """

    classes: list[int]
    forget: LabeledBatch
    retain: LabeledBatch
    test: LabeledBatch
    member_indices: Tensor
    member_names: list[tuple[str, str]]  # client and id
    unseen: LabeledBatch
    triggered: LabeledBatch | None
    forgotten_class_mask: Tensor  # which test rows are of a forgotten class or subclass
    withdrawing_holdout: LabeledBatch
    refit: LabeledBatch | None
    ids: AuditIds


def partition_client_rows(context: Context, federation: Federation) -> list[RowPartition]:
    """Return each simulated client's rows, grouped as the client itself groups them."""
    policy, rows = ClientPolicy.for_simulation(federation.query_context), context.data.clients
    names = (name for name in rows if name not in context.run.forgotten.clients)
    return [
        RowPartition(name, rows[name], federation.channel.build_query_context(name), policy)
        for name in names
    ]


def collect_audit_sets(context: Context, federation: Federation) -> AuditSets:
    """Sample the audit sets. Without test data, the clients' holdout rows replace it."""
    config = context.config
    data = context.data.simulated
    clients = partition_client_rows(context, federation)
    generator = create_generator(config.seed, "evidence")
    forgotten = federation.forgotten
    request = federation.request
    forget, names = _sample_rows({client: client.forget_indices for client in clients}, generator)
    if data.test is None:
        test, test_names = _sample_rows(
            {client: to_indices(client.unseen_mask) for client in clients}, generator
        )
    else:
        test_names = [("", row_id) for row_id in data.test.ids.tolist()]
        test = (
            decode_targets(data.test, config.task["name"])
            .align_to_spec(federation.spec)
            .select_batch(np.arange(len(data.test)))
        )
    forgotten_class_mask = _is_in_classes(test.y, request.classes)
    is_usable = ~_is_in_classes(test.y, [-1, *forgotten.classes])
    if data.subclasses is not None and config.request.subclass is not None:
        forgotten_class_mask |= torch.from_numpy(data.subclasses[1] == config.request.subclass)
    test, forgotten_class_mask = test.take(is_usable), forgotten_class_mask[is_usable]
    forget_ids, test_ids = _hash_names(names), _hash_names(test_names)[is_usable.numpy()]
    if not len(forget) or forgotten_class_mask.all():
        raise InputError(
            "An experiment needs forget rows that were trained on, and test rows.",
            code="no-audit-data",
        )
    withdrawing_indices = {
        client: to_indices(client.unseen_mask & (client.name in request.clients))
        for client in clients
    }
    withdrawing, withdrawing_names = _sample_rows(withdrawing_indices, generator)
    retain = _sample_rows({client: client.retained_indices for client in clients}, generator)[0]
    withdrawing_ids = _hash_names(withdrawing_names)
    # A withdrawing client's holdout rows match its forget rows best, if there are enough.
    # Without classes to match them by, rows of other clients are not comparable at all.
    min_unseen_count = len(forget) / 2 if federation.spec.targets is None else MIN_UNSEEN_COUNT
    pool, pool_ids = (data.unused, np.arange(len(data.unused))) if data.unused else (test, test_ids)
    if len(withdrawing) >= min_unseen_count and not (request.samples or request.subject_ids):
        pool, pool_ids = withdrawing, withdrawing_ids
    labels, refit = forget.y.masked_fill(_find_poisoned_rows(names, config), -1), None
    if request.names_rows:
        labels = labels.masked_fill(_is_in_classes(labels, request.classes), -1)
    elif len(
        refit_indices := _is_in_classes(pool.y, request.classes).nonzero()[::2, 0][:MAX_REFIT_COUNT]
    ):
        refit = LabeledBatch.concatenate([retain, pool.take(refit_indices)])
        is_unused = torch.ones(len(pool), dtype=torch.bool).index_fill(0, refit_indices, False)
        pool, pool_ids = pool.take(is_unused), pool_ids[is_unused.numpy()]
    members, unseen = _match_labels(labels, pool.y, generator)
    is_retained_class = ~_is_in_classes(withdrawing.y, request.classes)
    attacked_ids = np.concatenate([forget_ids[members.numpy()], pool_ids[unseen.numpy()]])
    return AuditSets(
        classes=request.classes,
        forget=forget,
        retain=retain,
        test=test,
        member_indices=members,
        member_names=[names[index] for index in members.tolist()],
        unseen=pool.take(unseen),
        triggered=data.backdoor_test if config.data.backdoor.client in request.clients else None,
        forgotten_class_mask=forgotten_class_mask,
        withdrawing_holdout=withdrawing.take(is_retained_class),
        refit=refit,
        ids=AuditIds(
            forget_ids, test_ids, withdrawing_ids[is_retained_class.numpy()], attacked_ids
        ),
    )


def _hash_names(names: list[tuple[str, str]]) -> np.ndarray:
    """Return an integer hash of each pair of client and id."""
    return np.array([derive_seed(0, *name) for name in names], np.int64)


def _find_poisoned_rows(names: list[tuple[str, str]], config: Config) -> Tensor:
    """Return a mask of the rows with a backdoor trigger, which no unseen row matches."""
    clients, ids = map(np.array, zip(*names, strict=True))
    is_attacker = clients == (config.data.backdoor.client or "")
    return torch.from_numpy(
        is_attacker & select_backdoor_rows(ids, config.data.backdoor, config.seed)
    )


def _is_in_classes(labels: Tensor, classes: list[int]) -> Tensor:
    return torch.isin(labels, torch.tensor(classes, dtype=torch.long))


def _sample_rows(
    indices_by_client: dict[RowPartition, Tensor], generator: torch.Generator
) -> tuple[LabeledBatch, list[tuple[str, str]]]:
    sizes = [len(rows) for rows in indices_by_client.values()]
    selection_masks = (torch.randperm(sum(sizes), generator=generator) < MAX_SAMPLE_COUNT).split(
        sizes
    )
    parts, names = [], []
    for (client, rows), selected in zip(indices_by_client.items(), selection_masks, strict=True):
        parts.append(client.dataset.select_batch(rows[selected].numpy()))
        names += [
            (client.name, row_id) for row_id in client.dataset.ids[rows[selected].numpy()].tolist()
        ]
    return LabeledBatch.concatenate(parts), names


def _match_labels(
    labels: Tensor, pool: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    members, unseen = [labels[:0]], [labels[:0]]
    for label in sorted(set(labels.tolist()) - {-1}):
        index_sets = [(values == label).nonzero().flatten() for values in (labels, pool)]
        count = min(len(values) for values in index_sets)
        for selected, values in zip((members, unseen), index_sets, strict=True):
            selected.append(values[torch.randperm(len(values), generator=generator)[:count]])
    return torch.cat(members), torch.cat(unseen)
