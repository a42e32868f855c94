"""The clients' side of federated unlearning: the ClientApp that `flwr run .` loads.

Each client has a forget set D_f and a retained set D_r. To forget D_f:

1. `compute_hessian_diagonals` returns the curvature of the loss on D_f and on D_r.
2. The server masks the parameters whose curvature is mostly due to D_f, and resets them.
3. `train_on_retained_rows` relearns the masked parameters on D_r, with all others frozen.

`unlearn_without_labels` is SALSA, the alternative to these steps. Every reply then passes the
node's privacy mechanisms: minimum sample count, differential privacy and secure aggregation.

`node_rows` reads the data that the node's config names:

    flower-supernode ... --node-config 'data="/srv/north.npz" min-samples=32'

To read rows from elsewhere, pass `client_app` a function with the same signature.
"""

import fedunlearn
from fedunlearn import RelearnNet, Site
from fedunlearn.messages import Curvature, Diagonals, SalsaStep, Train, Update


def compute_hessian_diagonals(site: Site, query: Curvature) -> Diagonals:
    """Return the diagonal of the loss's Hessian, summed over D_f and over D_r."""
    model = site.load(query.weights)
    forget_indices, retained_indices = site.padded_split()
    return Diagonals(
        forget=site.hessian_diagonal(model, forget_indices, query, "forget"),
        retain=site.hessian_diagonal(model, retained_indices, query, "retain"),
    )


def train_on_retained_rows(site: Site, query: Train) -> Update:
    """Train for one round on D_r. After a reset, only the masked entries are trainable."""
    model = site.load(query.weights)
    if query.mask:
        model = RelearnNet(model, query.mask)
    mean_loss = site.fit(model, query)
    return Update.of(model, len(site.retained), mean_loss)


def unlearn_without_labels(site: Site, query: SalsaStep) -> Update:
    """Move probability away from the classes that the model predicts for the inputs of D_f."""
    model = site.load(query.weights)
    forget_indices = site.forget_part(of_classes=bool(query.classes))
    site.salsa(model, site.padded_forget(forget_indices), query)
    parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    return Update(values=dict(parameters), weight=len(forget_indices))


app = fedunlearn.client_app(
    fedunlearn.node_rows,
    handlers={
        Curvature: compute_hessian_diagonals,
        Train: train_on_retained_rows,
        SalsaStep: unlearn_without_labels,
    },
)
