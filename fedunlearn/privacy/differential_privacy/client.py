"""The mechanism of differential privacy: DP-SGD, public metadata, and no other use of rows."""

import secrets
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.progress import log
from fedunlearn.core.requests import Selection
from fedunlearn.data.private_rows import (
    decode_independently,
    require_fitting_masks,
    require_public_decoding,
)
from fedunlearn.federation.client.mechanisms import Handler, PrivacyMechanism
from fedunlearn.federation.client.metadata import count_rows
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.protection import RowProtection, RowSet
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import (
    BudgetQuery,
    BudgetStatus,
    ClientMetadata,
    DatasetStatistics,
    FrozenWeightsQuery,
    MetadataQuery,
    NameQuery,
    Query,
    Reply,
    StatisticsQuery,
    Train,
    Unmask,
    Update,
)
from fedunlearn.numerics.models.weights import get_mutable_buffers, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.segmentation import VOID
from fedunlearn.numerics.training import dp_sgd
from fedunlearn.privacy.differential_privacy.client_budget import BudgetAccount
from fedunlearn.privacy.differential_privacy.public_form import (
    count_stated_classes,
    describe_public_form,
)
from fedunlearn.privacy.secure_aggregation.masked_counts import add_counts, needs_masked_counts

DATA_INDEPENDENT_QUERIES = (NameQuery, Unmask, FrozenWeightsQuery)
PRIVATE_QUERIES = (MetadataQuery, Train, BudgetQuery)
# The form of the data, and the answer to the ids that a request names. ε does not cover these.
EXACT_FIELDS = (
    *("same_rows_as", "integer_inputs", "resizable", "has_ids", "min_samples"),
    *("ids", "unknown_count", "unmatched_corrections"),
)


@dataclass(eq=False)
class PrivateRowProtection(RowProtection):
    """Protection by noise, under which no decision may depend on the exact set of rows."""

    account: BudgetAccount = field(kw_only=True)

    def estimate_retained_count(self, requested_ids: list[str]) -> int:
        """Estimate the retained rows from the noisy count and the ids that the server knows."""
        query_context = self.partition.query_context
        if query_context.forgotten.everything or query_context.forget.everything:
            return 0
        removed_count = len({*query_context.forgotten.ids, *requested_ids})
        return max(0, self.account.plan.noisy_sample_count - removed_count)

    def require_minimum(self, rows: RowSet, sum_count: int = 1) -> None:
        """Apply the minimum to the noisy count, since a refusal would reveal the exact one."""
        sample_count = self.estimate_retained_count(self.partition.query_context.forget.ids)
        self.partition.policy.require_min_samples(sample_count, sum_count)

    def register_sum(self, mask: np.ndarray) -> float:
        """Register nothing, since no exact sum is sent."""
        return 0.0

    def cap_class_weights(self, task: Task) -> Task:
        """Return `task` unchanged, since clipping bounds each row's influence."""
        return task

    def derive_query_seed(self, seed: int) -> int:
        """Return a secret seed: the server must not know the draws of dropout or augmentation."""
        return secrets.randbits(63)


class DifferentialPrivacy(PrivacyMechanism):
    """Replaces training by DP-SGD, reduces metadata to its public form, and declines the rest."""

    def prepare_site(self, site: Site, query: Query) -> Site:
        """Return a site whose rows are decoded independently, with the run's budget account."""
        if type(query) in DATA_INDEPENDENT_QUERIES:
            return site
        query_context = site.query_context
        if query_context.budget is None:
            raise _build_budget_required_error()
        asks_for_counts = type(query) is StatisticsQuery and needs_masked_counts(site)
        if type(query) not in PRIVATE_QUERIES and not asks_for_counts:
            raise QueryDeclinedError(
                f"It has no differentially private answer to {query.kind}.",
                code="dp-query-unsupported",
            )
        dataset = decode_independently(site.partition.source_dataset)
        partition = RowPartition(site.name, dataset, query_context, site.policy)
        if query_context.model:
            require_fitting_masks(dataset, query_context.model)
            require_public_decoding(partition.dataset, query_context.model)
        account = BudgetAccount(partition, query_context.budget)
        protection = PrivateRowProtection(partition, account=account)
        return Site(partition, site.runner.cache, protection=protection)

    def select_handler(self, query: Query, handler: Handler) -> Handler:
        """Return DP-SGD for training, even in place of an app's own handler."""
        if isinstance(query, StatisticsQuery):
            return _sum_public_counts
        return _train_privately if isinstance(query, Train) else handler

    def postprocess_reply(self, site: Site, query: Query, reply: Reply) -> Reply:
        """Replace each exact count or statistic in `reply` by a public value."""
        if isinstance(query, MetadataQuery):
            assert isinstance(reply, ClientMetadata)
            return _build_public_metadata(site, reply)
        if isinstance(query, Train):
            plan = _get_protection(site).account.plan
            return replace(reply, samples_passed=round(plan.steps * plan.expected_batch_size))
        return reply


def handle_budget_query(site: Site, query: BudgetQuery) -> BudgetStatus:
    """Return the client's spent and remaining privacy budget."""
    return _get_protection(site).account.compute_status(query.rounds)


def _get_protection(site: Site) -> PrivateRowProtection:
    if not isinstance(site.protection, PrivateRowProtection):
        raise _build_budget_required_error()
    return site.protection


def _build_budget_required_error() -> QueryDeclinedError:
    return QueryDeclinedError(
        "Its operator requires differential privacy. Set privacy.epsilon.", code="dp-required"
    )


def _build_public_metadata(site: Site, exact: ClientMetadata) -> ClientMetadata:
    protection, query_context = _get_protection(site), site.query_context
    budget, spec = protection.account.budget, query_context.model
    if spec:
        labels, class_count = [label for label in spec.labels or () if label], spec.classes
    else:
        labels, class_count = budget.labels, 0 if exact.targets else count_stated_classes(budget)
    return replace(
        describe_public_form(site, exact, budget),
        **{name: getattr(exact, name) for name in EXACT_FIELDS},
        unknown_id_hints=dict.fromkeys(exact.unknown_id_hints),  # a hint would name another row
        labels=None if site.partition.source_dataset.labels is None else labels,
        classes=class_count,
        matched_classes=query_context.forget.classes,
        **_estimate_counts(site, exact, exact.ids),
    )


def _sum_public_counts(site: Site, query: StatisticsQuery) -> DatasetStatistics:
    """Return the counts of the public metadata for a masked sum, and no statistic of any row."""
    exact = count_rows(site, query.needs_labels)
    counts = _estimate_counts(site, exact, site.query_context.forget.ids)
    statistics = DatasetStatistics(
        retained_by_class=[], forget_by_class=[], columns=[], categories=[]
    )
    public = ClientMetadata(min_samples=exact.min_samples, **counts)
    return add_counts(site, replace(query, labels=[]), statistics, public)


def _estimate_counts(site: Site, exact: ClientMetadata, ids: list[str]) -> dict[str, Any]:
    """Return the counts that follow from the noisy count, and from the ids in the request."""
    protection, forget = _get_protection(site), site.query_context.forget
    matches = exact.subject_matches
    subject_ids = list(compress(forget.all_subject_ids, matches))
    id_count = len(ids) + sum(matches[: len(forget.subject_ids)])
    correction_count = len(forget.corrected_ids) - len(exact.unmatched_corrections)
    return {
        "retained": protection.estimate_retained_count(ids),
        "forget": protection.account.plan.noisy_sample_count if forget.everything else id_count,
        "forget_rows_missing": bool(correction_count or any(matches[len(forget.subject_ids) :])),
        "subject_matches": matches,
        "rows_per_id": _count_max_rows_per_id(site, ids),
        "rows_per_subject": _count_max_rows_per_id(site, subject_ids),
    }


def _count_max_rows_per_id(site: Site, ids: list[str]) -> int:
    """Return the most rows that one of `ids` has had. Each version of an edited row counts."""
    if not ids or (record := site.partition.record) is None:
        return 0
    id_hashes = record.id_hashes[record.match_selection(Selection(ids=ids), independent=True)]
    return int(np.unique(id_hashes, return_counts=True)[1].max(initial=1))


def _find_known_labels(site: Site) -> Tensor:
    """Return for each row whether the model has its class, or all the classes in its mask."""
    spec, dataset = site.query_context.model, site.dataset
    assert spec is not None
    is_known = (dataset.y >= 0) & (dataset.y < spec.classes)
    if dataset.mask_encoding:
        masks = np.asarray(dataset.targets).reshape(len(is_known), -1)
        highest_classes = masks.max(1, initial=0, where=masks != VOID)
        is_known &= highest_classes < max(2, spec.outputs)
    return torch.from_numpy(is_known)


def _train_privately(site: Site, query: Train) -> Update:
    """Spend one round of the budget on DP-SGD over the retained rows."""
    protection, spec = _get_protection(site), site.query_context.model
    account, plan = protection.account, protection.account.plan
    model = site.load(query.weights)
    if query.mask or dp_sgd.find_unsupported_layers(model):
        raise QueryDeclinedError(
            "Differential privacy covers neither a mask nor a norm over the batch.",
            code="dp-model-unsupported",
        )
    if site.dataset.mask_encoding and not (spec and spec.mask_255):
        raise QueryDeclinedError(
            "With privacy.epsilon, the server must state data.mask_255.", code="mask-255-required"
        )
    protection.require_minimum(site.retained)  # before any budget is spent
    has_known_label = _find_known_labels(site)
    if unknown_count := int((~has_known_label).sum()):
        log.warning("%d rows have a label that the run lacks, and are left out.", unknown_count)
    site.partition.record_training()
    account.spend_round()
    dp_sgd.train_privately(
        model,
        site.transform,
        site.inputs,
        site.targets,
        site.retained[has_known_label[site.retained]],
        query.local_config,
        steps=plan.steps,
        sample_rate=plan.sample_rate,
        noise_multiplier=plan.noise_multiplier,
        max_grad_norm=account.budget.max_grad_norm,
        batch_size=plan.expected_batch_size,
        task=site.task,
    )
    unchanged_buffers = {name: query.weights[name] for name in get_mutable_buffers(model)}
    return Update(
        values=get_trainable_parameters(model) | unchanged_buffers,
        weight=protection.estimate_retained_count(site.query_context.forget.ids),
    )
