"""The commands `verify` and `salt`. They bypass Hydra, so they start fast and take `007` as is."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedunlearn.core.errors import InputError, build_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class CommandSyntax:
    """The help text and the `KEY=VALUE` settings of a command."""

    description: str
    required: dict[str, str]  # the help text, by key
    optional: dict[str, str]
    example: str


RECEIPT_COMMANDS = {
    "verify": CommandSyntax(
        description="Verify a signed receipt without its run. Exit with 3 if it is not authentic.",
        required={
            "receipt": "receipt-N.json, another signed record, or a directory of them",
            "public_key": "the run's receipt-key.pub, from a source that you trust",
        },
        optional={
            "weights": "a model or an exported file, which must be the one in the receipt",
            "subject_id": "an id that the receipt must cover",
            "salt": "the salt of that id, from the run's operator",
            "client_keys": "a file of clients' public keys, which must all have countersigned",
        },
        example="receipt=receipt-1.json public_key=receipt-key.pub weights=model.safetensors",
    ),
    "salt": CommandSyntax(
        description="Print the salt with which one person can verify that a receipt covers them.",
        required={"dir": "the run directory", "subject_id": "an id that a request has named"},
        optional={},
        example="dir=runs/a subject_id=P-0042",
    ),
}


def run_receipt_command(command: str, argv: Sequence[str]) -> int:
    """Run one of `RECEIPT_COMMANDS`, print its result, and return the exit code."""
    settings, prints_settings = _parse_settings(command, argv)
    if prints_settings:
        print(*(f"{key}: {value}" for key, value in settings.items()), sep="\n")
    elif command == "verify":
        from fedunlearn.reporting.receipt_verification import verify_receipt

        print(verify_receipt(**settings))
    else:
        from fedunlearn.commands.salt import list_salts

        for item in list_salts(settings["dir"], settings["subject_id"]):
            scope = f" (the id at client {item.client})" if item.client else ""
            print(f"receipt={item.receipt} salt={item.salt}{scope}")
    return 0


def _parse_settings(command: str, argv: Sequence[str]) -> tuple[dict[str, str], bool]:
    """Return the settings in `argv`, and whether it has `--cfg`."""
    syntax = RECEIPT_COMMANDS[command]
    help_by_key = syntax.required | {key: f"optional: {v}" for key, v in syntax.optional.items()}
    example = f"fedunlearn {command} {syntax.example}"
    lines = ["settings:", *(f"  {key:12} {text}" for key, text in help_by_key.items())]
    parser = argparse.ArgumentParser(
        f"fedunlearn {command}",
        description=syntax.description,
        epilog="\n".join([*lines, "", "example:", f"  {example}"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--cfg", action="store_true", help="print the settings and exit")
    arguments, settings = parser.parse_intermixed_args(argv), {}
    for text in arguments.settings:
        # A value may have the inner quotes that the other commands need for special characters.
        if not (match := re.fullmatch(r"""(?s)(\w+)=(['"]?)(.+)\2""", text)):
            raise InputError(f"Cannot read {text}. Write: {example}", code="override-syntax")
        if match[1] not in help_by_key:
            raise build_unknown_name_error("setting", match[1], help_by_key)
        settings[match[1]] = match[3]
    if missing := [key for key in syntax.required if key not in settings]:
        raise InputError(
            f"{command} needs {' and '.join(missing)}, as in: {example}", code="setting-required"
        )
    return settings, arguments.cfg
