"""Validate the settings of a run under differential privacy, and derive its privacy budget."""

import math
import shlex
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from fedunlearn.core.config.method_registry import MethodSettings, get_method_classes
from fedunlearn.core.config.schema import SUPPLIED_MODEL, Config, PrivacyConfig
from fedunlearn.core.config.task_settings import BALANCED
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.requests import Request
from fedunlearn.data.sequences import RaggedArray
from fedunlearn.data.targets import get_target_form
from fedunlearn.federation.client.dataset_statistics import compute_column_sums, compute_target_sums
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.local_data import LocalData, create_server_site
from fedunlearn.messages import PrivacyBudget, PublicForm
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.privacy.differential_privacy.server import DifferentialPrivacy
from fedunlearn.storage.run_directory import RunDirectory


def check_settings(
    config: Config, directory: RunDirectory, methods: Sequence[MethodSettings]
) -> None:
    """Raise an `InputError` if `privacy.epsilon` conflicts with the run, `config` or `methods`."""
    privacy = config.privacy
    if directory.exists:
        stored = PrivacyConfig(**directory.read_manifest().config["privacy"])
        if (stored.epsilon is None) != (privacy.epsilon is None):
            raise InputError(
                f"This run was trained {'with' if stored.epsilon else 'without'} privacy.epsilon,"
                " and ε must cover all that its clients send. Start a new run that leaves out the"
                f" same data: dir=NEW {shlex.quote(f'inherit_requests={directory.path}')}",
                code="dp-setting-changed",
            )
        if privacy.epsilon and stored.delta != privacy.delta:
            raise InputError(
                f"This run has privacy.delta={stored.delta:g}, which cannot change.",
                code="immutable-setting",
            )
    if privacy.epsilon is None:
        return
    if get_task_class(task_name := config.task["name"]).compares_rows:
        raise InputError(
            f"privacy.epsilon clips each row's gradient, but in task={task_name} a row's loss"
            " depends on the other rows. Train without privacy.epsilon; secure aggregation works.",
            code="dp-coupled-loss",
        )
    if config.task.get("class_weights") == BALANCED:
        raise InputError(
            "With privacy.epsilon, clients do not count their classes. Give task.class_weights as"
            " numbers.",
            code="dp-balanced-weights",
        )
    if config.train.snapshot:
        raise InputError(
            "train.snapshot needs curvature, which is not sent with privacy.epsilon.",
            code="dp-snapshot-unsupported",
        )
    if unsupported := sorted({method.name for method in methods if not method.supports_dp}):
        supported = [name for name, cls in get_method_classes().items() if cls.supports_dp]
        raise InputError(
            f"privacy.epsilon does not cover method={format_list(unsupported)}. Use one of"
            f" {format_list(supported)}.",
            code="dp-method-unsupported",
        )


def attach_privacy_budget(
    config: Config, run_key: str, data: LocalData, federation: Federation
) -> Federation:
    """Return `federation` under differential privacy, if `privacy.epsilon` is set.

    The budget has so many rounds that training leaves the fraction `privacy.reserve` of them.
    """
    privacy, train = config.privacy, config.train
    if privacy.epsilon is None:
        return federation
    budget = PrivacyBudget(
        run_key=sha256(f"budget {run_key}".encode()).hexdigest()[:32],
        epsilon=privacy.epsilon,
        delta=privacy.delta,
        max_grad_norm=privacy.clip,
        rounds=math.ceil(train.rounds / (1 - privacy.reserve) - 1e-9),
        epochs=train.epochs,
        batch_size=train.batch_size,
        labels=privacy.labels or _list_test_mask_classes(config, data),
        form=_build_public_form(config, data),
    )
    columns, targets = None, []
    if data.test is not None:
        site, weights = create_server_site(data, federation, data.test, []), np.ones(len(data.test))
        columns, targets = compute_column_sums(site, weights), compute_target_sums(site, weights)
    mechanism = DifferentialPrivacy(federation.privacy, privacy.delta, columns, targets)
    return federation.with_query_context(budget=budget).with_privacy(mechanism)


def _list_test_mask_classes(config: Config, data: LocalData) -> list[str]:
    """Return the class numbers up to the highest in the test data's masks, if it has any."""
    if data.test is None or not get_task_class(config.task["name"]).has_mask_targets:
        return []
    form = get_target_form(data.test, config.task["name"])
    return [str(number) for number in range(form.classes if form else 0)]


def _build_public_form(config: Config, data: LocalData) -> PublicForm:
    """Return what the settings and the test data say about the form of the clients' data."""
    image_shape, test = config.data.image_shape, data.test
    if test is None:
        return PublicForm(image_shape=image_shape)
    return PublicForm(
        column_kinds=test.columns or {},
        image_shape=image_shape or (list(test.x.shape[1:]) if len(test.x.shape) == 4 else None),
        sequence_targets=isinstance(test.targets, RaggedArray),
    )


def validate_client_rows(directory: RunDirectory, federation: Federation) -> None:
    """Have the clients compare their rows with a spec that is not the stored one yet.

    The server cannot do so, since their metadata only repeat the public form.
    """
    if not directory.exists or directory.read_manifest().model.mask_255 != federation.spec.mask_255:
        federation.collect_metadata(Request())


def require_public_facts(
    config: Config, directory: RunDirectory, data: LocalData, federation: Federation
) -> None:
    """Require a public source for the columns and labels, which private clients do not send."""
    clients = federation.clients
    if not federation.privacy.has_public_metadata or directory.exists:
        return
    if clients.tables and (data.test is None or data.test.columns is None):
        raise InputError(
            "With privacy.epsilon, clients send no statistics of their tables. Name a table that"
            " needs no protection as data.test: its means and categories then encode theirs.",
            code="dp-test-table-required",
        )
    has_numeric_labels = all(metadata.labels is None for metadata in clients.values())
    can_infer_outputs = all(metadata.targets for metadata in clients.values()) or (
        has_numeric_labels and config.model["name"] in ("custom", SUPPLIED_MODEL)
    )
    if not (config.privacy.labels or data.test is not None or can_infer_outputs):
        raise InputError(
            "With privacy.epsilon, clients do not say which labels they have. List them, as in"
            " privacy.labels=[ill,well] or [0,1,2], or name data.test.",
            code="dp-labels-required",
        )
