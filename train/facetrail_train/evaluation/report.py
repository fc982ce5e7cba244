"""Writes the metrics and plots of an evaluation."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from facetrail.core.schemes import Scheme
from facetrail_train.data.labels import read_rgb
from facetrail_train.evaluation.metrics import (
    FAILURE_PERCENT,
    Evaluation,
    compute_errors_percent,
    compute_face_means,
    compute_metrics,
)

MIN_SAMPLES_PER_BIN = 20  # A reliability bin with fewer samples is not plotted, since its frequency is mostly noise.


def _plot_cumulative_errors(evaluation: Evaluation, scheme: Scheme) -> Figure:
    """Return a plot of the cumulative error distribution after each step of the model."""
    figure = Figure((5, 4), layout="constrained")
    axes = figure.subplots()
    for step, alignments in evaluation.alignments.items():
        point_errors = compute_errors_percent(alignments["points_px"], evaluation.labels.points_px, scheme)["corners"]
        errors = np.sort(compute_face_means(point_errors))
        axes.step(errors, (np.arange(len(errors)) + 1) / len(errors), where="post", label=step)
    axes.set(xlim=(0, FAILURE_PERCENT), ylim=(0, 1), xlabel="error, % of the eye corners' distance", ylabel="faces")
    axes.legend()
    return figure


def _plot_reliability(curves: dict[str, list[dict[str, float]]]) -> Figure:
    """Return a reliability diagram of `curves`, whose keys are "in_view" (visibility) and "good" (quality).

    In each bin, that key holds the observed frequency, "given" the mean predicted probability and "count" the number of
    samples.
    """
    figure = Figure((4, 4), layout="constrained")
    axes = figure.subplots()
    legend_labels = {"in_view": "visibility: visible points", "good": "quality: accurate alignments"}
    axes.plot([0, 1], [0, 1], ":", color="gray")
    for frequency_key, all_bins in curves.items():
        bins = [entry for entry in all_bins if entry["count"] >= MIN_SAMPLES_PER_BIN]
        frequencies = [entry[frequency_key] for entry in bins]
        axes.plot([entry["given"] for entry in bins], frequencies, "o-", label=legend_labels[frequency_key])
    axes.set(xlabel="predicted probability", ylabel="observed frequency")
    axes.legend()
    return figure


def _plot_worst_faces(evaluation: Evaluation, scheme: Scheme) -> Figure:
    """Return a grid of the twelve faces with the largest errors, with their labeled and predicted points."""
    labels = evaluation.labels
    alignments = evaluation.alignments["trees"]
    errors_percent = np.nanmean(compute_errors_percent(alignments["points_px"], labels.points_px, scheme)["height"], 1)
    figure = Figure((12, 9), layout="constrained")
    figure.suptitle("Labels in green, the model in red; errors in % of the face's height")
    for rank, face_index in enumerate(np.argsort(-errors_percent)[:12], 1):
        axes = figure.add_subplot(3, 4, rank)
        axes.imshow(read_rgb(labels.paths[face_index]))
        for points_px, color in ((labels.points_px[face_index], "lime"), (alignments["points_px"][face_index], "red")):
            axes.scatter(points_px[:, 0], points_px[:, 1], s=4, color=color)
        x, y, side_px, _ = alignments["roi"][face_index]
        radius_px = 0.6 * side_px
        axes.set(xlim=(x - radius_px, x + radius_px), ylim=(y + radius_px, y - radius_px), xticks=[], yticks=[])
        axes.set_title(
            f"{labels.paths[face_index].name[-28:]}: {errors_percent[face_index]:.1f}", fontsize=9, parse_math=False
        )
    return figure


def write_report(evaluation: Evaluation, scheme: Scheme, output_directory: Path) -> str:
    """Write `figures.json` and the plots to `output_directory`, and return a one-line summary.

    The plots are ced.png, worst.png and, if there is a reliability curve, reliability.png. The directory is created if
    it does not exist.
    """
    metrics = compute_metrics(evaluation, scheme)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "figures.json").write_text(json.dumps(metrics, indent=1) + "\n")
    _plot_cumulative_errors(evaluation, scheme).savefig(output_directory / "ced.png")
    _plot_worst_faces(evaluation, scheme).savefig(output_directory / "worst.png")
    sections = {"in_view": metrics["hidden"], "good": metrics["quality"]}
    curves = {key: section["reliability"] for key, section in sections.items() if section and section["reliability"]}
    if curves:
        _plot_reliability(curves).savefig(output_directory / "reliability.png")
    error_summary = ", ".join(f"{name} {error}" for name, error in metrics["nme_percent"]["trees"].items())
    return f"{metrics['found']} of {metrics['faces']} faces; NME in %: {error_summary}"
