"""Facial landmarks, per-point visibility and head pose for every frame.

The public names are imported lazily, so importing this package loads no third-party library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from facetrail.core.errors import DamageWarning, FacetrailError, InputError, UsageError
    from facetrail.core.options import Options, PoseFrom
    from facetrail.core.schemes import landmark_groups
    from facetrail.core.types import NO_FACE, Rows
    from facetrail.core.version import __version__
    from facetrail.engine.measurement import Measurement
    from facetrail.engine.tracer import Tracer
    from facetrail.tables.readers import read_rows
    from facetrail.tools.clips.blur import blur
    from facetrail.tools.clips.crop import Crop, crop
    from facetrail.tools.export.run import export
    from facetrail.tools.export.selection import Selection

__all__ = [
    "NO_FACE",
    "Crop",
    "DamageWarning",
    "FacetrailError",
    "InputError",
    "Measurement",
    "Options",
    "PoseFrom",
    "Rows",
    "Selection",
    "Tracer",
    "UsageError",
    "__version__",
    "blur",
    "crop",
    "export",
    "landmark_groups",
    "read_rows",
]
# The modules that are searched for a public name, in ascending order of import time.
_EXPORTING_MODULES = (
    "facetrail.core.version",
    "facetrail.core.errors",
    "facetrail.core.options",
    "facetrail.core.schemes",
    "facetrail.core.types",
    "facetrail.tables.readers",
    "facetrail.engine.tracer",
    "facetrail.tools.export.run",
    "facetrail.tools.clips.crop",
    "facetrail.tools.clips.blur",
)


def __getattr__(name: str) -> Any:
    """Return the public object `name` from the first of `_EXPORTING_MODULES` that has it."""
    if name in __all__:
        for module_name in _EXPORTING_MODULES:
            module = import_module(module_name)
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'facetrail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
