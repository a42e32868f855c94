"""The commands, their help texts, and the options that are not Hydra overrides."""

import argparse
import re
from collections.abc import Collection, Sequence
from importlib.metadata import version

from fedunlearn.commands.cli.receipt_commands import RECEIPT_COMMANDS
from fedunlearn.core.config.command_settings import ENGINES
from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.core.config.schema import DATA_SETS, MODELS, PARTITIONS
from fedunlearn.core.config.task_settings import TASKS
from fedunlearn.core.errors import build_unknown_name_error

# For each command: its description, followed by example arguments.
COMMANDS = {
    "run": (
        "Run an experiment: train, forget, retrain a reference model, audit and report.",
        "",
        "data=mnist data.download=true model=cnn request.clients=[3]",
        "-m seed=0,1,2 method=reset method.alpha=0.2,0.4",
    ),
    "train": (
        "Train a federated model in a run directory. Run it again to resume.",
        "dir=runs/a data=files data.path=clients/ data.test=test.npz",
        "dir=runs/t data=files data.path=patients.csv data.label=outcome data.client=hospital",
        "dir=runs/d engine=superlink engine.deployment=deployment train.snapshot=true",
        "dir=runs/b model=custom model._target_=my_models.build +model.width=64",
    ),
    "adopt": (
        "Create a run from a model that was trained elsewhere.",
        "dir=runs/a weights=model.pt model=custom model._target_=my_models.build data=files"
        " data.path=clients/",
    ),
    "submit": (
        "Queue a request, even while another command runs. Training then excludes its rows.",
        "dir=runs/a request.samples=ids.csv request.ticket=DPO-17",
    ),
    "status": ("Show the run, its clients, and its pending and completed requests.", "dir=runs/a"),
    "cancel": ("Remove a pending request from the queue.", "dir=runs/a request.ticket=DPO-17"),
    "forget": (
        "Process a request, or all pending requests, and replace the run's model.",
        "dir=runs/a",
        "dir=runs/a request.clients=[north]",
        "dir=runs/a request.subject_ids=[p17,p204]",
        "dir=runs/a request.subject_ids=[p31] request.corrected=true",
        "dir=runs/a request.classes=[7] request.samples=ids.csv method=reset method.rounds=3",
    ),
    "admit": (
        "Allow a forgotten client, class or id in training again. The ledger records it.",
        "dir=runs/a request.clients=[north] request.ticket=CONSENT-4",
    ),
    "compare": (
        "Compare methods with retraining, without changing the run's model or ledger.",
        "dir=runs/a request.classes=[7] methods=[reset,finetune,ssd]",
        "dir=runs/a request.clients=[north] methods=[reset] +settings.reset.alpha=[0.2,0.4]",
    ),
    "audit": (
        "Check the current model again against every past request, and verify the ledger.",
        "dir=runs/a",
    ),
    "predict": (
        "Write the model's predictions for a table, an .npz file or images, with their ids.",
        "dir=runs/t input=new_patients.xlsx output=predictions.csv",
        "dir=runs/a input=scans/ output=predictions.parquet",
    ),
    "export": (
        "Write the model as an ONNX file. A table's model takes the raw columns.",
        "dir=runs/t output=model.onnx",
    ),
}
DEPLOY_COMMAND = "deploy"
CONFIG_GROUPS: dict[str, Collection[str]] = {
    "data": DATA_SETS,
    "partition": PARTITIONS,
    "model": MODELS,
    "task": TASKS,
    "method": get_method_classes(),
    "engine": ENGINES,
}
EXIT_CODE_HELP = "exit codes: 0 success, 1 failure, 2 invalid input, 3 the result failed its checks"


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the arguments of one of `COMMANDS`. For `--help`, print it and exit."""
    if not argv or argv[0].startswith("-"):
        _build_overview_parser().parse_args(argv or ["--help"])
    if argv[0] not in COMMANDS:
        raise build_unknown_name_error(
            "command", argv[0], [*COMMANDS, *RECEIPT_COMMANDS, DEPLOY_COMMAND]
        )
    description, *examples = COMMANDS[argv[0]]
    lines = [
        "choices:",
        *(f"  {group}={'|'.join(names)}" for group, names in CONFIG_GROUPS.items()),
    ]
    lines += ["", "examples:", *(f"  fedunlearn {argv[0]} {example}" for example in examples)]
    parser = _build_parser(f"fedunlearn {argv[0]}", description, lines)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep over values like seed=0,1,2"
    )
    parser.add_argument("--cfg", action="store_true", help="print all settings and exit")
    parser.add_argument(
        "--config-dir",
        default="conf",
        help="the directory with experiment/NAME.yaml (default: conf)",
    )
    arguments = [_quote_subject_ids(_quote_literal_value(argument)) for argument in argv[1:]]
    return parser.parse_intermixed_args(arguments, argparse.Namespace(command=argv[0]))


def _quote_literal_value(argument: str) -> str:
    """Quote a ticket, or the path `input` or `output`, so that Hydra takes it literally.

    Otherwise Hydra would parse `2027.10` as a number, reject `#17`, and interpolate `${name}`.
    """
    pattern = r"""(?s)\+*(request\.ticket|input|output)=(['"]?)(.*)\2"""
    if not (match := re.fullmatch(pattern, argument)):
        return argument
    return f"{match[1]}={_quote_text(match[3])}"


def _quote_subject_ids(argument: str) -> str:
    """Quote each id of a `request.subject_ids` override, or Hydra would turn `12.10` into 12.1."""
    if not (match := re.fullmatch(r"(?s)\+*request\.subject_ids=(\[(.*)\]|[^,'\"]+)", argument)):
        return argument
    if match[2] is None:
        return f"request.subject_ids={_quote_text(match[1])}"
    items = re.findall(r"""\s*(?:(['"])(.*?)\1\s*(?=,|$)|([^,\s][^,]*))""", match[2])
    return f"request.subject_ids=[{','.join(_quote_text(a or b) for _, a, b in items)}]"


def _quote_text(text: str) -> str:
    """Return `text` as a string literal of Hydra's, in which `${` starts no interpolation."""
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.single).with_quotes()


def _build_overview_parser() -> argparse.ArgumentParser:
    lines = ["commands:", *(f"  {name:8} {entry[0]}" for name, entry in COMMANDS.items())]
    lines += (f"  {name:8} {syntax.description}" for name, syntax in RECEIPT_COMMANDS.items())
    lines.append(f"  {DEPLOY_COMMAND:8} Prepare, start or join a deployment.")
    parser = _build_parser(
        "fedunlearn", "Federated unlearning on Flower. Start with: fedunlearn run", lines
    )
    parser.add_argument("command", help="see fedunlearn COMMAND --help")
    parser.add_argument("--version", action="version", version=version("fedunlearn"))
    return parser


def _build_parser(name: str, description: str, lines: list[str]) -> argparse.ArgumentParser:
    epilog, formatter = (
        "\n".join([*lines, "", EXIT_CODE_HELP]),
        argparse.RawDescriptionHelpFormatter,
    )
    return argparse.ArgumentParser(
        name, description=description, epilog=epilog, formatter_class=formatter
    )
