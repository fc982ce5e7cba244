"""The `bench` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from facetrail.cli.common_options import DeviceOption, ExactOption, ModelOption, NvdecOption
from facetrail.core.options import Options
from facetrail.runner import limit_library_threads


def benchmark_inputs(
    input_paths: Annotated[list[Path], Argument(metavar="INPUT...", readable=False, help="Videos or directories.")],
    device: DeviceOption = "auto",
    model: ModelOption = "default",
    exact: ExactOption = False,
    nvdec: NvdecOption = False,
) -> None:
    """Time a complete run, decoding alone, and each step. The inputs are read four times, and no table is saved.

    Example: facetrail bench videos/
    """
    limit_library_threads()
    from facetrail.core.devices import choose_devices
    from facetrail.model.bundle import find_model
    from facetrail.runner.jobs import RunSettings
    from facetrail.tools.bench import describe_hardware, format_timings, run_benchmark

    devices, device_warning = choose_devices(device)
    if device_warning:
        typer.echo(device_warning, err=True)
    settings = RunSettings(find_model(model), devices[0], Options(exact=exact), nvdec)
    timings = run_benchmark(input_paths, settings, devices)
    typer.echo(f"{describe_hardware(devices)}\n{format_timings(timings)}")
