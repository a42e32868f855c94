"""PUF (Mora et al.): train on the forget rows, and subtract a multiple of that update."""

from dataclasses import replace
from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Natural, Positive
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.federation.client.site import Site
    from fedunlearn.messages import MethodStep, Update
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Puf(Method):
    name: str = "puf"
    scale: Positive = 2.0
    rounds: Natural = 3

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Subtract `scale` times the target clients' mean update, and relearn."""
        trained_weights = job.average_updates(job.create_step(self))
        parameters = {
            name: tensor.lerp(trained_weights[name], -self.scale)
            for name, tensor in job.parameters.items()
        }
        return MethodResult(job.relearn(job.weights | parameters, self.rounds))

    def handle_step(self, site: Site, query: MethodStep) -> Update:
        """Train for one epoch on the forget rows."""
        from fedunlearn.messages import Update
        from fedunlearn.numerics.models.weights import get_trainable_parameters

        model = site.load(query.weights)
        site.train_local_model(model, site.padded_forget(), replace(query.local_config, epochs=1))
        return Update(values=get_trainable_parameters(model), weight=len(site.forget))
