// Who spoke when: two lanes of loudness that scroll to the left, with now at the right edge.

const BAR_MS = 100;
const BAR_PX = 4;
const KEPT_MS = 60_000;
const TICK_MS = 5000;
const AXIS_PX = 18;
const TICK_LABEL_PX = 40;
const MARK_LABEL_PX = 72;
const QUIETEST_DB = -50;
const LOUDEST_DB = -10;

export class Timeline {
  #canvas;
  /** For each lane, the highest level in each bar, by the bar's number. */
  #user = new Map();
  #agent = new Map();
  /** The stretches that the server took for turns. Other sounds stay grey. */
  #turns = [];
  /** Such a model hears every sound, so none is grey. */
  #modelLeads = false;
  #marks = [];
  #startedAtMs = 0;
  #nowMs = 0;
  /** Where the server's count of input milliseconds has its zero. */
  #inputOriginMs = 0;
  #timer = null;
  #calm = matchMedia("(prefers-reduced-motion: reduce)");

  constructor(canvas) {
    this.#canvas = canvas;
    new ResizeObserver(() => this.#draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
  }

  take(event) {
    switch (event.type) {
      case "opened":
        this.#modelLeads = event.model_leads;
        return this.#start();
      case "lagging":
        return this.#mark(`missed ${(event.dropped_ms / 1000).toFixed(1)} s`, 0);
      case "speech_started":
        return this.#turns.push({ fromMs: this.#inputOriginMs + event.start_ms, toMs: Infinity });
      case "speech_stopped":
        if (this.#turns.length) this.#turns.at(-1).toMs = this.#inputOriginMs + event.end_ms;
        return;
      case "item_added":
        if (event.item.role === "user" && !event.item.spoken) this.#mark("typed", 0);
        return;
      case "cleared":
        // A restored session begins with one, which interrupts nothing.
        if (this.#agent.size > 0) this.#mark("interrupted", 1);
        return;
    }
  }

  addCaptured(capturedMs, level) {
    this.#inputOriginMs = this.#clockMs() - capturedMs;
    this.#raise(this.#user, level);
  }

  addPlayed(level) {
    this.#raise(this.#agent, level);
  }

  /** The picture stays as it is until the next call. */
  stop() {
    clearTimeout(this.#timer);
  }

  #start() {
    this.#user.clear();
    this.#agent.clear();
    this.#turns = [];
    this.#marks = [];
    this.#startedAtMs = performance.now();
    this.#animate();
  }

  #clockMs() {
    return performance.now() - this.#startedAtMs;
  }

  #mark(label, lane) {
    this.#marks.push({ label, lane, atMs: this.#clockMs() });
  }

  #raise(levels, level) {
    const bar = Math.floor(this.#clockMs() / BAR_MS);
    levels.set(bar, Math.max(level, levels.get(bar) ?? 0));
    for (const old of levels.keys()) {
      if (old >= bar - KEPT_MS / BAR_MS) break;
      levels.delete(old);
    }
  }

  #animate() {
    // Moving by whole bars keeps them crisp, and leaves the processor to models on this machine.
    const stepMs = this.#calm.matches ? 10 * BAR_MS : BAR_MS;
    const nowMs = Math.floor(this.#clockMs() / stepMs) * stepMs;
    this.#timer = setTimeout(() => this.#animate(), Math.ceil(nowMs + stepMs - this.#clockMs()));
    if (document.hidden) return;
    this.#nowMs = nowMs;
    this.#turns = this.#turns.filter(({ toMs }) => toMs > nowMs - KEPT_MS);
    this.#marks = this.#marks.filter(({ atMs }) => atMs > nowMs - KEPT_MS);
    this.#draw();
  }

  #draw() {
    const { clientWidth: widthPx, clientHeight: heightPx } = this.#canvas;
    this.#canvas.width = widthPx * devicePixelRatio; // this also clears it
    this.#canvas.height = heightPx * devicePixelRatio;
    const pen = this.#canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(this.#canvas);
    const [user, agent, line, faint, quiet, alarm] = "user agent line faint quiet alarm"
      .split(" ")
      .map((name) => style.getPropertyValue(`--${name}`));
    const lanePx = (heightPx - AXIS_PX) / 2;
    const xOf = (atMs) => widthPx - ((this.#nowMs - atMs) * BAR_PX) / BAR_MS;
    pen.font = `11px ${style.fontFamily}`;

    pen.fillStyle = line;
    for (const lane of [0, 1]) pen.fillRect(0, (lane + 0.5) * lanePx - 0.5, widthPx, 1);
    const lastTickMs = Math.floor((this.#nowMs - 1) / TICK_MS) * TICK_MS;
    for (let atMs = lastTickMs; atMs >= 0 && xOf(atMs) >= 0; atMs -= TICK_MS) {
      pen.fillStyle = line;
      pen.fillRect(Math.round(xOf(atMs)), 0, 1, heightPx);
      if (this.#marks.some((mark) => mark.lane === 1 && labelsCollide(mark.atMs, atMs))) continue;
      pen.fillStyle = quiet;
      pen.fillText(clockLabel(atMs), xOf(atMs) + 5, heightPx - 3);
    }

    for (const [lane, levels] of [this.#user, this.#agent].entries()) {
      for (const [bar, level] of levels) {
        const atMs = bar * BAR_MS;
        const barPx = loudness(level) * (lanePx - 8);
        if (barPx < 2 || xOf(atMs) < -BAR_PX) continue;
        pen.fillStyle = lane === 1 ? agent : this.#isInTurn(atMs) ? user : faint;
        pen.beginPath();
        pen.roundRect(xOf(atMs), (lane + 0.5) * lanePx - barPx / 2, BAR_PX - 1, barPx, 1.5);
        pen.fill();
      }
    }

    for (const { label, lane, atMs } of this.#marks) {
      // The agent's labels go under its lane, where the next reply will not run into them.
      const [x, baselinePx] = [Math.round(xOf(atMs)), lane === 1 ? heightPx - 3 : 13];
      pen.fillStyle = lane === 1 ? alarm : user;
      pen.fillRect(x, lane * lanePx + 4, 1.5, lane === 1 ? heightPx : lanePx - 8);
      pen.fillText(label, x + 6, baselinePx);
    }
  }

  #isInTurn(atMs) {
    return this.#modelLeads || this.#turns.some(({ fromMs, toMs }) => fromMs <= atMs && atMs < toMs);
  }
}

/** From 0 to 1, on the ear's logarithmic scale. */
function loudness(level) {
  const share = (20 * Math.log10(level) - QUIETEST_DB) / (LOUDEST_DB - QUIETEST_DB);
  return Math.max(0, Math.min(1, share));
}

function labelsCollide(markMs, tickMs) {
  const apartPx = ((tickMs - markMs) * BAR_PX) / BAR_MS;
  return -TICK_LABEL_PX < apartPx && apartPx < MARK_LABEL_PX;
}

function clockLabel(atMs) {
  return `${Math.floor(atMs / 60_000)}:${String((atMs / 1000) % 60).padStart(2, "0")}`;
}
