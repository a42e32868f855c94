"""The environment variables that keep the traffic of Flower and Ray on this machine."""

import os
import subprocess
import sys

import pytest

from fedunlearn.core.process_settings import get_no_proxy_environment


@pytest.mark.parametrize(("no_proxy", "expected"), [("lab", "lab,127.0.0.1,localhost"), ("*", "*")])
def test_existing_no_proxy_entries_are_kept(monkeypatch, no_proxy, expected):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert get_no_proxy_environment() == {"no_proxy": expected, "NO_PROXY": expected}


@pytest.mark.integration
def test_import_disables_telemetry_public_address_and_uv_upload():
    script = """
import fedunlearn
from flwr.supercore import telemetry
from ray._private import ray_constants

print(telemetry.FLWR_TELEMETRY_ENABLED)
print(ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
"""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("FLWR", "RAY"))
    }
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["0", "False", "False"]


@pytest.mark.integration
def test_local_ray_rejects_calls_without_its_token():
    import grpc
    import ray

    from fedunlearn.runtime.engines.ray_runtime import start_local_ray
    from fedunlearn.runtime.engines.resources import Resources

    with start_local_ray(Resources(workers=1, threads=1, gpus=0)):
        (node,) = ray.nodes()
        methods = {
            ray.get_runtime_context().gcs_address: "NodeInfoGcsService/GetClusterId",
            f"127.0.0.1:{node['NodeManagerPort']}": "NodeManagerService/GetSystemConfig",
        }
        for address, method in methods.items():
            with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as error:
                channel.unary_unary(f"/ray.rpc.{method}")(b"", timeout=30)
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert "token" in error.value.details().lower()
    assert "RAY_AUTH_TOKEN" not in os.environ
