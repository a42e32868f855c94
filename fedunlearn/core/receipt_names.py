"""The file names of receipts and other signed records. `verify` needs them without a run."""

PUBLIC_KEY = "receipt-key.pub"
RECEIPT_PATTERN = "receipt-[0-9]*.*"  # both the signed receipts and their pages
SIGNED_RECEIPT_PATTERN = "receipt-[0-9]*.json"
TRAINING_RECORD_PATTERN = "training-[0-9]*.json"
EXPORT_RECORD_SUFFIX = ".receipt.json"  # follows the name of the exported file


def get_signed_receipt_name(number: int) -> str:
    """Return the file name of the signed receipt of the ledger entry `number`."""
    return f"receipt-{number}.json"


def get_training_record_name(number: int) -> str:
    """Return the file name of the signed record of a run's training `number`, from 1."""
    return f"training-{number}.json"
