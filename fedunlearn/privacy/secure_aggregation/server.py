"""The server's side of secure aggregation, and its negotiation with the clients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedunlearn.core.config.schema import PrivacyConfig
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.federation.server.aggregation import AggregationSpec, Aggregator
from fedunlearn.federation.server.channel import Channel
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.privacy import ServerPrivacy
from fedunlearn.messages import DatasetStatistics, QueryContext, Reply, StatisticsQuery
from fedunlearn.privacy.secure_aggregation.aggregator import SecureAggregator
from fedunlearn.privacy.secure_aggregation.server_statistics import aggregate_dataset_statistics


def create_aggregation_privacy(config: PrivacyConfig) -> ServerPrivacy:
    """Create the mechanism that `privacy.secure` selects. If it is unset, the clients decide."""
    if config.secure:
        return SecureAggregation()
    return PlaintextAggregation(can_upgrade=config.secure is None)


@dataclass(frozen=True)
class PlaintextAggregation(ServerPrivacy):
    """No masking, for as long as no client requires it."""

    can_upgrade: bool

    def negotiate(self, clients: Participants) -> ServerPrivacy:
        """Return secure aggregation if a client has sent a public key, and so requires it."""
        requiring_clients = clients.select_names(lambda metadata: metadata.public_key)
        if not requiring_clients:
            return self
        if not self.can_upgrade:
            raise InputError(
                "privacy.secure=false, but the operators of these clients require secure"
                f" aggregation: {format_list(sorted(requiring_clients))}. Use privacy.secure=true.",
                code="secure-aggregation-required",
            )
        return SecureAggregation()


class SecureAggregation(ServerPrivacy):
    """Clients mask their replies, so that the server can decode only the total."""

    masks_replies = True
    min_participant_count = 2

    def configure_query_context(self, query_context: QueryContext) -> QueryContext:
        """Return `query_context` with `privacy.secure=true`."""
        return replace(query_context, privacy=replace(query_context.privacy, secure=True))

    def complete_metadata(
        self,
        clients: Participants,
        aggregate_statistics: Callable[[StatisticsQuery], DatasetStatistics],
    ) -> Participants:
        """Return `clients` with the totals of their statistics, from a masked sum."""
        return aggregate_dataset_statistics(clients, aggregate_statistics) if clients else clients

    def create_aggregator[R: Reply](
        self, channel: Channel, metadata: Participants, spec: AggregationSpec[R]
    ) -> Aggregator[R]:
        """Create an aggregator of masked replies, unless `spec.plaintext` is set."""
        if spec.plaintext or not spec.clients:
            return Aggregator(channel, spec)
        if len(spec.clients) == 1 and not spec.query.for_target_clients:
            cause = "A sum over one client is that client's reply"
            self.require_consent(metadata, "alone", spec.clients, cause)
        return SecureAggregator(channel, spec, metadata)

    def require_consent(
        self, metadata: Participants, disclosure: str, clients: Sequence[str], cause: str
    ) -> None:
        """Raise an `InputError` unless each of `clients` has `disclosure` in its `reveal` list."""
        if refusing := sorted(name for name in clients if disclosure not in metadata[name].reveal):
            raise InputError(
                f"{cause}, which secure aggregation cannot mask. It needs the consent of"
                f' {format_list(refusing)}: reveal = ["{disclosure}"] in the config of a node that'
                f" requires secure aggregation, or else privacy.reveal=[{disclosure}].",
                code="consent-required",
            )
