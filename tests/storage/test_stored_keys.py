"""The keys in a run directory's files. A renamed field must keep its key, through `store_as`."""

import json
from dataclasses import replace
from typing import Annotated

import pytest
from pydantic import TypeAdapter

import fedunlearn
from fedunlearn.core.config.fields import define_record, dump_record, store_as
from fedunlearn.core.results import Results
from fedunlearn.storage.ledger import LedgerEntry
from fedunlearn.storage.request_queue import Submission
from fedunlearn.storage.run_directory import Manifest

# Each string lists the keys of one JSON object. The first of each file is its top level.
COST = "seconds samples rounds round_trips bytes"
CHECK = "name code title status value low high least most note blocks unit"
REQUEST = "clients classes samples subject_ids corrected_samples corrected_subject_ids"
MANIFEST_KEYS = [
    "format config model own_ids contributors rounds cost hashes ledger_head rounds_elsewhere"
    " fresh_initial key epsilon public_keys signing_key_path signed_model category_names app",
    "name target arguments search_path shape integer_inputs classes seed labels columns"
    " code_features thawed_norms task fields targets outputs scaled_targets right_padding"
    " vocabulary_size mask_255 output_activation trainable_parameters",
    "array_names train_configs start_options unplanned_clients",
    "name number gaps slots date",
    "name shape kind sequence",
    "shape integers sequence classes mask_encoding",
    "name class_weights label_smoothing target arguments scale predicts_next_token"
    " virtual_token_count",
    "number loss left_out masked holdout_loss",
    COST,
]
LEDGER_KEYS = [
    "number time request method settings details participants model_before model_after checks"
    " tally_before tally_after accepted kept notes cost rounds absent split disclosure epsilon"
    " ticket submitted batch covered absent_staying admitted joined scores removal quality"
    " row_count unpurged"
    " countersignature_request countersignatures nonce",
    "held_out right gained lost excused matched forget_right unseen_right variance class_rows"
    " class_right leaver_rows leaver_right leaver_gained leaver_lost leaver_excused row_marks"
    " class_marks held_out_by_class training_by_class errors training_errors leaver_errors"
    " forget_errors own_checks log_losses discrimination training_discrimination right_pairs"
    " change_pairs leaver_right_pairs leaver_change_pairs class_right_pairs training_change_pairs",
    "rows right gained lost predicted pair_counts pair_totals pair_products",
    "made failed passed",
    "row_count before after excused before_variance after_variance difference_variance",
    "size before after raw squared_sizes products squares",
    "count total products",
    "total squares",
    "secure unmasked one_contributor",
    CHECK,
    COST,
    REQUEST,
]
COUNTERSIGNATURE_KEYS = ["study number nonce", "public_key exclusions_digest envelope"]
QUEUE_KEYS = ["file ticket submitted order request deleted problem cancelled", REQUEST]
COEFFICIENT_KEYS = "name coefficient odds_ratio hazard_ratio output"
METRICS_KEYS = [
    "command request headline failed notes models epsilon score coefficients removal quality",
    "name settings details error metrics cost checks audit traces by_class by_client"
    " mask_by_layer curves own_metrics removal quality",
    CHECK,
    COST,
]


def parse_key_sets(key_lists):
    return {frozenset(key_list.split()) for key_list in key_lists}


def collect_key_sets(value):
    """Return the key set of every JSON object in `value`."""
    if isinstance(value, dict):
        return {frozenset(value)} | collect_key_sets(list(value.values()))
    return set().union(*map(collect_key_sets, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("mode", ["validation", "serialization"])
@pytest.mark.parametrize(
    ("record_class", "expected"),
    [
        (Manifest, MANIFEST_KEYS),
        (LedgerEntry, [*LEDGER_KEYS, *COUNTERSIGNATURE_KEYS]),
        (Submission, QUEUE_KEYS),
        (Results, [*METRICS_KEYS, COEFFICIENT_KEYS]),
    ],
)
def test_records_are_read_and_written_with_the_listed_keys(record_class, expected, mode):
    schema = TypeAdapter(record_class).json_schema(mode=mode)
    objects = [part for part in (schema, *schema["$defs"].values()) if "properties" in part]
    assert {frozenset(part["properties"]) for part in objects} == parse_key_sets(expected)


def test_files_and_data_frames_of_a_run_have_the_listed_keys(trained):
    run = fedunlearn.Run(dir=trained.path)
    result = run.forget(clients=["east"], method="retrain")
    metrics = json.loads((trained.path / "metrics.json").read_text())
    (line,), manifest = trained.ledger, trained.manifest
    run.submit(classes=[1], ticket="T-1")
    (queue_file,) = trained.path.glob("waiting-requests/*.json")

    del line["hash"], line["previous"], manifest["seal"]
    assert set(manifest) == set(MANIFEST_KEYS[0].split())
    assert set(manifest["model"]) == set(MANIFEST_KEYS[1].split())
    assert collect_key_sets(line) >= parse_key_sets(LEDGER_KEYS)
    assert collect_key_sets(metrics) >= parse_key_sets(METRICS_KEYS)
    assert collect_key_sets(json.loads(queue_file.read_text())) >= parse_key_sets(QUEUE_KEYS)
    assert collect_key_sets(run.ledger.to_dict("records")) >= parse_key_sets(LEDGER_KEYS)
    assert set(result.checks) == {"model", *CHECK.split()}


def test_an_aliased_field_is_read_by_either_name_and_written_by_its_key():
    @define_record
    class Counts:
        correct_count: Annotated[int, store_as("right")] = 0

    assert Counts(right=2) == Counts(correct_count=2) == replace(Counts(), correct_count=2)
    assert dump_record(Counts(correct_count=2)) == {"right": 2}
