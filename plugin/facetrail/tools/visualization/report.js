
"use strict";
// Renders the JSON entries of report.py. The DOM contains one page of videos at a time, and data is never parsed as HTML.
// A chart's x coordinate is a bin index, and its y coordinate runs from 0 at the top to 100 at the bottom.
const VIDEOS_PER_PAGE = 20;
const POSE_RANGE_DEG = 90; // the pose chart spans this angle in each direction
const OPENNESS_RANGE_PERCENT = 60; // the top of the chart of eyes and mouth
const THUMBNAIL_POSITIONS = ["start", "middle", "end"];
const COMPARATORS = {
  name: () => 0, // the entries are sorted by name already
  faces: (first, second) => first.face_percent - second.face_percent,
  ids: (first, second) => second.tracks.length - first.tracks.length,
  occlusion: (first, second) => (second.occluded_percent ?? -1) - (first.occluded_percent ?? -1),
};

const getElement = (id) => document.getElementById(id);
const { title, videos } = JSON.parse(getElement("data").textContent);
const videosWithTables = videos.filter((video) => video.tracks);
let currentPageIndex = 0;

/** Return a new HTML element. `className` may be empty, and `children` are nodes or plain text. */
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** Return a new SVG element with `attributes`. */
function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Return text such as "1 frame" or "1,200 frames". */
function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Return a suffix such as ", 5% occluded", or an empty string if `percent` is null. */
function formatOcclusionSuffix(percent) {
  return percent === null ? "" : `, ${percent}% occluded`;
}

/** Return `timeS` as M:SS.S or, from one hour, as H:MM:SS.S. */
function formatTime(timeS) {
  const tenths = Math.round(Math.max(0, timeS) * 10);
  const minutes = Math.floor(tenths / 600);
  const secondsText = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  if (minutes < 60) return `${minutes}:${secondsText}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${secondsText}`;
}

/** An SVG chart of one track over the video's timeline. It starts with the track's extent and the video's cuts. */
class TrackChart {
  #svg;
  #firstBin;

  constructor(video, track, accessibleLabel, rangeLabel) {
    this.#firstBin = track.first_bin;
    this.#svg = createSvgElement("svg", {
      viewBox: `0 0 ${video.bin_count} 100`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": accessibleLabel,
    });
    this.element = createElement("div", "chart", this.#svg, createElement("small", "", rangeLabel));
    this.addSeries("present", track.curves[0], (bin) => `M${bin} 0h1v100h-1z`);
    this.addPath("cut", video.cut_bins.map((bin) => `M${bin} 0v100`));
  }

  /** Add a path that consists of the SVG path `commands`. */
  addPath(className, commands) {
    this.#svg.append(createSvgElement("path", { class: className, d: commands.join("") }));
  }

  /** Add a path with the command `formatCommand(bin, value, previousValue)` for each of `values` that is not null. */
  addSeries(className, values, formatCommand) {
    const commands = values.map((value, index) =>
      value === null ? "" : formatCommand(this.#firstBin + index, value, values[index - 1] ?? null));
    this.addPath(className, commands);
  }

  /** Add a line through `values`, which is interrupted at each null. `computeY` maps a value to its y coordinate. */
  addLine(className, values, computeY) {
    this.addSeries(className, values, (bin, value, previousValue) => {
      const y = Math.min(99, Math.max(1, computeY(value)));
      const coordinates = `${bin + 0.5} ${y.toFixed(1)}`;
      return previousValue === null ? `M${coordinates}h0` : `L${coordinates}`;
    });
  }
}

/** Return an element with two charts of `track`: pose and occlusion, and the openness of the eyes and mouth. */
function createCharts(video, track) {
  const [turn, nod, tilt, occlusion, eyes, mouth] = track.curves;
  const poseChart = new TrackChart(video, track, "Pose over time", `\u00b1${POSE_RANGE_DEG}\u00b0`);
  poseChart.addSeries("occluded", occlusion, (bin, percent) => `M${bin} 100h1v${-percent}h-1z`);
  poseChart.addPath("zero", [`M0 50H${video.bin_count}`]);
  for (const [className, values] of Object.entries({ turn, nod, tilt })) {
    poseChart.addLine(className, values, (angleDeg) => 50 - (48 * angleDeg) / POSE_RANGE_DEG);
  }
  const opennessChart = new TrackChart(video, track, "Eyes and mouth over time", `0 to ${OPENNESS_RANGE_PERCENT / 100}`);
  opennessChart.addPath("blink", track.blink_bins.map((bin) => `M${bin + 0.5} 0v25`));
  for (const [className, values] of Object.entries({ eyes, mouth })) {
    opennessChart.addLine(className, values, (percent) => 100 - (100 * percent) / OPENNESS_RANGE_PERCENT);
  }
  return createElement("div", "charts", poseChart.element, opennessChart.element);
}

/** Return an image of `jpegBase64`, or a placeholder if it is null. */
function createThumbnail(jpegBase64, altText) {
  if (!jpegBase64) return createElement("div", "thumbnail");
  return Object.assign(createElement("img", "thumbnail"), { src: `data:image/jpeg;base64,${jpegBase64}`, alt: altText });
}

/** Return the element of one track: its thumbnails, its label and its charts. */
function createTrackRow(video, track) {
  const thumbnails = track.thumbnails.map((jpegBase64, index) =>
    createThumbnail(jpegBase64, `id ${track.id} at its ${THUMBNAIL_POSITIONS[index]}`));
  const details = [
    `${formatTime(track.start_s)} to ${formatTime(track.end_s)}`,
    formatCount(track.frame_count, "frame") + formatOcclusionSuffix(track.occluded_percent),
    video.is_tracked ? formatCount(track.blink_bins.length, "blink") : "",
  ].map((text) => createElement("small", "", text));
  const label = createElement("div", "track-label", `id ${track.id}`, ...details);
  return createElement("div", "track", createElement("div", "thumbnails", ...thumbnails), label, createCharts(video, track));
}

/** Return the element of one video: its statistics, its notes, a row for each track, and the time axis. */
function createVideoArticle(video) {
  const statistics = [
    formatCount(video.frame_count, "frame"),
    `${video.face_percent}% with a face`,
    formatCount(video.cut_bins.length + 1, "shot"),
    formatCount(video.tracks.length, "id"),
  ].join(", ") + formatOcclusionSuffix(video.occluded_percent);
  const article = createElement("article", "", createElement("h3", "", video.video), createElement("p", "statistics", statistics));
  if (video.reason) article.append(createElement("p", "note damaged", `Damaged: ${video.reason}`));
  if (video.note) article.append(createElement("p", "note", video.note));
  if (!video.is_tracked) {
    article.append(createElement("p", "note", "Not tracked: ids are assigned from left to right in each frame."));
  }
  if (video.tracks.length === 0) return article;
  for (const track of video.tracks) article.append(createTrackRow(video, track));
  const ticks = video.tick_times_s.map((timeS) => createElement("span", "", formatTime(timeS)));
  article.append(createElement("div", "axis", createElement("div", "", ...ticks)));
  return article;
}

/** Display the page `pageIndex` of the videos that match the search text, in the selected order. */
function showPage(pageIndex) {
  currentPageIndex = pageIndex;
  const query = getElement("search").value.normalize().toLowerCase();
  const matches = videosWithTables.filter((video) => video.video.normalize().toLowerCase().includes(query));
  matches.sort(COMPARATORS[getElement("order").value]);
  const start = pageIndex * VIDEOS_PER_PAGE;
  const end = Math.min(start + VIDEOS_PER_PAGE, matches.length);
  getElement("videos").replaceChildren(...matches.slice(start, end).map(createVideoArticle));
  getElement("page-range").textContent = matches.length > 0 ? `${start + 1} to ${end} of ${matches.length}` : "None";
  getElement("previous").disabled = pageIndex === 0;
  getElement("next").disabled = end === matches.length;
  const listTopPx = getElement("videos").offsetTop - document.querySelector("nav").offsetHeight;
  if (scrollY > listTopPx) scrollTo(0, listTopPx);
}

const filterByStatus = (status) => videos.filter((video) => video.status === status);

/** Display the number of inputs with each status, and the total numbers of frames and ids. */
function showTotals() {
  const statusCounts = ["done", "damaged", "failed"].map((status) => `${filterByStatus(status).length} ${status}`);
  const frameCount = videosWithTables.reduce((sum, video) => sum + video.frame_count, 0);
  const trackCount = videosWithTables.reduce((sum, video) => sum + video.tracks.length, 0);
  getElement("totals").textContent =
    `${statusCounts.join(", ")}: ${formatCount(frameCount, "frame")}, ${formatCount(trackCount, "id")}`;
}

/** Display the table of failed and damaged inputs, if there are any. */
function showFailures() {
  for (const { video, status, reason } of [...filterByStatus("failed"), ...filterByStatus("damaged")]) {
    const cells = [createElement("td", "", video), createElement("td", status, status), createElement("td", "", reason ?? "")];
    getElement("failure-rows").append(createElement("tr", "", ...cells));
    getElement("failures").hidden = false;
  }
}

document.title = `facetrail report: ${title}`;
getElement("title").textContent = `facetrail report: ${title}`;
showTotals();
showFailures();
for (const id of ["search", "order"]) getElement(id).addEventListener("input", () => showPage(0));
getElement("previous").addEventListener("click", () => showPage(currentPageIndex - 1));
getElement("next").addEventListener("click", () => showPage(currentPageIndex + 1));
showPage(0);
