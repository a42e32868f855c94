"""The names of the built-in models, and the settings of the convex ones."""

from collections.abc import Mapping
from typing import Any

from fedunlearn.core.config.fields import Natural, NonNegative, build_record, define_record
from fedunlearn.core.errors import build_unknown_name_error

AUTO_MODEL = "auto"  # a new run replaces it by `TABLE_MODEL` or `NETWORK_MODEL`
TABLE_MODEL, NETWORK_MODEL = "random_features", "mlp"
CONVEX_MODELS = ("linear", TABLE_MODEL)
BUILT_IN_MODELS = (NETWORK_MODEL, "cnn", "cnn_bn", "resnet18", "swin_t", "unet", *CONVEX_MODELS)
NEWTON = "newton"  # as `train.optimizer`


@define_record
class ConvexModelConfig:
    """The section `model` of a convex model."""

    name: str
    penalty: NonNegative | None = None  # None: chosen by the evidence, anew at each request
    features: Natural | None = None  # of `random_features`; None: by the number of outputs


def parse_convex_settings(values: Mapping[str, Any]) -> ConvexModelConfig:
    """Validate the section `model` of a convex model, and return it as a record."""
    known_keys = ["name", "penalty", *(["features"] if values["name"] == TABLE_MODEL else [])]
    if unknown_keys := values.keys() - known_keys:
        kind = f"setting of model={values['name']}:"
        raise build_unknown_name_error(kind, min(unknown_keys), known_keys)
    return build_record(ConvexModelConfig, values, "model")
