"""Parsers of the -o option. They take the raw text, since Path drops the trailing slash that marks a directory."""

from pathlib import Path

from facetrail.core.errors import UsageError
from facetrail.core.extensions import MEDIA_EXTENSIONS, UNSUPPORTED_DATA_EXTENSIONS
from facetrail.core.output import get_url_error_message, is_directory_path
from facetrail.tables import Format


def parse_local_path(text: str) -> Path:
    """Return `text` as a Path, or raise UsageError if it is a URL."""
    path = Path(text)
    error_message = get_url_error_message(path)
    if error_message:
        raise UsageError(error_message)
    return path


def parse_table_output_path(text: str) -> Path:
    """Return `text` as the path of a table or of an output directory.

    Raises UsageError for the extension of an unsupported format, which would otherwise become a directory's name.
    """
    path = parse_local_path(text)
    if path.suffix.lower() in MEDIA_EXTENSIONS | UNSUPPORTED_DATA_EXTENSIONS and not is_directory_path(text):
        supported_extensions = ", ".join(dict.fromkeys(table_format.extension for table_format in Format))
        raise UsageError(
            f"-o {text}: {path.suffix} is not a supported table format; "
            f"use {supported_extensions}, or end a directory name with /"
        )
    return path
