"""Decide which inputs are sequences under differential privacy, where clients send no lengths.

One longer row would turn rows of one length into sequences. So the model decides instead, which is
public: an input is a sequence if the model takes it in different lengths.
"""

from dataclasses import replace
from typing import Any

from torch import nn

from fedunlearn.commands.context import Context
from fedunlearn.commands.setup.model_spec import build_model_spec
from fedunlearn.core.config.model_settings import BUILT_IN_MODELS
from fedunlearn.core.config.schema import InputField, ModelSpec
from fedunlearn.core.requests import Request
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.batching import BatchTransform, compute_outputs
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.validation import make_example_batch
from fedunlearn.privacy.differential_privacy.validation import require_public_facts

PROBE_LENGTHS = (32, 8, 4, 128, 512)  # each is tried together with its half


def choose_sequence_inputs(context: Context, federation: Federation) -> Federation:
    """Return `federation` with the sequence inputs of a new private run in its `PublicForm`."""
    if (
        not federation.privacy.has_public_metadata
        or context.run.directory.exists
        or context.config.model["name"] in BUILT_IN_MODELS
    ):
        return federation

    def build_trial_spec(names: list[str] | None) -> ModelSpec:
        trial = _replace_form(federation, sequence_inputs=names, sequence_targets=True)
        trial = trial.collect_metadata(Request())
        require_public_facts(context.config, context.run.directory, context.data, trial)
        return build_model_spec(context, trial, context.config)

    spec = build_trial_spec(None)
    for index, names in enumerate(_list_input_choices(spec.fields)):
        spec = build_trial_spec(names) if index else spec
        if (probe := _probe_lengths(spec, context.supplied.model)) is not None:
            length, is_output_sequence = probe
            changes = {"sequence_targets": True} if is_output_sequence else {}
            return _replace_form(
                federation, sequence_inputs=names, sequence_length=length, **changes
            )
    return federation


def _replace_form(federation: Federation, **changes: Any) -> Federation:
    budget = federation.query_context.budget
    assert budget is not None
    budget = replace(budget, form=replace(budget.form, **changes))
    return federation.with_query_context(budget=budget)


def _list_input_choices(fields: list[InputField]) -> list[list[str]]:
    """Return the sets of inputs to try as sequences: all, all but float vectors, and the first."""
    names = [field.name for field in fields if field.sequence]
    without_vectors = [
        field.name for field in fields if field.sequence and (field.shape or field.kind != "float")
    ]
    choices = dict.fromkeys(map(tuple, (names, without_vectors, names[:1])))
    return [list(choice) for choice in choices if choice]


def _probe_lengths(spec: ModelSpec, supplied_model: nn.Module | None) -> tuple[int, bool] | None:
    """Return a length that the model takes, and whether its outputs' length follows the inputs'.

    Return None unless it takes half that length too.
    """
    for length in PROBE_LENGTHS:
        try:
            model = build_model(replace(spec, shape=[length]), supplied_model)
            examples = (
                make_example_batch(replace(spec, shape=[size])) for size in (length, length // 2)
            )
            long_outputs, short_outputs = (
                compute_outputs(model, BatchTransform.plain(model), example.x)
                for example in examples
            )
        except Exception:  # the user's model may raise anything for a length that it does not take
            continue
        return length, long_outputs.shape[1:2] != short_outputs.shape[1:2]
    return None
