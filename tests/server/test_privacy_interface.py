"""The server's privacy mechanisms, alone and composed."""

import pytest

from fedunlearn.core.config.schema import PrivacyConfig
from fedunlearn.core.errors import InputError
from fedunlearn.federation.server.participants import Participants
from fedunlearn.messages import ClientMetadata, QueryContext
from fedunlearn.privacy.differential_privacy.server import DifferentialPrivacy
from fedunlearn.privacy.secure_aggregation.server import create_aggregation_privacy

PLAINTEXT_CLIENTS = Participants(a=ClientMetadata(), b=ClientMetadata())
MIXED_CLIENTS = Participants(
    a=ClientMetadata(), b=ClientMetadata(public_key="0" * 64, reveal=["history"])
)

pytestmark = pytest.mark.parametrize("with_dp", [False, True])


def create_privacy(secure, with_dp):
    aggregation = create_aggregation_privacy(PrivacyConfig(secure=secure))
    return DifferentialPrivacy(aggregation, 1e-5, None, []) if with_dp else aggregation


def test_client_with_public_key_upgrades_unset_aggregation(with_dp):
    privacy = create_privacy(None, with_dp)
    assert privacy.negotiate(PLAINTEXT_CLIENTS) is privacy
    assert (privacy.masks_replies, privacy.min_participant_count) == (False, 1)
    upgraded = privacy.negotiate(MIXED_CLIENTS)
    assert (upgraded.masks_replies, upgraded.min_participant_count) == (True, 2)
    assert upgraded.configure_query_context(QueryContext(seed=0)).privacy.secure is True
    assert upgraded.has_budget is with_dp and upgraded.sends_scores is not with_dp
    assert upgraded.negotiate(MIXED_CLIENTS) is upgraded


def test_client_with_public_key_conflicts_with_secure_false(with_dp):
    with pytest.raises(InputError, match=r": b\.") as caught:
        create_privacy(False, with_dp).negotiate(MIXED_CLIENTS)
    assert caught.value.code == "secure-aggregation-required"


def test_only_secure_aggregation_requires_consent(with_dp):
    create_privacy(False, with_dp).require_consent(MIXED_CLIENTS, "history", ["a", "b"], "Cause")
    privacy = create_privacy(True, with_dp)
    privacy.require_consent(MIXED_CLIENTS, "history", ["b"], "Cause")
    with pytest.raises(InputError, match="consent of a:") as caught:
        privacy.require_consent(MIXED_CLIENTS, "history", ["a", "b"], "Cause")
    assert caught.value.code == "consent-required"
