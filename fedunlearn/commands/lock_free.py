"""The commands that neither lock the run nor query a client. Importing them loads no PyTorch."""

from collections.abc import Callable

from fedunlearn.commands.cancel import run_cancel
from fedunlearn.commands.serve import run_export, run_predict
from fedunlearn.commands.status import run_status
from fedunlearn.commands.submit import run_submit
from fedunlearn.core.config.schema import Config
from fedunlearn.core.results import Results

LOCK_FREE_COMMANDS: dict[str, Callable[[Config, frozenset[str]], Results]] = {
    "status": run_status,
    "submit": run_submit,
    "cancel": run_cancel,
    "predict": run_predict,
    "export": run_export,
}
