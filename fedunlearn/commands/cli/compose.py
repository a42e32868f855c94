"""Compose a validated `Config` from Hydra overrides, or one per job of a sweep."""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import cache
from itertools import filterfalse, islice, product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedunlearn.commands.cli.arguments import CONFIG_GROUPS
from fedunlearn.core.config.loading import load_config
from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.stored_settings import IMMUTABLE_SECTIONS, flatten_settings
from fedunlearn.core.config.variants import expand_method_variants
from fedunlearn.core.errors import InputError, build_unknown_name_error

PRIMARY_CONFIG_NAME, EXPERIMENT_GROUP = "fedunlearn", "experiment"

MAX_JOB_COUNT = 1000


def parse_overrides(texts: Sequence[str]) -> list[Override]:
    """Parse `KEY=VALUE` texts with Hydra's grammar."""
    overrides = []
    for text in texts:
        try:
            overrides.append(OverridesParser.create().parse_override(text))
        except HydraException:
            raise InputError(
                f"Cannot read {text}. Write KEY=VALUE, and quote text with special characters"
                " twice, like this: \"request.clients=['St. Mary (east)']\"",
                code="override-syntax",
            ) from None
    return overrides


def compose_config(texts: Sequence[str], config_dir: str) -> tuple[Config, frozenset[str]]:
    """Return the config, and the dotted keys that the user has set explicitly."""
    overrides = parse_overrides(texts)
    _validate_overrides(overrides, Path(config_dir))
    config, _ = load_config([_compose_values(overrides, Path(config_dir))])
    defaults = flatten_settings(asdict(Config()))
    explicit_keys = {
        key for key, value in flatten_settings(asdict(config)).items() if value != defaults.get(key)
    }
    override_keys = (override.key_or_group for override in overrides)
    explicit_keys |= {f"{key}.name" if key in CONFIG_GROUPS else key for key in override_keys}
    expand_method_variants(config, explicit_keys, has_history=True)
    return config, frozenset(explicit_keys)


@cache
def _register_config_groups(method_names: tuple[str, ...]) -> None:
    """Store the config groups in Hydra. `method_names` is the cache key: methods can be added."""
    store, defaults = ConfigStore.instance(), asdict(Config())
    defaults["model"]["_target_"] = None
    for group, names in CONFIG_GROUPS.items():
        for name in names:
            node = {"name": name}
            if group != "method":
                node = defaults[group] | node
            elif not (method_class := get_method_classes()[name]).runs_user_code():
                node = method_class.from_values(node).to_values()
            store.store(group=group, name=name, node=node)
    choices = [{group: defaults[group]["name"]} for group in CONFIG_GROUPS]
    ungrouped_defaults = {key: value for key, value in defaults.items() if key not in CONFIG_GROUPS}
    store.store(
        name=PRIMARY_CONFIG_NAME,
        node={"defaults": ["_self_", *choices, {EXPERIMENT_GROUP: None}], **ungrouped_defaults},
    )


def _compose_values(overrides: list[Override], config_dir: Path) -> dict[str, Any]:
    """Let Hydra select the config groups, and then set the values of single keys."""
    selections = tuple(
        (override.input_line or "").lstrip("+") for override in filter(_needs_hydra, overrides)
    )
    method_names = tuple(get_method_classes())
    _register_config_groups(method_names)
    try:
        # A user's conf/ may have groups with our names, so it is searched only for `experiment=`.
        if any(override.key_or_group == EXPERIMENT_GROUP for override in overrides):
            with initialize_config_dir(str(config_dir.absolute()), version_base=None):
                config = compose(PRIMARY_CONFIG_NAME, list(selections))
        else:
            config = OmegaConf.create(_compose_built_in_groups(selections, method_names))
        for override in filterfalse(_needs_hydra, overrides):
            # An unknown key is added, so that `load_config` rejects it with a hint.
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
        values: Any = OmegaConf.to_container(config, resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(
            str(error.__cause__ or error).splitlines()[0], code="invalid-override"
        ) from error
    if values["model"].get("_target_") is None:
        values["model"].pop("_target_", None)
    return values


def _needs_hydra(override: Override) -> bool:
    """Return whether `override` selects a group, deletes a key or configures Hydra itself."""
    key = override.key_or_group
    return (
        key in (*CONFIG_GROUPS, EXPERIMENT_GROUP)
        or key.startswith(("hydra.", "hydra/"))
        or override.is_delete()
    )


@cache
def _compose_built_in_groups(selections: tuple[str, ...], method_names: tuple[str, ...]) -> Any:
    """Return Hydra's config as plain values. It is cached, since the jobs of a sweep share it."""
    with initialize_config_module("fedunlearn.core.config", version_base=None):
        return OmegaConf.to_container(compose(PRIMARY_CONFIG_NAME, list(selections)))


def _validate_overrides(overrides: list[Override], config_dir: Path) -> None:
    """Reject a sweep without `-m`, or an unknown choice. Hydra's errors would have no hint."""
    experiments = sorted(path.stem for path in (config_dir / EXPERIMENT_GROUP).glob("*.yaml"))
    for override in overrides:
        key, value = override.key_or_group, override.value()
        if override.is_sweep_override():
            raise InputError(
                f"{override.input_line} is a sweep: add -m, or write a list as [a,b].",
                code="sweep-needs-multirun",
            )
        if key == EXPERIMENT_GROUP and str(value) not in experiments:
            raise build_unknown_name_error(
                f"experiment in {config_dir / EXPERIMENT_GROUP}", value, experiments
            )
        if key in CONFIG_GROUPS and str(value) not in CONFIG_GROUPS[key]:
            raise build_unknown_name_error(key, value, CONFIG_GROUPS[key])


@dataclass(frozen=True)
class SweepJob:
    """One job: its swept values, its config, and the dotted keys that the user has set."""

    swept_values: dict[str, str]
    config: Config
    explicit_keys: frozenset[str]


def plan_jobs(arguments: Namespace) -> tuple[Path | None, list[SweepJob]]:
    """Return the directory for a sweep's tables, and all jobs, validated before any runs."""
    command, is_sweep = arguments.command, arguments.multirun
    axes = [
        _expand_override(override, is_sweep) for override in parse_overrides(arguments.overrides)
    ]
    if math.prod(map(len, axes)) > MAX_JOB_COUNT:
        raise InputError(
            f"This sweep has more than the limit of {MAX_JOB_COUNT} jobs.", code="too-many-jobs"
        )
    default_directory = None
    if command in ("run", "compare"):
        default_directory = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    jobs = []
    for combination in product(*axes):
        swept_values = {key: value for _, key, value in combination if key}
        config, explicit_keys = compose_config(
            [text for text, _, _ in combination], arguments.config_dir
        )
        jobs.append(
            SweepJob(
                swept_values, replace(config, dir=config.dir or default_directory), explicit_keys
            )
        )
    directories = {job.config.dir for job in jobs}
    if not is_sweep or None in directories:
        return None, jobs
    sweep_directory = Path(jobs[0].config.dir or "").expanduser()
    if len(directories) > 1:
        return sweep_directory.parent, jobs
    return sweep_directory, [_assign_job_directory(command, sweep_directory, job) for job in jobs]


def _expand_override(override: Override, is_sweep: bool) -> list[tuple[str, str, str]]:
    """Return (override text, key, value) per value. Key and value are empty unless it is swept."""
    if not (is_sweep and override.is_sweep_override()):
        return [(override.input_line or "", "", "")]
    if not override.is_discrete_sweep():
        raise InputError(
            f"{override.input_line}: a sweep needs a list or a range of values.",
            code="invalid-sweep",
        )
    key, values = override.get_key_element(), override.sweep_string_iterator()
    return [
        (f"{key}={value}", key.lstrip("+"), value) for value in islice(values, MAX_JOB_COUNT + 1)
    ]


def _assign_job_directory(command: str, sweep_directory: Path, job: SweepJob) -> SweepJob:
    """Give `job` a subdirectory. Jobs of `compare` share one if their training is the same."""
    distinguishing_values = {
        key: value
        for key, value in job.swept_values.items()
        if command in ("run", "train", "adopt")
        or (
            command == "compare"
            and key.partition(".")[0] in (*IMMUTABLE_SECTIONS, EXPERIMENT_GROUP)
        )
    }
    name = ",".join(
        f"{key}={quote(value, safe='')}" for key, value in distinguishing_values.items()
    )
    return replace(job, config=replace(job.config, dir=str(sweep_directory / name)))
