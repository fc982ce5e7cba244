"""Messages and progress bars of training, on standard error."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import track

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def log_message(message: str) -> None:
    """Print `message` on standard error, above any progress bar."""
    console.print(message)


def show_progress[Item](description: str, items: Sequence[Item]) -> Iterable[Item]:
    """Iterate over `items`, with a progress bar if standard error is a terminal."""
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)
