"""The `train` and `eval` commands, which are registered with the CLI through entry points."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from facetrail.cli.paths import parse_local_path
from facetrail.core.errors import UsageError

TRAIN_EXTRA_PACKAGES = "matplotlib", "onnx", "pydantic", "scipy", "torch", "transformers"


def _require_train_extra(command_name: str) -> None:
    """Raise UsageError if a package of `facetrail[train]` is not installed."""
    missing_packages = [name for name in TRAIN_EXTRA_PACKAGES if not find_spec(name)]
    if missing_packages:
        raise UsageError(f"{command_name} needs {', '.join(missing_packages)}: install facetrail[train]")


def _require_empty_directory(path: Path) -> None:
    """Raise UsageError if `path` exists and is not an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path}: already exists; set --output to a new or empty directory")


def train(
    data: Annotated[Path, typer.Option(help="The directory that the recipe's data paths are relative to.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", parser=parse_local_path, metavar="DIR", help="A new directory for the model."),
    ],
    recipe: Annotated[str, typer.Argument(help="A bundled recipe's name, or a TOML file.")] = "default",
    checkpoints: Annotated[
        Path | None,
        typer.Option(
            parser=parse_local_path,
            metavar="DIR",
            help="The checkpoint directory, from which training resumes. Default: OUTPUT.checkpoints",
        ),
    ] = None,
) -> None:
    """Train a detector, a landmark network, a 3D face and the trees. Run it again to resume.

    Example: facetrail train default --data data/ -o my-model/
    """
    _require_train_extra("train")
    from facetrail_train.recipe import load_recipe
    from facetrail_train.train_model import train_model

    _require_empty_directory(output)
    train_model(load_recipe(recipe), data, output, checkpoints or Path(f"{output.resolve()}.checkpoints"))


def evaluate(
    labels: Annotated[
        list[Path], typer.Argument(help="COCO keypoints files, or directories of images and .pts files.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", parser=parse_local_path, metavar="DIR", help="A new directory for the metrics and plots."
        ),
    ],
    model: Annotated[str, typer.Option(help="A bundled model's name, or a model directory.")] = "default",
    detector: Annotated[
        bool, typer.Option("--detector", help="Detect the faces, instead of cropping around their labels.")
    ] = False,
) -> None:
    """Evaluate a model on labelled faces, on the CPU. Several datasets are scored together, on their common points.

    Example: facetrail eval labels.json -o report/
    """
    _require_train_extra("eval")
    from facetrail.core.devices import get_usable_core_count
    from facetrail.engine.pipeline import Pipeline
    from facetrail.model.bundle import find_model
    from facetrail.model.loading import load_backend
    from facetrail_train.data.labels import merge_on_common_points, read_faces
    from facetrail_train.evaluation.metrics import run_evaluation
    from facetrail_train.evaluation.report import write_report

    _require_empty_directory(output)
    bundle = find_model(model)
    face_labels = merge_on_common_points([read_faces(path, bundle.scheme) for path in labels])
    pipeline = Pipeline(bundle, load_backend(bundle, "cpu", get_usable_core_count()))
    evaluation = run_evaluation(pipeline, face_labels, bundle.scheme, detector)
    typer.echo(write_report(evaluation, bundle.scheme, output), err=True)
