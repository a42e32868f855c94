"""Find the files or subdirectories that contain clients' data in the directory `data.path`."""

import re
from collections.abc import Callable
from pathlib import Path

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import normalize_name, normalize_unicode
from fedunlearn.data.images import is_hidden, iterate_image_files
from fedunlearn.data.sheets import (
    WORKBOOK_SUFFIXES,
    find_header,
    read_workbook,
    translate_read_errors,
)

PLAIN_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
TABLE_SUFFIXES = (*PLAIN_TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, ".txt")
DOCUMENT_NAME = r"(?i)(readme|notes|licen[cs]e|thumbs|desktop)(\.\w+)?|.*\.(md|pdf|docx?|py|ipynb)"
UNSUPPORTED_IMAGE_NAME = r"(?i).*\.(dcm|dicom|ima|nii|nii\.gz|nrrd|mha|svs|heic|heif|avif|jp2|jfif)"

Note = Callable[[str], None]


def find_client_paths(
    directory: Path, test_path: str | None, note: Note, config: DataConfig | None = None
) -> dict[str, Path]:
    """Return each client's path: the `.npz` files, or else the image directories, or else tables.

    `test_path` may be among them, and is skipped. Other unread entries are reported to `note`.
    """
    if not directory.is_dir():
        raise InputError(
            f"data.path={directory} is neither a directory nor a table.", code="invalid-data-path"
        )
    entries = [path for path in sorted(directory.iterdir()) if not is_hidden(path.name)]
    if test_path:
        entries = [path for path in entries if path.resolve() != Path(test_path).resolve()]
    paths_by_kind = {
        ".npz files": [path for path in entries if path.suffix.lower() == ".npz"],
        "image directories": [
            path for path in entries if path.is_dir() and any(iterate_image_files(path))
        ],
        "tables": _select_tables(entries, config or DataConfig()),
    }
    client_kind = next((kind for kind, paths in paths_by_kind.items() if paths), None)
    readable = {path for paths in paths_by_kind.values() for path in paths}
    unread_names = [
        path.name for kind, paths in paths_by_kind.items() if kind != client_kind for path in paths
    ] + [
        path.name
        for path in entries
        if path not in readable and not re.fullmatch(DOCUMENT_NAME, path.name)
    ]
    if client_kind is None:
        hint = f" These cannot be read: {format_list(unread_names)}." if unread_names else ""
        raise InputError(
            f"{directory} contains no client's .npz, .csv, .xlsx or .parquet file, and no images"
            f" in directories like CLIENT/CLASS/.{hint}",
            code="no-client-files",
        )
    if unread_names:
        note(
            f"The clients are the {client_kind} in {directory.name}, so these were not read:"
            f" {format_list(unread_names)}."
        )
    client_paths = paths_by_kind[client_kind]
    if names := [path.name for path in client_paths if _has_unsupported_images(path)]:
        note(
            "These clients have images that were not read, in a format such as DICOM:"
            f" {format_list(names)}. Convert them to PNG or TIFF."
        )
    paths_by_client: dict[str, Path] = {}
    for path in client_paths:
        if (first_path := paths_by_client.setdefault(get_client_name(path), path)) != path:
            raise InputError(
                f"{directory} has two files for one client: {first_path.name} and {path.name}.",
                code="duplicate-client-files",
            )
    return paths_by_client


def get_client_name(path: Path) -> str:
    """Return the name of the client whose data is the file or directory `path`."""
    return normalize_unicode(path.name if path.is_dir() else path.stem)


def _select_tables(entries: list[Path], config: DataConfig) -> list[Path]:
    """Return the `entries` that are clients' tables.

    A workbook or text file beside other tables may be their source or their description. It counts
    only if no other table has its stem, and it has a header with the label column.
    """
    files = [path for path in entries if path.suffix.lower() in TABLE_SUFFIXES]
    tables = {path for path in files if path.suffix.lower() in PLAIN_TABLE_SUFFIXES}
    tables = tables or {path for path in files if path.suffix.lower() in WORKBOOK_SUFFIXES}
    stems = {path.stem for path in tables}
    return [
        path
        for path in files
        if path in tables or (path.stem not in stems and _has_header(path, config))
    ]


def _has_header(path: Path, config: DataConfig) -> bool:
    try:
        with translate_read_errors(path, config.encoding):
            if path.suffix.lower() in WORKBOOK_SUFFIXES:
                read_workbook(path, list(map(normalize_name, config.labels)))
            else:
                find_header(path, list(map(normalize_name, config.labels)), config.encoding)
    except InputError:
        return False
    return True


def _has_unsupported_images(path: Path) -> bool:
    return path.is_dir() and any(
        re.fullmatch(UNSUPPORTED_IMAGE_NAME, entry.name) for entry in path.rglob("[!.]*")
    )
