// A reply's `latency` event as bars on one time axis, which shows how the stages overlap.

import { element } from "./element.js";

const STAGE_LABELS = {
  turn: "End of turn",
  asr: "Recognition",
  llm: "Language model",
  tts: "Synthesis",
};

export function waterfall({ total_ms: totalMs, spans }) {
  const figure = element("figure", "waterfall");
  const caption = element("figcaption", "", "First audio");
  caption.append(element("b", "", `${totalMs} ms`));
  figure.append(caption);
  const fromMs = Math.min(0, ...spans.map((span) => span.start_ms));
  const widthMs = Math.max(1, totalMs, ...spans.map((span) => span.end_ms)) - fromMs;
  for (const { stage, start_ms: startMs, end_ms: endMs } of spans) {
    const bar = element("span", "bar");
    bar.style.left = `${(100 * (startMs - fromMs)) / widthMs}%`;
    bar.style.width = `${(100 * (endMs - startMs)) / widthMs}%`;
    const track = element("span", "track");
    track.append(bar);
    const row = element("div", "stage");
    row.dataset.stage = stage;
    row.title = `From ${startMs} to ${endMs} ms`;
    row.append(
      element("span", "", STAGE_LABELS[stage] ?? stage),
      track,
      element("span", "length", `${endMs - startMs} ms`),
    );
    figure.append(row);
  }
  return figure;
}
