"""Builds the Typer application from the built-in commands and the entry-point group `facetrail.commands`."""

import functools
import inspect
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Annotated, Any

import typer

from facetrail.cli.bench import benchmark_inputs
from facetrail.cli.blur import mask_faces
from facetrail.cli.crop import crop_tracks
from facetrail.cli.doctor import check_installation
from facetrail.cli.export import export_tables
from facetrail.cli.render import render_landmarks
from facetrail.cli.report import write_report
from facetrail.cli.run import process_inputs
from facetrail.core.memory import translate_memory_errors
from facetrail.core.version import __version__

APP_HELP = """Facial landmarks, visibility and head pose for every frame of a video.

Example: facetrail run videos/ -o out/
"""
BUILT_IN_COMMANDS: dict[str, Callable[..., None]] = {
    "run": process_inputs,
    "render": render_landmarks,
    "report": write_report,
    "export": export_tables,
    "crop": crop_tracks,
    "blur": mask_faces,
    "doctor": check_installation,
    "bench": benchmark_inputs,
}


def _print_version(is_requested: bool) -> None:
    """If `is_requested`, print the version and raise typer.Exit."""
    if is_requested:
        typer.echo(f"facetrail {__version__}")
        raise typer.Exit


def _declare_global_options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command. Their callbacks implement them."""


def _add_memory_error_message(command_name: str, command: Callable[..., None]) -> Callable[..., None]:
    """Return a wrapper of `command` that reports a failed allocation with the name of the input.

    The input is the first argument of `command`. If that is absent or empty, the message names `command_name`.
    """
    input_parameter = next(iter(inspect.signature(command).parameters), "")

    @functools.wraps(command)
    def invoke_command(**arguments: Any) -> None:
        inputs = arguments.get(input_parameter) or command_name
        input_name = ", ".join(map(str, inputs)) if isinstance(inputs, list) else str(inputs)
        with translate_memory_errors(input_name):
            command(**arguments)

    return invoke_command


def build_app() -> typer.Typer:
    """Return the application with all commands registered."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help=APP_HELP)(_declare_global_options)
    plugin_commands = {entry_point.name: entry_point.load() for entry_point in entry_points(group="facetrail.commands")}
    for command_name, command in (BUILT_IN_COMMANDS | plugin_commands).items():
        app.command(command_name)(_add_memory_error_message(command_name, command))
    return app
