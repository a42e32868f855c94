"""The chain of privacy mechanisms that every reply passes before it leaves a client."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fedunlearn.federation.client.site import Site
from fedunlearn.messages import GRADIENT, Query, Reply, Update
from fedunlearn.numerics.generators import use_global_seed

type Handler = Callable[[Site, Any], Reply]


class PrivacyMechanism:
    """One link of the chain, for one query. Each hook may raise QueryDeclinedError."""

    def prepare_site(self, site: Site, query: Query) -> Site:
        """Return the site on which `query` is to be answered. No row has been used yet."""
        return site

    def select_handler(self, query: Query, handler: Handler) -> Handler:
        """Return `handler`, or the function that must answer `query` in its place."""
        return handler

    def postprocess_reply(self, site: Site, query: Query, reply: Reply) -> Reply:
        """Return what the next mechanism, or else the server, gets in place of `reply`."""
        return reply


def answer_query(
    site: Site, query: Query, handler: Handler, mechanisms: Sequence[PrivacyMechanism]
) -> Reply:
    """Run `handler`, and pass its reply through `mechanisms` in order.

    The query passes them in reverse order, so the one nearest to the server can decline it first.
    """
    for mechanism in reversed(mechanisms):
        site = mechanism.prepare_site(site, query)
        handler = mechanism.select_handler(query, handler)
    site.runner.cache.samples_passed = 0
    seed = site.protection.derive_query_seed(getattr(query, "seed", 0))
    with use_global_seed(seed, site.device):
        reply = handler(site, query)
    if isinstance(reply, Update):
        reply.values |= {name + GRADIENT: mean for name, mean in site.mean_gradient.items()}
    reply = replace(reply, samples_passed=site.runner.cache.samples_passed)
    for mechanism in mechanisms:
        reply = mechanism.postprocess_reply(site, query, reply)
    return reply
