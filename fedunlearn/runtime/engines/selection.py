"""`engine=auto`: use Ray if it saves more time than it takes to start.

The estimate depends on sizes and not on timings, so the same command always gets the same engine.
"""

from importlib.util import find_spec

from fedunlearn.core.config.model_settings import NEWTON
from fedunlearn.core.config.schema import EngineConfig
from fedunlearn.core.config.user_functions import SUPPLIED_FUNCTION_PREFIX
from fedunlearn.core.errors import InputError
from fedunlearn.runtime.engines.resources import Resources
from fedunlearn.runtime.engines.workload import Workload

RAY_START_SECONDS = 8.0
TYPICAL_NEWTON_ROUND_COUNT = 8  # of a whole training, to which `train.rounds` does not apply


def requires_ray(config: EngineConfig) -> bool:
    """Return whether `config` needs Ray: for a cluster, a worker count or a hard timeout."""
    if config.name == "inline":
        return False
    if find_spec("ray") is None:
        if config.name == "ray" or config.address:
            raise InputError(
                "Ray is not installed. Use engine=inline, or: pip install ray",
                code="missing-dependency",
            )
        return False
    has_timeout = config.timeout != type(config).timeout
    return bool(config.name == "ray" or config.address or config.workers or has_timeout)


def is_ray_faster(
    config: EngineConfig, expected_rounds: float, workload: Workload, resources: Resources
) -> bool:
    """Return whether `engine=auto` should use Ray for `expected_rounds` rounds of training."""
    if config.name != "auto" or find_spec("ray") is None:
        return False
    if str(workload.federation.spec.task.target).startswith(SUPPLIED_FUNCTION_PREFIX):
        return False
    if (train := workload.federation.train).optimizer == NEWTON:
        expected_rounds *= TYPICAL_NEWTON_ROUND_COUNT / train.rounds
    privacy = workload.federation.privacy
    is_plaintext = not (privacy.masks_replies or privacy.has_budget)
    if resources.gpus == 1 and is_plaintext and workload.supports_replicas:
        return False  # streams share a GPU better than processes do
    task_seconds = workload.estimate_task_seconds(resources.threads)
    worker_count = max(1, min(resources.workers, len(task_seconds)))
    return expected_rounds * sum(task_seconds) * (1 - 1 / worker_count) > RAY_START_SECONDS
