// Whatever a caller or a model said reaches the page only as text nodes and titles.

const call = JSON.parse(document.getElementById("call").textContent);
const find = (selector) => document.querySelector(selector);
const [audio, canvas, scroller, track] = ["audio", "canvas", "#scroller", "#track"].map(find);
const length = Math.max(call.length, 0.1);
const bytes = (base64) => Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
const peaks = call.peaks.map(bytes);
const MAX_PX_PER_S = 1000;

// Each lane's top and height, in pixels.
const stages = [...new Set(call.entries.flatMap((entry) => entry.spans.map(([stage]) => stage)))];
const lanes = new Map([
  ["user", [26, 72]],
  ["assistant", [104, 72]],
  ...stages.map((stage, index) => [stage, [186 + 16 * index, 10]]),
  ["epoch", [188 + 16 * stages.length, 20]],
]);
const height = lanes.get("epoch")[0] + 26;
const MARK_LABELS = { failed: "Failed", slow: "Slow", stalled: "Stalled", interrupted: "Interrupted" };
// Every reply's wait is drawn on this one scale, so that a long wait is a long bar.
const scaleMs = call.entries.reduce((most, { waitMs }) => Math.max(most, waitMs), call.slowMs);
let pxPerS = 0;

function element(tag, properties = {}, ...children) {
  const { tone, mark, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  if (tone) made.dataset.tone = tone;
  if (mark) made.dataset.mark = mark;
  made.append(...children);
  return made;
}

function clock(seconds, digits = 1) {
  const rounded = Number(Math.max(seconds, 0).toFixed(digits));
  const rest = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  return `${Math.floor(rounded / 60)}:${rest}`;
}

const duration = (ms) => (ms < 2000 ? `${ms} ms` : `${(ms / 1000).toFixed(1)} s`);

/** A count of marked entries, which leads to each of them in turn. */
function tally(mark) {
  const marked = rows.filter((_, index) => call.entries[index].marks.includes(mark));
  if (!marked.length) return "0";
  let next = 0;
  const onclick = () => {
    const row = marked[next++ % marked.length];
    row.click();
    row.focus();
  };
  return element("button", { mark, onclick, title: `Go to the next ${mark} turn` }, marked.length);
}

function showHeader() {
  document.title = find("h1").textContent = `Call ${call.id}`;
  find("#about").textContent = `${call.began} · duplex ${call.version} · seed ${call.seed}`;
  const figures = {
    Length: clock(length, 0),
    Turns: call.entries.reduce((most, { turn }) => Math.max(most, turn), 0),
    ...Object.fromEntries(Object.entries(MARK_LABELS).map(([mark, name]) => [name, tally(mark)])),
    "Median first audio": call.medianMs === null ? "–" : duration(call.medianMs),
  };
  for (const [name, value] of Object.entries(figures)) {
    find("#figures").append(element("div", {}, element("dt", {}, name), element("dd", {}, value)));
  }
  find("#flaw").hidden = !call.flaw;
  find("#flaw").textContent = `This is the call only as far as it was kept: ${call.flaw}.`;
  find("#legend").append(
    element("li", { mark: "slow" }, `Wait over ${call.slowMs / 1000} s`),
    element("li", { tone: "pause" }, "Paused for the caller"),
    element("li", { tone: "epoch" }, "Queue cleared"),
  );
}

function addBlock([top, tall], start, end, properties, text = "") {
  const block = element("div", { className: "block", title: text, ...properties }, text);
  const [left, width] = [start, end - start].map((seconds) => `${(100 * seconds) / length}%`);
  Object.assign(block.style, { left, width, top: `${top}px`, height: `${tall}px` });
  track.append(block);
}

function showLanes() {
  const names = { user: "User", assistant: "Agent", epoch: "Epoch" };
  for (const [lane, [top, tall]] of lanes) {
    const name = element("span", { tone: lane === "epoch" ? "none" : lane }, names[lane] ?? lane);
    name.style.top = `${top + tall / 2}px`;
    find("#names").append(name);
  }
  for (const { role, start, end, text, awaitedSince, waitMs, spans, marks } of call.entries) {
    if (role === "camera") continue;
    const lane = role === "user" || role === "dropped" ? "user" : "assistant";
    addBlock(lanes.get(lane), start, end, { tone: role, mark: marks[0] }, text);
    if (marks.includes("slow")) {
      const [top, tall] = lanes.get(lane);
      const until = awaitedSince + waitMs / 1000;
      const properties = { className: "block wait", mark: "slow" };
      addBlock([top + tall - 16, 16], awaitedSince, until, properties, `waited ${duration(waitMs)}`);
    }
    for (const [stage, from, to] of spans) {
      const [began, ended] = [from, to].map((ms) => awaitedSince + ms / 1000);
      const properties = { className: "block span", tone: stage, title: `${stage}: ${to - from} ms` };
      addBlock(lanes.get(stage), began, ended, properties);
    }
  }
  for (const [start, end] of call.pauses) {
    const [top, tall] = lanes.get("assistant");
    const title = `Paused for ${Math.round((end - start) * 1000)} ms`;
    addBlock([top + 22, tall - 22], start, end, { tone: "pause", title });
  }
  call.epochs.forEach((start, epoch) => {
    const properties = { tone: "epoch", className: epoch ? "block" : "block first" };
    addBlock(lanes.get("epoch"), start, call.epochs[epoch + 1] ?? length, properties, `${epoch}`);
  });
}

function waterfall({ spans, waitMs, marks }) {
  const percent = (ms) => `${(100 * ms) / scaleMs}%`;
  const whole = waitMs === null ? [] : [["wait", 0, waitMs]];
  const rows = [...whole, ...spans].map(([stage, from, to]) => {
    const bar = element("i", { tone: stage, mark: stage === "wait" && marks.includes("slow") && "slow" });
    // Work that was done before the caller began to wait is left out of the bar.
    const [left, right] = [from, to].map((ms) => Math.min(Math.max(ms, 0), scaleMs));
    Object.assign(bar.style, { marginLeft: percent(left), width: percent(right - left) });
    const cells = [stage, bar, duration(to - from)].map((cell) => element("span", {}, cell));
    return element("p", {}, ...cells);
  });
  return element("div", { className: "waterfall" }, ...rows);
}

function entryRow(entry) {
  const facts = [
    entry.turn > 0 && `turn ${entry.turn}`,
    entry.latencyMs !== null && `first audio after ${duration(entry.latencyMs)}`,
    ...entry.notes.filter((note) => !entry.marks.includes(note)),
  ];
  const badges = entry.marks.map((mark) => element("b", { mark }, MARK_LABELS[mark]));
  const pictures = entry.pictures.map((src) => element("img", { src, alt: "The caller's picture" }));
  const row = element(
    "li",
    { tone: entry.role, mark: entry.marks[0], tabIndex: 0, onclick: () => seek(entry.start) },
    element("time", {}, clock(entry.start)),
    element("strong", {}, entry.label),
    element(
      "div",
      {},
      element("p", { className: "words" }, entry.text || "(no words)"),
      element("p", { className: "pictures" }, ...pictures),
      element("p", { className: "facts" }, ...badges, facts.filter(Boolean).join(" · ")),
    ),
    waterfall(entry),
  );
  row.onkeydown = ({ key }) => key === "Enter" && seek(entry.start);
  return row;
}

// Only what is in view is drawn, since a long call is wider than a canvas can be.
function draw() {
  const width = scroller.clientWidth;
  const from = scroller.scrollLeft;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  const step = [0.1, 0.5, 1, 2, 5, 10, 30, 60, 300].find((each) => each * pxPerS >= 70) ?? 1800;
  for (let tick = Math.floor(from / pxPerS / step); tick * step * pxPerS < from + width; tick++) {
    const x = Math.round(tick * step * pxPerS - from);
    pen.fillStyle = colour("--line");
    pen.fillRect(x, 0, 1, height);
    pen.fillStyle = colour("--quiet");
    pen.fillText(clock(tick * step, step < 1 ? 1 : 0), x + 5, 16);
  }
  ["user", "assistant"].forEach((lane, channel) => {
    const middle = lanes.get(lane)[0] + 46;
    const index = (x) => Math.floor(((from + x) / pxPerS) * call.peaksHz);
    pen.fillStyle = colour(channel ? "--agent" : "--user");
    for (let x = 0; x < width; x += 2) {
      const covered = peaks[channel].subarray(index(x), Math.max(index(x + 2), index(x) + 1));
      const reach = Math.max(0.4, (covered.reduce((a, b) => Math.max(a, b), 0) / 255) * 24);
      pen.fillRect(x, middle - reach, 1.4, 2 * reach);
    }
  });
}

function zoom(wantedPxPerS) {
  const fitting = scroller.clientWidth / length;
  pxPerS = Math.max(fitting, Math.min(wantedPxPerS, MAX_PX_PER_S));
  track.style.width = `${Math.floor(length * pxPerS)}px`;
  scroller.scrollLeft = audio.currentTime * pxPerS - scroller.clientWidth / 2;
  draw();
  showPosition();
}

function showPosition() {
  const at = Math.min(audio.currentTime, length);
  const x = at * pxPerS;
  find("#playhead").style.left = `${x}px`;
  find("#clock").textContent = `${clock(at)} / ${clock(length)}`;
  if (x < scroller.scrollLeft || x > scroller.scrollLeft + scroller.clientWidth) {
    scroller.scrollLeft = x - 40;
  }
  const current = call.entries.findLastIndex((entry) => entry.start <= at + 0.001);
  rows.forEach((row, index) => {
    const arrives = index === current && !row.classList.contains("current");
    row.classList.toggle("current", index === current);
    if (arrives && innerWidth > 720) row.scrollIntoView({ block: "nearest" });
  });
}

function follow() {
  showPosition();
  find("#play").textContent = audio.paused ? "Play" : "Pause";
  if (!audio.paused) requestAnimationFrame(follow);
}

function seek(seconds) {
  audio.currentTime = Math.min(Math.max(seconds, 0), length);
  showPosition();
}

const toggle = () => (audio.paused ? audio.play() : audio.pause());
const rows = call.entries.map(entryRow);

showHeader();
showLanes();
find("#entries").append(...rows);
find("#entries").hidden = !rows.length;
canvas.style.height = `${height}px`;
audio.src = URL.createObjectURL(new Blob([bytes(call.sound)], { type: "audio/mpeg" }));
audio.onplay = audio.onpause = follow;
find("#play").onclick = toggle;
find("#zoom-in").onclick = () => zoom(pxPerS * 2);
find("#zoom-out").onclick = () => zoom(pxPerS / 2);
track.onclick = ({ clientX }) => seek((clientX - track.getBoundingClientRect().left) / pxPerS);
scroller.onscroll = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
onresize = () => zoom(pxPerS);
onkeydown = (event) => {
  const jump = { ArrowLeft: -2, ArrowRight: 2 }[event.key];
  if (jump) seek(audio.currentTime + jump);
  else if (event.key === " " && event.target.tagName !== "BUTTON") toggle();
  else return;
  event.preventDefault();
};
zoom(30);
