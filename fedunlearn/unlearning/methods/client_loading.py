"""Load the method that a query names, if the client's operator allows it."""

from fedunlearn.core.config.method_registry import MethodSettings, build_method
from fedunlearn.core.config.user_functions import get_import_path, load_user_function
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.messages import MethodStep


def load_method(policy: ClientPolicy, query: MethodStep) -> MethodSettings:
    """Build `query.method`. A class from outside the package must be in the node's `allow`."""
    if query.import_path:
        policy.require_allowed(query.import_path)
        load_user_function(query.import_path)  # the import registers the class
    method = build_method(query.method)
    policy.require_allowed(None if method.is_built_in() else get_import_path(type(method)))
    return method
