"""Compute a masked sum: add the replies, and then get the self-masks' seeds from one client.

The pairwise masks cancel only if every participant has replied. If one has not, the others reply
again under new masks. The self-masks of the first replies are never removed, so a late reply
reveals nothing.
"""

import math
import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flwr.app import Message

from fedunlearn.core.errors import FedUnlearnError, format_list
from fedunlearn.federation.server.aggregation import (
    AggregationResult,
    AggregationSpec,
    Aggregator,
    format_failures,
)
from fedunlearn.federation.server.channel import Channel
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import Layout, Masked, Masking, Reply, Seeds, Unmask, serialization
from fedunlearn.privacy.secure_aggregation import fixed_point
from fedunlearn.privacy.secure_aggregation.ring import Vector

RANGE_BITS_PER_OVERFLOW, MAX_EXTRA_RANGE_BITS = 10, 150

type EncryptedSeeds = dict[str, list[str]]  # by sender: its seed, encrypted for each participant


class SecureAggregator[R: Reply](Aggregator[R]):
    """Sums masked replies, and repeats the query after a dropout or a fixed-point overflow."""

    def __init__(self, channel: Channel, spec: AggregationSpec[R], metadata: Participants) -> None:
        super().__init__(channel, spec)
        self.metadata, self.participants = metadata, list(spec.clients)
        self.extra_range_bits = channel.transport.extra_range_bits.setdefault(
            spec.expected.type.__name__, {}
        )

    def build_messages(self) -> list[Message]:
        """Return the query's message for each participant, with new masks on each call."""
        metadata, query_context = self.metadata, self.channel.query_context
        class_count = query_context.model.classes if query_context.model else 0
        reference_tensors = self.spec.expected.reference_tensors or {}
        self.masking = Masking(
            nonce=secrets.token_hex(16),
            public_keys=[metadata[name].public_key or "" for name in self.participants],
            sample_count=metadata.retained_rows + metadata.forget_rows,
            list_length=1 + max(class_count, *(client.classes for client in metadata.values())),
            shapes={name: list(tensor.shape) for name, tensor in reference_tensors.items()},
            extra_range_bits=dict(self.extra_range_bits),
            hides_contributors=bool(self.channel.scope.request.all_subject_ids),
            is_partial=metadata.has_masked_counts
            and not set(metadata.training_clients) <= set(self.participants),
        )
        channel = replace(self.channel, query_context=replace(query_context, masking=self.masking))
        return channel.build_messages(self.spec.query, self.participants)

    def aggregate_replies(self, messages: Iterable[Message]) -> AggregationResult[R]:
        """Sum the masked replies in `messages`, and unmask and validate their total."""
        min_reply_count, failures = self.spec.min_reply_count, dict[str, str]()
        while True:
            masked_sum, layout, encrypted_seeds = self._sum_masked_replies(
                messages, None if min_reply_count is None else failures
            )
            if len(encrypted_seeds) < len(self.participants):
                self.participants = list(encrypted_seeds)
                if len(self.participants) < max(min_reply_count or 0, 1):
                    return AggregationResult(None, self.participants, failures, masked=True)
                self._require_two_participants(failures)
            elif (total := self._unmask_total(masked_sum, layout, encrypted_seeds)) is not None:
                return AggregationResult(total, self.participants, failures, masked=True)
            messages = self.channel.transport.send_messages(self.build_messages())

    def _sum_masked_replies(
        self, messages: Iterable[Message], failures: dict[str, str] | None
    ) -> tuple[Vector | None, Layout, EncryptedSeeds]:
        masked_sum, layout, encrypted_seeds = None, Layout(), {}
        word_size = fixed_point.get_word_size(self.spec.expected.type)
        for name, reply in self.channel.transport.read_replies(
            messages, self.participants, ReplySpec(Masked), failures
        ):
            if masked_sum is None:
                layout = reply.layout
            size = sum(math.prod(shape) for shape in layout.tensors.values())
            try:
                if reply.layout != layout or len(reply.encrypted_seeds) != len(self.participants):
                    raise ValueError("The layouts differ.")
                vector = Vector.from_tensors(
                    reply.data, size, word_size, sum(layout.numbers.values())
                )
            except KeyError, ValueError:
                raise FedUnlearnError(
                    f"The masked reply of client {name} has another layout than the others. Check"
                    " that all clients have the same release of fedunlearn. Nothing was changed.",
                    code="masked-layout-mismatch",
                ) from None
            encrypted_seeds[name] = reply.encrypted_seeds
            if masked_sum is None:
                masked_sum = vector
            else:
                masked_sum.add(vector)
        return masked_sum, layout, encrypted_seeds

    def _unmask_total(
        self, masked_sum: Vector | None, layout: Layout, encrypted_seeds: EncryptedSeeds
    ) -> R | None:
        """Return the total, or None if it overflowed and must be summed with a wider range."""
        assert masked_sum is not None
        transport, query, expected = self.channel.transport, self.spec.query, self.spec.expected
        seeds = self._request_seeds(encrypted_seeds)
        try:
            masked_sum.add_masks((bytes.fromhex(seed), -1) for seed in seeds)
            decoded = fixed_point.decode_total(
                masked_sum, layout, expected.type, query, self.masking
            )
        except (KeyError, TypeError, ValueError) as error:
            raise self._create_total_error("a masked sum that does not add up") from error
        transport.cost.samples += decoded.total.samples_passed
        transport.disclosure_log.record_single_contributor(
            query, decoded.single_contributor_fields, len(self.participants)
        )
        for path in decoded.overflowed_paths:
            bit_count = self.extra_range_bits.get(path, 0) + RANGE_BITS_PER_OVERFLOW
            self.extra_range_bits[path] = bit_count
            if bit_count > MAX_EXTRA_RANGE_BITS:
                raise self._create_total_error(f"values too large to mask in {path}")
        if decoded.overflowed_paths:
            return None
        empty_fields: Any = {
            name: None
            for name in serialization.get_tensor_fields(expected.type)
            if not getattr(decoded.total, name)
        }
        if reason := expected.find_error(replace(decoded.total, **empty_fields)):
            raise self._create_total_error(f"a wrong total, as if one client {reason}")
        return decoded.total

    def _request_seeds(self, encrypted_seeds: EncryptedSeeds) -> list[str]:
        """Return the seeds of all self-masks, from the first participant that replies.

        Any participant can decrypt all of them, so a dropout after its masked reply is harmless.
        """
        failures: dict[str, str] = {}
        for index, name in enumerate(self.participants):
            ciphertexts = [by_recipient[index] for by_recipient in encrypted_seeds.values()]
            query = Unmask(
                nonce=self.masking.nonce,
                public_keys=self.masking.public_keys,
                encrypted_seeds=ciphertexts,
            )
            replies = self.channel.query_each_client(query, [name], ReplySpec(Seeds), failures)
            if reply := dict(replies).get(name):
                return reply.seeds
        raise FedUnlearnError(
            f"No client unmasked the sum: {format_failures(failures)}. Nothing was changed.",
            code="unmasking-failed",
        )

    def _require_two_participants(self, failures: dict[str, str]) -> None:
        name = self.participants[0]
        if len(self.participants) == 1 and "alone" not in self.metadata[name].reveal:
            raise FedUnlearnError(
                f"Secure aggregation needs two clients, and only {name} is left without"
                f" {format_failures(failures)}.",
                code="single-client-sum",
            )

    def _create_total_error(self, description: str) -> FedUnlearnError:
        return FedUnlearnError(
            f"The clients {format_list(self.participants)} sent {description}."
            " Nothing was changed.",
            code="invalid-masked-total",
        )
