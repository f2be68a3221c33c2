// The conversation in writing. What the user did not hear of a reply is struck out.

import { element } from "./element.js";
import { waterfall } from "./waterfall.js";

const ENDING_LABELS = { cancelled: "Interrupted", incomplete: "Cut short", failed: "Failed" };
const NEAR_END_PX = 48;

class Entry {
  words = element("p", "words");
  #note = element("span", "note");

  constructor(role) {
    const speaker = element("div", "speaker", role === "user" ? "You" : "Agent");
    const speech = element("div", "speech");
    speaker.append(this.#note);
    speech.append(speaker, this.words);
    this.root = element("article", `entry ${role}`);
    this.root.append(speech);
    // A screen reader waits for the whole entry, and does not announce each word.
    this.root.setAttribute("aria-busy", true);
  }

  get isSettled() {
    return !this.root.hasAttribute("aria-busy");
  }

  settle(note = "") {
    this.#note.textContent = note;
    this.root.removeAttribute("aria-busy");
  }
}

class Reply extends Entry {
  #text = "";
  #unplayed = [];

  constructor() {
    super("assistant");
  }

  add(text, startMs) {
    const word = element("span", startMs === null ? "" : "unplayed", text);
    if (startMs !== null) this.#unplayed.push({ word, startMs });
    this.#text += text;
    this.words.append(word);
  }

  follow(playedMs) {
    while (this.#unplayed[0]?.startMs <= playedMs) this.#unplayed.shift().word.className = "";
  }

  /** The history keeps this prefix. A later `truncated` may move the cut either way. */
  keep(prefix) {
    const kept = prefix.trim();
    const rest = this.#text.trim().slice(kept.length);
    const unheard = rest.trimStart();
    this.#unplayed = [];
    this.words.replaceChildren(kept + rest.slice(0, rest.length - unheard.length));
    if (!unheard) return;
    const struck = element("del", "", unheard);
    struck.title = "Not heard, so not remembered";
    this.words.append(struck);
  }

  end({ status, reason, text }) {
    this.keep(text);
    const cause = status === "failed" && reason ? `: ${reason}` : "";
    this.settle((ENDING_LABELS[status] ?? "") + cause);
    // A model that leads may make a sound with no words.
    if (!this.#text && (status === "cancelled" || status === "completed")) this.root.remove();
  }
}

export class Transcript {
  #log;
  #isPinned = true;
  #transcribes = true;
  #isRestored = false;
  #items = new Map();
  #replies = new Map();

  constructor(log) {
    this.#log = log;
    let lastTopPx = 0;
    // Someone who has scrolled up to read is left there, until they scroll to the end again.
    log.onscroll = () => {
      if (log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX) this.#isPinned = true;
      else if (log.scrollTop < lastTopPx) this.#isPinned = false;
      lastTopPx = log.scrollTop;
    };
    new ResizeObserver(() => this.#scroll()).observe(log);
  }

  take(event) {
    if (event.type === "audio_delta") return; // most events are, and measuring the log is not free
    this.#apply(event);
    this.#scroll();
  }

  follow(responseId, playedMs) {
    this.#replies.get(responseId)?.follow(playedMs);
  }

  endCall() {
    this.#settleAll("Call ended");
  }

  #settleAll(note) {
    for (const entry of this.#items.values()) {
      if (entry.isSettled) continue;
      if (entry.words.textContent) entry.settle(note);
      else entry.root.remove();
    }
    this.#items.clear();
    this.#replies.clear();
  }

  #scroll() {
    if (this.#isPinned) this.#log.scrollTop = this.#log.scrollHeight;
  }

  #apply(event) {
    const reply = this.#replies.get(event.response_id);
    switch (event.type) {
      case "welcome":
        this.#isRestored = event.restored;
        return;
      case "opened":
        this.#transcribes = event.transcribes;
        if (this.#log.lastElementChild?.matches(".entry")) {
          this.#log.append(element("p", "divider", this.#isRestored ? "Call restored" : "New call"));
        }
        return;
      case "restored":
        return this.#settleAll("Lost");
      case "speech_started":
        return this.#userEntry(event.item_id);
      case "item_added":
        if (event.item.role === "user") this.#write(event.item.id, event.item.text);
        return;
      case "transcribed":
        return this.#write(event.item_id, event.text);
      case "transcription_failed":
        return this.#userEntry(event.item_id).settle(`Not recognised: ${event.message}`);
      case "response_started":
        return this.#replies.set(event.response_id, this.#add(event.item_id, new Reply()));
      case "text_delta":
        return reply?.add(event.text, event.start_ms ?? null);
      case "latency":
        return reply?.root.append(waterfall(event));
      case "response_ended":
        return reply?.end(event);
      case "truncated":
        return this.#items.get(event.item_id)?.keep?.(event.text);
    }
  }

  /** Null text is still to come. Empty text was a sound with no words. */
  #write(itemId, text) {
    const entry = this.#userEntry(itemId);
    if (text === null && !this.#transcribes) entry.settle("Not transcribed");
    if (text === null) return;
    entry.words.textContent = text;
    entry.settle();
    if (!text) entry.root.remove();
  }

  #userEntry(itemId) {
    return this.#items.get(itemId) ?? this.#add(itemId, new Entry("user"));
  }

  #add(itemId, entry) {
    this.#items.set(itemId, entry);
    this.#log.append(entry.root);
    return entry;
  }
}
