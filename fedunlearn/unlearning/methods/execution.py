"""Run any registered method: its server function, and its handlers on a client."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.core.config.user_functions import get_import_path
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.progress import log
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import MethodStep, Query, Reply
from fedunlearn.unlearning.methods.client_loading import load_method
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.interface import Method, MethodResult, QueryHandlers


def run_method(job: UnlearningContext, method: Method) -> MethodResult:
    """Run `method` on the server. Its seeds do not depend on earlier runs on the same `job`."""
    job = replace(job, seed_counts=Counter())
    return _run_user_method(job, method) if method.runs_user_code() else method.unlearn(job)


def _run_user_method(job: UnlearningContext, method: Method) -> MethodResult:
    # Clones, so that an in-place update cannot change the weights that the checks compare with.
    weights, initial = ({k: t.clone() for k, t in w.items()} for w in (job.weights, job.initial))
    try:
        returned: object = method.unlearn(replace(job, weights=weights, initial=initial))
    except FedUnlearnError:
        raise
    except Exception as error:  # user code may raise anything
        log.exception("The method failed")
        raise FedUnlearnError(
            f"The method raised {type(error).__name__}: {error}. run.log has the traceback.",
            code="method-raised",
        ) from error
    result = returned if isinstance(returned, MethodResult) else MethodResult(cast(Any, returned))
    if not isinstance(result.weights, dict):
        raise FedUnlearnError(
            f"The method returned a {type(result.weights).__name__}, not weights by name.",
            code="invalid-method-result",
        )
    detached = {name: tensor.detach() for name, tensor in result.weights.items()}
    return replace(result, weights=job.weights | detached)


def collect_query_handlers() -> QueryHandlers:
    """Return the client handlers of all registered methods, by query type."""
    handlers: dict[type[Query], Callable[[Site, Any], Reply]] = {MethodStep: _handle_step}
    for method_class in get_method_classes().values():
        import_path = None if method_class.is_built_in() else get_import_path(method_class)
        for query_type, handler in cast(type[Method], method_class).get_query_handlers().items():
            handlers[query_type] = partial(_handle_if_allowed, import_path, handler)
    return handlers


def _handle_step(site: Site, query: MethodStep) -> Reply:
    return cast(Method, load_method(site.policy, query)).handle_step(site, query)


def _handle_if_allowed(
    import_path: str | None, handler: Callable[[Site, Any], Reply], site: Site, query: Query
) -> Reply:
    site.policy.require_allowed(import_path)
    return handler(site, query)
