"""Pass the replies to fedunlearn's queries through an app's client mods.

A mod is written for the messages of Flower's strategies, so it gets each query and reply in that
form: the records `arrays` and `config`, and `arrays` and `metrics`. Flower has no public way to
read a handler's mods, or to add one to registered handlers, so `get_mods` and `guard_handlers` use
the private attributes of `ClientApp`.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod.utils import make_ffn
from flwr.clientapp.typing import Mod

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.progress import log
from fedunlearn.federation.client.mechanisms import PrivacyMechanism
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import Evaluate, EvaluationReply, Query, Reply, Update, serialization
from fedunlearn.numerics.models.weights import Weights

COUNT_KEY, LOSS_KEY = "num-examples", "loss"
CLIPPING_CONFIG = {"clipping_norm": 1.0}  # Flower's clipping mods need it even without arrays


def guard_handlers(app: ClientApp, mod: Mod) -> None:
    """Put `mod` in front of all handlers. Flower's own list applies to later ones only."""
    app._mods = [mod, *app._mods]
    for name, handler in app._registered_funcs.items():
        app._registered_funcs[name] = make_ffn(handler, [mod])


def get_mods(app: ClientApp, category: str) -> list[Mod]:
    """Return the mods of the default handler of `category`, or else the app's. Omit the guard."""
    if (handler := app._registered_funcs.get(f"{category}.default")) is None:
        return app._mods[1:]
    mods, link_code = [], make_ffn(handler, app._mods).__code__
    while getattr(handler, "__code__", None) == link_code:  # equal, too, after pickling
        variables = inspect.getclosurevars(handler).nonlocals
        mods.append(variables["_mod"])
        handler = variables["_ffn"]
    if not mods:
        raise RuntimeError(
            f"Cannot read the mods of the {category} handler in this Flower version."
        )
    return mods[1:]


@dataclass(frozen=True)
class AppMods(PrivacyMechanism):
    """The mechanism that applies the mods of `app` to the reply to `message`.

    Attributes:
        config: The app's `train_config`, which a mod may read.
    """

    app: ClientApp
    message: Message
    context: Context
    config: Mapping[str, Any]

    def postprocess_reply(self, site: Site, query: Query, reply: Reply) -> Reply:
        """Return `reply` as the mods have changed it, or decline if they cannot cover it."""
        if isinstance(query, Evaluate):
            return self._cover_evaluation(query, reply)
        tensors = {
            f"{field_name}/{name}": tensor
            for field_name in serialization.get_tensor_fields(type(reply))
            for name, tensor in (getattr(reply, field_name) or {}).items()
        }
        if not tensors:
            return self.cover_metadata(lambda: reply, len(site.retained))
        if not (mods := get_mods(self.app, "train")):
            return reply
        weights: Weights = getattr(query, "weights", {})
        if isinstance(reply, Update) and all(
            name in weights and tensor.shape == weights[name].shape
            for name, tensor in reply.values.items()
        ):
            return self._cover_update(mods, weights, reply)
        # The server sums these as they are, so only mods that leave them alone cover them.
        content = _build_reply_content(tensors, len(site.retained))
        if not _have_equal_values(
            self._call_mods(mods, "train", weights, lambda: content), content
        ):
            raise _build_uncovered_error(query.kind)
        return reply

    def cover_metadata[R: Reply](self, compute_reply: Callable[[], R], row_count: int = 0) -> R:
        """Return a reply without tensors, which is computed only if the app's mods let it pass."""
        replies, content = [], _build_reply_content({}, row_count)

        def compute_content() -> RecordDict:
            replies.append(compute_reply())
            return content

        mods = get_mods(self.app, "query")
        covered = self._call_mods(mods, "query", {}, compute_content, CLIPPING_CONFIG)
        if not (replies and _have_equal_values(covered, content)):
            raise _build_uncovered_error(self.message.metadata.message_type)
        return replies[0]

    def _cover_evaluation(self, query: Evaluate, reply: Reply) -> Reply:
        """Return `reply`, or else empty statistics, which make the checks inconclusive."""
        if not (mods := get_mods(self.app, "evaluate")):
            return reply
        content = _build_reply_content(None, reply.samples_passed)
        covered = self._call_mods(mods, "evaluate", query.models[-1], lambda: content)
        if _have_equal_values(covered, content):
            return reply
        return EvaluationReply(statistics=[EvaluationStatistics() for _ in query.models])

    def _cover_update(self, mods: Sequence[Mod], weights: Weights, update: Update) -> Update:
        start_weights = {name: weights[name] for name in update.values}
        mean_loss = update.loss / (update.weight or 1)
        content = _build_reply_content(update.values, round(update.weight), mean_loss)
        covered: Any = self._call_mods(mods, "train", start_weights, lambda: content) or {}
        arrays, metrics = covered.get("arrays", {}), covered.get("metrics", {})
        if arrays.keys() != update.values.keys() or COUNT_KEY not in metrics:
            raise _build_uncovered_error(self.message.metadata.message_type)
        values = {
            name: tensor.to(update.values[name].dtype)
            for name, tensor in serialization.from_array_record(arrays).items()
        }
        if _have_equal_values(covered, {"metrics": content["metrics"]}):
            return replace(update, values=values)
        weight = metrics[COUNT_KEY]  # the mods protect metrics, so the others are left out
        return Update(values=values, weight=weight, loss=weight * metrics.get(LOSS_KEY, 0))

    def _call_mods(
        self,
        mods: Sequence[Mod],
        category: str,
        weights: Weights,
        compute_content: Callable[[], RecordDict],
        default_config: Mapping[str, Any] | None = None,
    ) -> RecordDict | None:
        """Return the content that `mods` make of `compute_content()`, or None if they refuse."""
        metadata, has_failed = copy.copy(self.message.metadata), False
        metadata.message_type = category
        config = ConfigRecord({"server-round": 0, **(default_config or {}), **self.config})
        content = RecordDict({"arrays": serialization.to_array_record(weights), "config": config})

        def handle_message(message: Message, _: Context) -> Message:
            nonlocal has_failed
            has_failed = True
            reply = Message(copy.deepcopy(compute_content()), reply_to=message)
            has_failed = False
            return reply

        try:
            message = Message(content=content, metadata=metadata)  # type: ignore[call-overload]
            reply = make_ffn(handle_message, list(mods))(message, self.context)
        except Exception:  # a mod may raise anything
            if has_failed:
                raise
            log.exception("A mod failed on %s", self.message.metadata.message_type)
            return None
        return None if reply.has_error() else reply.content


def _build_reply_content(tensors: Weights | None, row_count: int, loss: float = 1.0) -> RecordDict:
    content = RecordDict({"metrics": MetricRecord({COUNT_KEY: row_count, LOSS_KEY: loss})})
    if tensors is not None:
        content["arrays"] = serialization.to_array_record(tensors)
    return content


def _have_equal_values(covered: Any, original: Any) -> bool:
    """Return whether `covered` has every value of the content `original`. Mods may add others."""
    return covered is not None and all(
        covered.get(record_name, {}).get(key) == value
        for record_name, record in original.items()
        for key, value in record.items()
    )


def _build_uncovered_error(message_type: str) -> QueryDeclinedError:
    return QueryDeclinedError(
        f"A client mod refuses or cannot cover the reply to {message_type}, so it was not sent."
        " method=retrain needs only the replies of the app's own handlers.",
        code="mod-cannot-cover",
    )
