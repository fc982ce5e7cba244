"""The `doctor` command."""

import typer


def check_installation() -> None:
    """Check the decoders, libraries and devices, process a short sample clip, and suggest what to install.

    Example: facetrail doctor
    """
    from facetrail.tools.doctor import CheckStatus, run_checks

    has_failure = False
    for result in run_checks():
        typer.echo(f"{result.component:<18}{result.status:<8}{result.message}")
        if result.status == CheckStatus.FAILED:
            has_failure = True
    if has_failure:
        raise typer.Exit(1)
