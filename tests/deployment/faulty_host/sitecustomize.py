"""With this directory on its `PYTHONPATH`, a client has a clock offset or network faults."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

if clock_offset := float(os.environ.get("CLOCK_OFFSET_SECONDS", 0)):
    import datetime

    from flwr.supercore import date

    class OffsetDatetime(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.fromtimestamp(time.time(), tz)

    get_real_time = time.time
    time.time = lambda: get_real_time() + clock_offset
    date.datetime = SimpleNamespace(**vars(datetime) | {"datetime": OffsetDatetime})

if fault_directory := os.environ.get("FAULT_DIRECTORY"):
    import httpx

    def send_with_faults(client, request, send=httpx.Client.send, **options):
        route = request.url.path.rpartition("/")[2]
        block_flag = Path(fault_directory, f"block in {route}")
        drop_flag = Path(fault_directory, f"drop {route}")
        if block_flag.exists():
            Path(fault_directory, "blocked").touch()
        while block_flag.exists():
            time.sleep(0.05)
        response = send(client, request, **options)
        if response.content and drop_flag.exists():  # an empty response contains no message
            drop_flag.unlink()
            raise httpx.ReadTimeout("timed out")
        return response

    httpx.Client.send = send_with_faults
