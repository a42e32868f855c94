"""Retraining on the retained rows, from a starting point that no forgotten row has shaped."""

from dataclasses import dataclass, replace
from itertools import chain, repeat

import torch
from torch.nn.parameter import is_lazy

from fedunlearn.core.config.model_settings import CONVEX_MODELS
from fedunlearn.core.config.schema import Column, ModelSpec
from fedunlearn.core.errors import InputError
from fedunlearn.core.results import UNKNOWN_LOSS, RoundRecord
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.newton_training import create_training_strategy
from fedunlearn.federation.server.table_statistics import derive_layout
from fedunlearn.federation.server.training import Training
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.encoding import CODES, STATISTICS, UNUSED, get_encoded_width
from fedunlearn.numerics.models.weights import (
    Weights,
    copy_weights,
    get_live_state,
    get_trainable_parameters,
    select_frozen_weights,
)
from fedunlearn.unlearning.methods.context import UnlearningContext


@dataclass(frozen=True)
class RetrainedModel:
    """What replaces the run's model once a retraining is committed."""

    federation: Federation  # with the new model and its spec
    weights: Weights
    initial: Weights | None  # without statistics; None if the stored initial weights still hold
    records: list[RoundRecord]  # of all its rounds, in order

    def run_training(self, strategy: Training) -> RetrainedModel:
        """Return this model after the rounds of `strategy`."""
        statistics = {name: self.weights[name] for name in STATISTICS if name in self.weights}
        weights = strategy.run_rounds(self.weights, "Retraining") | statistics
        return replace(self, weights=weights, records=self.records + strategy.records)

    def replace_losses(self, rounds: list[RoundRecord]) -> list[RoundRecord]:
        """Return the run's `rounds` with this model's losses, and with none beyond its last."""
        records = chain(self.records, repeat(RoundRecord(number=0, loss=UNKNOWN_LOSS)))
        return [
            replace(stored, loss=record.loss, holdout_loss=record.holdout_loss)
            for stored, record in zip(rounds, records, strict=False)
        ]

    def pad_to_layout(self, job: UnlearningContext) -> Weights:
        """Return the weights of the same function in the table layout of `job`, which may be wider.

        The checks load this model and the original into one module, so both need one layout.
        """
        columns, wider_columns = self.federation.spec.columns, job.federation.spec.columns
        if not (columns and wider_columns) or columns == wider_columns:
            return self.weights
        input_mask = _compute_input_mask(columns, wider_columns)
        slot_mask = input_mask[
            len(input_mask) - sum(column.category_count for column in wider_columns) :
        ]
        codes = torch.full(slot_mask.shape, UNUSED).masked_scatter(slot_mask, self.weights[CODES])
        (input_layer,) = _find_resized_tensors(self.weights, job.initial)
        matrix = self.weights[input_layer]  # (outputs, inputs)
        padded = matrix.new_zeros(job.initial[input_layer].shape)
        padded[:, _extend_mask(input_mask, padded.shape[1])] = matrix
        return self.weights | {input_layer: padded, CODES: codes}

    def select_layout_inputs(self, job: UnlearningContext, matrix: torch.Tensor) -> torch.Tensor:
        """Return the columns of `matrix`, a first layer in the layout of `job`, that remain."""
        columns, wider_columns = self.federation.spec.columns, job.federation.spec.columns
        if not (columns and wider_columns) or columns == wider_columns:
            return matrix
        return matrix[:, _extend_mask(_compute_input_mask(columns, wider_columns), matrix.shape[1])]


def create_retraining_strategy(job: UnlearningContext) -> Training:
    """Create the run's own training on the retained rows, with no client left out."""
    config = replace(job.federation.train, quorum=1.0)
    return create_training_strategy(job.federation, config, job.training_seed)


def initialize_model(job: UnlearningContext) -> RetrainedModel:
    """Return the untrained model from which a retraining starts."""
    federation, initial = _prepare_model(job)
    # Public statistics stay as they are. Otherwise the categories are sorted again.
    statistics = federation.compute_table_statistics(
        job.initial if federation.privacy.has_public_metadata else None
    )
    return RetrainedModel(federation, (initial or job.initial) | statistics, initial, [])


def retrain_model(job: UnlearningContext, round_count: int) -> RetrainedModel:
    """Train anew for `round_count` rounds. With 0, the result has the initial weights."""
    model = initialize_model(job)
    if not round_count:
        return model
    federation = model.federation.with_train(rounds=round_count)
    if app_strategy := federation.app_strategy:
        weights, records = app_strategy.retrain(federation, model.weights)
        return replace(model, weights=weights, records=records)
    return model.run_training(create_retraining_strategy(replace(job, federation=federation)))


def _prepare_model(job: UnlearningContext) -> tuple[Federation, Weights | None]:
    """Return the federation with the model to train, and its initial weights if they are new.

    Under secure aggregation they are drawn anew. From the same weights, round 1 of the previous
    training minus round 1 of this one would be the update of the forgotten rows.
    """
    federation, spec, user_model = job.federation, _derive_spec(job), job.given_model
    layout_changed = spec.columns != federation.spec.columns
    federation = federation.with_query_context(model=spec)
    uses_seed = user_model is None or any(map(is_lazy, user_model.parameters()))
    redraw = federation.privacy.masks_replies and uses_seed and not job.has_supplied_initial
    if not (redraw or layout_changed):
        return federation, None
    seed = derive_seed(job.seed, "initial weights") if redraw else spec.seed
    model = build_model(replace(spec, seed=seed), user_model)
    drawn = copy_weights(model)
    # A tensor that no seed changes is pretrained or constant, and keeps its stored value.
    other_draw = copy_weights(
        build_model(replace(spec, seed=derive_seed(seed, "other draw")), user_model)
    )
    frozen = select_frozen_weights(model, drawn)
    unchanged = {
        name: job.initial[name]
        for name, tensor in drawn.items()
        if name not in STATISTICS
        and tensor.shape == job.initial[name].shape
        and (name in frozen or torch.equal(tensor, other_draw[name]))
    }
    return federation.with_model(model), drawn | unchanged


def _derive_spec(job: UnlearningContext) -> ModelSpec:
    """Return the run's spec, with a table's layout or a sequence length from the retained rows."""
    federation, spec = job.federation, job.federation.spec
    if federation.privacy.has_public_metadata:  # the spec is public
        return spec
    if spec.fields:
        lengths = [summary.shape[0] for summary in federation.clients.values() if summary.retained]
        return replace(spec, shape=[max(lengths)])
    if not spec.columns or job.has_unavailable_clients:  # they need their inputs when they return
        return spec
    narrowed = replace(
        spec, columns=derive_layout(federation.clients.retained_tables, spec.columns)
    )
    return narrowed if narrowed != spec and _can_adapt_to_layout(job, narrowed) else spec


def _can_adapt_to_layout(job: UnlearningContext, spec: ModelSpec) -> bool:
    """Return whether the layout of `spec` resizes just one trainable matrix over the inputs.

    That holds for the built-in models, and for a user's model that starts with `nn.LazyLinear`.
    """
    if spec.name in CONVEX_MODELS:  # their matrix has further columns, after those of the inputs
        return True
    try:
        model = build_model(spec, job.given_model)
    except InputError:  # the user's model needs its previous width
        return False
    parameters = get_trainable_parameters(model)
    resized = _find_resized_tensors(get_live_state(model), job.initial)
    return len(resized) == 1 and all(
        name in parameters
        and parameters[name].shape[1:] == (get_encoded_width(spec.columns or ()),)
        for name in resized
    )


def _find_resized_tensors(weights: Weights, reference: Weights) -> list[str]:
    return [
        name
        for name, tensor in weights.items()
        if name not in STATISTICS and tensor.shape != reference[name].shape
    ]


def _extend_mask(mask: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([mask, mask.new_ones(length - len(mask))])


def _compute_input_mask(columns: list[Column], wider_columns: list[Column]) -> torch.Tensor:
    """Return, for each encoded input of `wider_columns`, whether `columns` has it too."""
    pairs = list(zip(columns, wider_columns, strict=True))
    numbers = [True for _, wider in pairs if wider.is_numeric]
    missing_flags = [
        column.has_missing_values for column, wider in pairs if wider.has_missing_values
    ]
    categories = [
        index < column.category_count
        for column, wider in pairs
        for index in range(wider.category_count)
    ]
    return torch.tensor(numbers + missing_flags + categories)
