"""Federated unlearning on Flower."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Flower, Ray and ONNX Runtime read these at import, and contact outside addresses without them.
for _switch, _value in {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, Ray copies the working directory
}.items():
    os.environ.setdefault(_switch, _value)

if TYPE_CHECKING:
    from fedunlearn.api import Result as Result
    from fedunlearn.api import Run as Run
    from fedunlearn.commands.cli.running import run_command as run_command
    from fedunlearn.commands.cli.running import server_app as server_app
    from fedunlearn.core.config.method_registry import register_method as register_method
    from fedunlearn.core.errors import FedUnlearnError as FedUnlearnError
    from fedunlearn.core.errors import InputError as InputError
    from fedunlearn.core.errors import Refused as Refused
    from fedunlearn.core.errors import VerificationError as VerificationError
    from fedunlearn.core.results import Guarantee as Guarantee
    from fedunlearn.federation.client.site import Site as Site
    from fedunlearn.federation.server.training import Training as Training
    from fedunlearn.flower_strategy import UnlearningFedAvg as UnlearningFedAvg
    from fedunlearn.flower_strategy import wrap_strategy as wrap_strategy
    from fedunlearn.numerics.curvature.interface import hessian_diagonal as hessian_diagonal
    from fedunlearn.numerics.models.relearn_net import RelearnNet as RelearnNet
    from fedunlearn.reporting.receipt_verification import verify_receipt as verify_receipt
    from fedunlearn.runtime.client_app import client_app as client_app
    from fedunlearn.runtime.flower_client import add_unlearning as add_unlearning
    from fedunlearn.runtime.node_data import node_rows as node_rows
    from fedunlearn.storage.model_files import load_model as load_model
    from fedunlearn.unlearning.hosted import salsa as salsa
    from fedunlearn.unlearning.methods.interface import Method as Method
    from fedunlearn.unlearning.methods.interface import MethodResult as MethodResult
    from fedunlearn.unlearning.methods.reset_relearn import ResetRelearn as ResetRelearn

# Imported on first use, so that `--help` and config errors do not wait for PyTorch.
_MODULES = {
    "FedUnlearnError": "core.errors",
    "Guarantee": "core.results",
    "InputError": "core.errors",
    "Method": "unlearning.methods.interface",
    "MethodResult": "unlearning.methods.interface",
    "Refused": "core.errors",
    "RelearnNet": "numerics.models.relearn_net",
    "ResetRelearn": "unlearning.methods.reset_relearn",
    "Result": "api",
    "Site": "federation.client.site",
    "Training": "federation.server.training",
    "run_command": "commands.cli.running",
    "Run": "api",
    "UnlearningFedAvg": "flower_strategy",
    "VerificationError": "core.errors",
    "add_unlearning": "runtime.flower_client",
    "client_app": "runtime.client_app",
    "hessian_diagonal": "numerics.curvature.interface",
    "load_model": "storage.model_files",
    "node_rows": "runtime.node_data",
    "register_method": "core.config.method_registry",
    "salsa": "unlearning.hosted",
    "server_app": "commands.cli.running",
    "wrap_strategy": "flower_strategy",
    "verify_receipt": "reporting.receipt_verification",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedunlearn' has no attribute {name!r}")
    return getattr(import_module(f"fedunlearn.{_MODULES[name]}"), name)
