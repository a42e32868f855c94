"""The metadata that a client sends about its rows before any work starts."""

from dataclasses import replace

import numpy as np

from fedunlearn.core.config.schema import InputField
from fedunlearn.data.inputs import LazyArray
from fedunlearn.data.sequences import PackedInputs
from fedunlearn.data.targets import get_target_form, reject_unused_keys, require_known_tokens
from fedunlearn.federation.client import requested_rows
from fedunlearn.federation.client.corrections import match_corrections
from fedunlearn.federation.client.dataset_statistics import compute_dataset_statistics
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.protection import RowProtection
from fedunlearn.federation.client.record_update import update_record
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import ClientMetadata, MetadataQuery
from fedunlearn.numerics.tasks.registry import get_task_class

MAX_ID_HINTS = 3


def collect_client_metadata(site: Site, query: MetadataQuery) -> ClientMetadata:
    """Update the training record, resolve the request's ids, and describe the client's rows."""
    query_context, record_info = site.query_context, site.query_context.record
    if not (record_info and record_info.has_contributed):
        site.partition.inherited_rows.require_recognizable()
    if record_info and (key := update_record(site.partition, record_info, query.unavailable_keys)):
        return ClientMetadata(same_rows_as=key)
    ids, unknown_names = requested_rows.resolve_requested_ids(site.partition, query)
    is_unrecorded = requested_rows.may_have_unrecorded_rows(site.partition)
    if query.lookup:
        id_by_name = requested_rows.map_requested_ids(site.partition, query_context.forget.ids)
        id_by_name |= dict.fromkeys(unknown_names, "")
        return ClientMetadata(
            ids=[id_by_name.get(name, name) for name in query_context.forget.ids],
            has_ids=site.dataset.has_ids,
            unrecorded=is_unrecorded,
        )

    forget = replace(query_context.forget, ids=ids)
    site = site.replace_query_context(replace(query_context, forget=forget))
    partition, protection, dataset = site.partition, site.protection, site.dataset
    record = partition.record
    if query.count_as_trained and protection.meets_minimum(partition.retained_mask):
        partition.record_training()
    target_form = get_target_form(dataset, query_context.task.name)
    if query_context.model:
        require_known_tokens(dataset, query_context.model)
    else:  # only a new run can still set data.input or data.ignore
        reject_unused_keys(dataset)
    if isinstance(dataset.x, PackedInputs):
        shape = [dataset.x.compute_typical_length(partition.retained_mask)]
        fields = [InputField(**vars(field)) for field in dataset.x.fields]
    else:
        shape, fields = list(dataset.x.shape[1:]), []
    if target_form:
        class_count = get_task_class(query_context.task.name).count_classes(target_form)
    else:
        class_count = max(int(dataset.y.max()) + 1, 0)
    known_classes = dataset.y if record is None else record.labels
    statistics, counts = compute_dataset_statistics(site), count_rows(site, query.needs_labels)
    return replace(
        counts,
        columns=statistics.columns,
        extra_columns=sorted(
            {*(partition.source_dataset.columns or ())} - {*(dataset.columns or ())}
        ),
        retained_by_class=statistics.retained_by_class,
        forget_by_class=statistics.forget_by_class,
        target_sums=statistics.target_sums,
        shape=shape,
        fields=fields,
        targets=target_form,
        fixed_inputs=dataset.has_deterministic_inputs,
        has_custom_step=dataset.custom_train_step is not None,
        integer_inputs=dataset.x.dtype.kind != "f",
        resizable=isinstance(dataset.x, LazyArray) and dataset.x.resizable,
        classes=class_count,
        forget_rows_missing=counts.forget_rows_missing or (query.deleted and is_unrecorded),
        unrecorded=is_unrecorded,
        matched_classes=np.intersect1d(known_classes, forget.classes).astype(int).tolist(),
        ids=ids,
        unknown_id_hints={
            name: requested_rows.suggest_id(partition, name)
            for name in unknown_names[:MAX_ID_HINTS]
        },
        unknown_count=len(unknown_names),
    )


def count_rows(site: Site, needs_labels: bool) -> ClientMetadata:
    """Return the fields of the metadata that show which subjects the client has."""
    partition, protection, record = site.partition, site.protection, site.partition.record
    corrections = match_corrections(partition)
    return ClientMetadata(
        labels=_list_retained_labels(partition),
        has_ids=site.dataset.has_ids,
        min_samples=protection.min_sample_count,
        retained=len(site.retained),
        forget=len(site.forget),
        forget_in_classes=len(site.forget_part(of_classes=True)),
        requested=requested_rows.count_requested_rows(partition) + corrections.row_count,
        forget_rows_missing=corrections.is_in_model
        or requested_rows.has_missing_forget_rows(partition, needs_labels),
        reused_id_count=record.count_reused_ids(site.query_context.forgotten) if record else 0,
        missing_trained_count=requested_rows.count_missing_trained_rows(partition),
        removed_subject_rows=requested_rows.count_removed_subject_rows(partition),
        held_out=int(partition.retained_holdout_mask.sum()),
        can_score=protection.can_score(partition.retained_holdout_mask),
        too_few_retained_ids=_has_too_few_ids(protection, partition.retained_mask),
        too_few_ids=_has_too_few_ids(protection, partition.retained_mask | partition.forget_mask),
        subject_matches=requested_rows.match_subject_ids(partition) + corrections.subject_matches,
        unmatched_corrections=corrections.unmatched_ids,
    )


def _has_too_few_ids(protection: RowProtection, mask: np.ndarray) -> bool:
    """Return whether `mask` has the minimum number of rows, but not that of ids."""
    return bool(mask.sum() >= protection.min_sample_count) and not protection.meets_minimum(mask)


def _list_retained_labels(partition: RowPartition) -> list[str] | None:
    """Return the text labels of the present and deleted rows that no request has named."""
    dataset, record = partition.source_dataset, partition.record
    if dataset.labels is None:
        return None
    query_context, spec = partition.query_context, partition.query_context.model
    forgotten, forget = query_context.forgotten, query_context.forget
    is_named = partition.forgotten_mask | partition.match_selection(forget)
    labels = {dataset.labels[index] for index in np.unique(dataset.y[~is_named])}
    if record and query_context.record and spec and spec.labels:
        is_named = record.match_selection(forgotten) | record.match_selection(forget)
        is_missing = record.find_missing_versions(query_context.record.retrained_at)
        deleted_classes = np.unique(record.labels[is_missing & ~is_named])
        labels.update(filter(None, (spec.labels[index] for index in deleted_classes)))
    return sorted(labels)
