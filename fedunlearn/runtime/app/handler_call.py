"""Call one of the app's own handlers under the node's training plan."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from flwr.app import Context, Message, MetricRecord
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.messages import serialization
from fedunlearn.messages.app import HEADER_KEY, RoundHeader, RoundReport
from fedunlearn.runtime.app.context_state import use_retraining_state
from fedunlearn.runtime.app.loaders import LoaderInterceptor
from fedunlearn.runtime.app.plan import TrainingPlan


def call_app_handler(
    handler: Callable[[Message, Context], Message],
    message: Message,
    context: Context,
    plan: TrainingPlan,
    header: RoundHeader | None,
    config: DataConfig,
) -> Message:
    """Return the handler's reply, or decline if it may have trained on excluded rows."""
    is_training = message.metadata.message_type.partition(".")[0] == "train"
    is_restricted = plan.settings.is_restricted
    row_count, retained_count = (0, 0) if plan.settings.is_withdrawn else plan.count_training_rows()
    if plan.settings.is_withdrawn or (is_training and not retained_count):
        raise QueryDeclinedError(
            "Its data were forgotten, or too few rows remain.", code="data-forgotten"
        )
    strength = header.watermark_strength if header and is_training else 0.0
    interceptor = plan.create_interceptor(config, strength)
    observer = _StepObserver(interceptor, is_restricted)
    with (
        use_retraining_state(context) if header and header.is_retraining else nullcontext(),
        interceptor.activate() if is_training or is_restricted else nullcontext(),
        register_optimizer_step_pre_hook(observer.observe_step),
    ):
        reply = handler(message, context)
    if reply.has_error() or not is_training:
        return reply

    uses_planned_rows = interceptor.epoch_count > 0 and not observer.has_unplanned_step
    if is_restricted:
        if not uses_planned_rows:
            raise _build_unplanned_rows_error()
        for record in reply.content.values():
            if isinstance(record, MetricRecord):  # `len(loader.dataset)` counts excluded rows
                keys = [key for key, value in record.items() if value == row_count]
                record.update(dict.fromkeys(keys, retained_count))
    if header:
        settings = {"batch_size": interceptor.batch_size, "epochs": interceptor.epoch_count}
        report = RoundReport(
            uses_planned_rows=uses_planned_rows,
            sample_count=interceptor.sample_count,
            settings=settings | observer.settings,
        )
        reply.content.update(serialization.encode_record(report, HEADER_KEY))
    return reply


class _StepObserver:
    """Records the settings of the handler's optimizer, and whether it steps on unknown rows."""

    def __init__(self, interceptor: LoaderInterceptor, is_restricted: bool) -> None:
        self.interceptor, self.is_restricted = interceptor, is_restricted
        self.has_unplanned_step = False
        self.settings: dict[str, Any] = {}

    def observe_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Decline a step on rows that may be excluded. Keep the settings of the highest rate."""
        if not self.interceptor.has_selected_batch:
            self.has_unplanned_step = True
            if self.is_restricted:
                raise _build_unplanned_rows_error()
        group = optimizer.param_groups[0]
        if (lr := float(group.get("lr") or 0)) > self.settings.get("lr", 0):
            self.settings = {"optimizer": type(optimizer).__name__.lower(), "lr": lr}
            for key in group.keys() & {"momentum", "weight_decay"}:
                self.settings[key] = float(group[key])


def _build_unplanned_rows_error() -> QueryDeclinedError:
    return QueryDeclinedError(
        "It has forgotten rows, and cannot exclude them: the app's handler does not train through"
        " a DataLoader on the rows that add_unlearning's data returns.",
        code="handler-bypasses-loader",
    )
