"""The mechanism that declines a reply computed from fewer rows than `privacy.min_samples`."""

from fedunlearn.federation.client.mechanisms import PrivacyMechanism
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import Query, Reply, serialization


class MinSampleCount(PrivacyMechanism):
    """Counts the rows that were actually read, whatever the handler or the server's settings."""

    def postprocess_reply(self, site: Site, query: Query, reply: Reply) -> Reply:
        """Return `reply`, if the rows read suffice for each of its per-parameter sums."""
        tensor_fields = serialization.get_tensor_fields(type(reply))
        if sum_count := sum(getattr(reply, name) is not None for name in tensor_fields):
            site.protection.require_minimum(site.inputs.used_mask, sum_count)
        return reply
