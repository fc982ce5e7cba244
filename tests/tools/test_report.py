"""The HTML report, rendered in headless Chromium."""

import base64
import html
import json
import os
import re
import shutil

import cv2
import numpy as np

from facetrail import Tracer
from facetrail.tools.visualization.report import build_report_html, collect_report_entries
from support.commands import DEMO_VIDEO, run_command, run_facetrail
from support.synthetic_tables import make_face_track, save_synthetic_table

CHROMIUM_COMMAND = "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
# Functions that are available to the scripts of `evaluate_script`.
SCRIPT_PRELUDE = """
    const queryAll = (selector) => [...document.querySelectorAll(selector)];
    const getTexts = (selector) => queryAll(selector).map((element) => element.textContent);
"""


def evaluate_script(directory, page_html, function_body):
    """Load `page_html` in Chromium, run the JavaScript `function_body` in it, and return the parsed result."""
    script = f"document.body.textContent = JSON.stringify((() => {{ {SCRIPT_PRELUDE} {function_body} }})());"
    page_path = directory / "instrumented.html"
    page_path.write_bytes(page_html + f"<script>onload = () => {{ {script} }}</script>".encode())
    flags = ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={directory}/user"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium requires this to run as root
    dom = run_command([*CHROMIUM_COMMAND.split(), *flags, "--dump-dom", page_path.as_uri()]).stdout.decode()
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_report_shows_failures_tracks_thumbnails_and_curves(finished_run_directory, tmp_path):
    run_facetrail("report", finished_run_directory / "out", "-o", tmp_path / "r.html")
    page_state = evaluate_script(
        tmp_path,
        (tmp_path / "r.html").read_bytes(),
        """return {
            totals: getTexts("#totals")[0], failures: getTexts("#failures td"),
            videos: getTexts("h3"), statistics: getTexts(".statistics"),
            ids: queryAll("article").map((article) => article.querySelectorAll(".track").length),
            images: queryAll("img").map((image) => image.src),
            widths: queryAll("img").map((image) => image.naturalWidth),
            mouthTop: queryAll("path.mouth")[0].getBBox().y,
            tiltHeight: queryAll("path.tilt")[0].getBBox().height,
            trackWidth: queryAll("path.present")[0].getBBox().width,
            requestCount: performance.getEntriesByType("resource").length };""",
    )
    assert page_state["totals"] == "3 done, 1 damaged, 1 failed: 94 frames, 5 ids"
    assert page_state["failures"][:5] == [
        "more/empty.mp4",
        "failed",
        "videos/more/empty.mp4: the file is empty",
        "more/cut.mp4",
        "damaged",
    ]
    assert dict(zip(page_state["videos"], page_state["ids"], strict=True)) == {
        "clip.mp4": 1,
        "more/_two.mp4": 2,
        "more/cut.mp4": 2,
        "more/faceless.mkv": 0,
    }
    assert re.fullmatch(r"50 frames, 100% with a face, 1 shot, 1 id, \d% occluded", page_state["statistics"][0])
    assert page_state["widths"] == [56] * 15
    assert page_state["trackWidth"] == 50
    assert page_state["requestCount"] == 0
    # The demo rolls by 8 degrees in each direction, and 90 degrees are 48 chart units.
    assert 6.7 < page_state["tiltHeight"] < 10.7
    assert 50 < page_state["mouthTop"] < 90  # the mouth is open in a smile
    jpegs = (np.frombuffer(base64.b64decode(source.split(",")[1]), np.uint8) for source in page_state["images"])
    faces = Tracer(device="cpu").frames([cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB) for jpeg in jpegs])
    assert np.abs(faces.points_px[:, 30] - [28, 31.5]).max() < 5


def test_cuts_and_blinks_are_marked_at_their_frames(tmp_path):
    rows = make_face_track(100, blink_frames=[20])
    rows.shot[60:] = 1
    rows.face_id[60:] = 1
    (tmp_path / "out/_facetrail").mkdir(parents=True)
    save_synthetic_table(tmp_path / "out/a.mp4.parquet", rows)
    content = run_facetrail("report", tmp_path / "out", "-o", "-").stdout
    script = """const getPathData = (selector) => queryAll(selector).map((path) => path.getAttribute("d"));
        return [getPathData("path.cut"), getPathData("path.blink")];"""
    assert evaluate_script(tmp_path, content, script) == [["M60 0v100"] * 4, ["M20.5 0v25", ""]]


def test_file_names_are_not_parsed_as_html(tmp_path):
    video_names = [
        "<img src=x onerror=document.title=1>.mp4",
        "<!--<script>\n&amp; 顔.mp4",
        "a</script>/* data */a.mp4",
    ]
    for video_name in video_names:
        path = tmp_path / "in" / video_name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(DEMO_VIDEO, path)
    (tmp_path / "in/<b>bad\udcff.mp4").touch()
    run_facetrail("run", "in", "-o", "<i>out", "--end", 0.1, cwd=tmp_path, expected_status=1)
    content = run_facetrail("report", "<i>out", "-o", "-", cwd=tmp_path).stdout
    page_state = evaluate_script(
        tmp_path,
        content,
        'return [getTexts("h3"), getTexts("td")[0], document.title, queryAll("img, i, td b").length];',
    )
    assert page_state == [sorted(video_names), "<b>bad\\xff.mp4", "facetrail report: <i>out", 9]


def test_many_videos_are_paginated_searchable_and_sortable(finished_run_directory, tmp_path):
    template_entry = collect_report_entries(finished_run_directory / "out", None, lambda fraction: None)[0]
    entries = [template_entry | {"video": f"{video_index:04}.mp4"} for video_index in range(1000)]
    entries[700] = entries[700] | {"tracks": template_entry["tracks"] * 30}
    content = build_report_html("many", entries)
    assert len(content) < 6_000_000  # mostly its 3,000 thumbnails
    page_state = evaluate_script(
        tmp_path,
        content,
        """const setInput = (selector, value) => {
            queryAll(selector)[0].value = value;
            queryAll(selector)[0].dispatchEvent(new Event("input"));
        };
        const page_state = [queryAll("*").length < 1500, getTexts("#page-range")[0]];
        queryAll("#next")[0].click(); page_state.push(getTexts("h3")[0]);
        setInput("#order", "ids"); page_state.push(getTexts("h3")[0]);
        setInput("#search", "0700.MP");
        page_state.push(getTexts("h3"), queryAll(".track").length, queryAll("#next")[0].disabled);
        return page_state;""",
    )
    assert page_state == [True, "1 to 20 of 1000", "0020.mp4", "0700.mp4", ["0700.mp4"], 30, True]


def test_thumbnails_require_the_unchanged_video_which_may_have_moved(tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(DEMO_VIDEO, tmp_path / "in/a.mp4")
    run_facetrail("run", "in", "-o", "out", "--format", "openface", cwd=tmp_path)

    def get_thumbnail_status(video_directory=None):
        """Return the entry's note, and whether its track has all thumbnails."""
        [entry] = collect_report_entries(tmp_path / "out", video_directory, lambda fraction: None)
        return entry.get("note", ""), all(entry["tracks"][0]["thumbnails"])

    (tmp_path / "in").rename(tmp_path / "moved")
    assert "--videos" in get_thumbnail_status()[0]
    assert get_thumbnail_status(tmp_path / "moved") == ("", True)
    os.truncate(tmp_path / "moved/a.mp4", 9000)
    assert get_thumbnail_status(tmp_path / "moved") == (f"No thumbnails: {tmp_path}/moved/a.mp4 has changed", False)
    assert b"no run has written" in run_facetrail("report", tmp_path / "moved", expected_status=2).stderr


def test_corrupt_or_missing_table_is_a_failure_and_unrelated_file_is_skipped(finished_run_directory, tmp_path):
    run_directory = shutil.copytree(finished_run_directory / "out", tmp_path / "out")
    (run_directory / "notes.csv").write_text("a,b")
    (run_directory / "clip.mp4.parquet").write_text("corrupt")
    (run_directory / "more/faceless.mkv.parquet").unlink()
    entries = collect_report_entries(run_directory, None, lambda fraction: None)
    failed_names = [entry["video"] for entry in entries if entry["status"] == "failed"]
    assert failed_names == ["clip.mp4.parquet", "more/empty.mp4", "more/faceless.mkv"]
