"""Build and reinitialize a run's model, which is built in or user-defined."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedunlearn.core.config.model_settings import CONVEX_MODELS
from fedunlearn.core.config.schema import SUPPLIED_MODEL, ModelSpec
from fedunlearn.core.config.user_functions import load_user_function
from fedunlearn.core.errors import InputError
from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models import adapter, encoding
from fedunlearn.numerics.models.architectures import BUILT_IN
from fedunlearn.numerics.models.batching import use_eval_mode
from fedunlearn.numerics.models.convex import build_convex_model
from fedunlearn.numerics.models.norms import (
    find_frozen_norms,
    find_tracking_norms,
    unfreeze_norm_layers,
)
from fedunlearn.numerics.models.packing import get_spec_fields
from fedunlearn.numerics.models.precision import is_half_precision, upcast_model
from fedunlearn.numerics.models.weights import copy_model, get_trainable_parameters
from fedunlearn.numerics.tasks.registry import get_task_class


def build_model(
    spec: ModelSpec,
    given_model: nn.Module | None = None,
    adapted: bool = True,
    master_weights: bool = True,
) -> nn.Module:
    """Build the model on the CPU, with initial weights that depend on `spec.seed` alone.

    A `given_model` is copied instead. An `adapted` one takes a tensor of
    rows and returns a tensor, whatever it takes and returns by itself. With `master_weights`, a
    model with trainable bfloat16 or float16 parameters becomes float32, since rounding to those
    types would discard small updates.
    """
    if spec.name == SUPPLIED_MODEL and given_model is None:
        raise InputError(
            "This run's model was given in Python, so pass it again: model=Net().",
            code="model-required",
        )
    shape = [encoding.get_encoded_width(spec.columns)] if spec.columns else spec.shape
    function = load_user_function(spec.target, spec.search_path) if spec.target else None
    try:
        with use_global_seed(spec.seed, torch.device("cpu")):
            if given_model is not None:
                model = copy_model(given_model).cpu()
            elif function is not None:
                model = function(**spec.arguments)
            elif spec.name in CONVEX_MODELS:
                model = build_convex_model(spec)
            else:
                sizes = {"shape": shape, "outputs": spec.outputs or spec.classes}
                model = BUILT_IN[spec.name](**sizes | spec.arguments)
            if isinstance(model, nn.Module) and any(map(is_lazy, model.parameters())):
                with torch.no_grad(), use_eval_mode(model):
                    model(torch.zeros(2, *shape))
    except Exception as error:  # the user's function may raise anything
        raise InputError(
            f"Cannot build the model {spec.target or spec.name}: {error}", code="model-build-failed"
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{spec.target} returned a {type(model).__name__}, not an nn.Module.",
            code="not-a-module",
        )
    if spec.trainable_parameters is not None:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in spec.trainable_parameters)
    if master_weights and any(map(is_half_precision, get_trainable_parameters(model).values())):
        upcast_model(model)
    unfreeze_norm_layers(model, spec.unfrozen_norm_layers or ())
    if spec.columns and not hasattr(model, encoding.MEAN):
        encoding.attach_table_encoder(model, spec.columns)
    if spec.scaled_targets and not hasattr(model, encoding.TARGET_MEAN):
        encoding.attach_target_scaler(model, spec.outputs)
    if adapted and not adapter.get_adapter(model):
        is_classifier = get_task_class(spec.task.name).is_classifier
        adapter.attach_adapter(model, get_spec_fields(spec), is_classifier, spec.output_activation)
    return model


@torch.no_grad()
def reinitialize_parameters(model: nn.Module, seed: int) -> None:
    """Reinitialize the trainable parameters as their layers do. Frozen layers are unchanged."""
    frozen: list[Tensor] = [tensor for tensor in model.parameters() if not tensor.requires_grad]
    frozen += [tensor for norm in find_frozen_norms(model).values() for tensor in norm.buffers()]
    frozen_values = [tensor.clone() for tensor in frozen]
    lora_layers = [module for module in model.modules() if hasattr(module, "reset_lora_parameters")]
    with use_global_seed(seed, torch.device("cpu")):
        for norm in find_tracking_norms(model).values():
            norm.reset_running_stats()
        for module in model.modules():
            _reinitialize_module(module)
        for layer in lora_layers:  # one factor of a PEFT adapter starts at zero
            for name in getattr(layer, "lora_A", ()):
                layer.reset_lora_parameters(name, True)  # type: ignore[operator]
    for tensor, values in zip(frozen, frozen_values, strict=True):
        tensor.copy_(values)


def _reinitialize_module(module: nn.Module) -> None:
    """Reinitialize the trainable parameters that belong directly to `module`."""
    parameters = {
        name: tensor
        for name, tensor in module.named_parameters(recurse=False)
        if tensor.requires_grad
    }
    for tensor in parameters.values():
        tensor.fill_(torch.nan)  # reveals the parameters that the layer's initializer skips
    initializer = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
    if parameters and initializer:
        initializer()
    for name, tensor in parameters.items():
        if not tensor.isnan().any():
            continue
        # With pruning, `weight_norm` or `spectral_norm`, the initializer filled the computed weight
        # and not its underlying parameters, so they are derived from that weight.
        prefix, _, suffix = name.rpartition("_")
        computed_weight = vars(module).get(prefix) if initializer else None
        if computed_weight is None:  # such as a class token
            tensor.normal_(0, 0.02)
        elif suffix == "g":
            tensor.copy_(computed_weight.square().sum_to_size(tensor.shape).sqrt())
        else:
            tensor.copy_(computed_weight)
        for buffer_name, vector in module.named_buffers(recurse=False):
            if buffer_name in (f"{prefix}_u", f"{prefix}_v"):  # the trained singular vectors
                vector.normal_().div_(vector.norm())
