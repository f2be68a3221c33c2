// The settings panel. The server's defaults stand until the user changes something.

import { offer } from "./element.js";
import { Voices } from "./voices.js";

const STORAGE_KEY = "duplex.settings";

export class Settings {
  #panel;
  #fields;
  #voices;
  #toggle = document.querySelector("#toggle-settings");
  /** What the user has changed, by field name. The API key is never among it, so never stored. */
  #chosen = recall();

  constructor(panel, { onChange, onClip, onBadClip, onMicrophoneChange }) {
    const form = panel.querySelector("form");
    this.#panel = panel;
    this.#fields = form.elements;
    this.#voices = new Voices(this.#chosen.voice, {
      onClip,
      onBadClip,
      onName: (voice) => {
        this.#choose("voice", voice);
        onChange({ voice: voice || null });
      },
    });
    this.#fields.instructions.value = this.#chosen.instructions ?? "";
    this.#fields.turn_detection.value = this.#chosen.turn_detection ?? "semantic";
    form.onsubmit = (submission) => submission.preventDefault();
    form.onchange = ({ target: { name, value } }) => {
      if (!name || name === "api_key") return;
      this.#choose(name, value);
      if (name === "microphone") onMicrophoneChange();
      else onChange({ [name]: value });
    };
    this.#toggle.onclick = () => this.#reveal(!panel.classList.contains("open"));
    panel.onkeydown = ({ key }) => {
      if (key !== "Escape") return;
      this.#reveal(false);
      this.#toggle.focus();
    };
    navigator.mediaDevices?.addEventListener("devicechange", () => this.listMicrophones());
    this.listMicrophones();
  }

  /** The voice is left for later: one from an earlier visit may be gone from the server. */
  get hello() {
    const { instructions, turn_detection } = this.#chosen;
    const apiKey = this.#fields.api_key.value.trim();
    return { settings: { instructions, turn_detection }, apiKey };
  }

  get microphoneId() {
    return this.#chosen.microphone ?? "";
  }

  take(event) {
    this.#voices.take(event);
    if (event.type !== "opened") return;
    const { instructions, turn_detection } = this.#fields;
    if (document.activeElement !== instructions) instructions.value = event.settings.instructions;
    turn_detection.value = event.settings.turn_detection;
  }

  askForKey() {
    this.#reveal(true);
    this.#fields.api_key.focus();
    this.#fields.api_key.select();
  }

  /** A browser names the devices only once it has been allowed to use one. */
  async listMicrophones() {
    const devices = (await navigator.mediaDevices?.enumerateDevices()) ?? [];
    const options = devices
      .filter(({ kind, label }) => kind === "audioinput" && label)
      .filter(({ deviceId }) => deviceId !== "default")
      .map(({ label, deviceId }) => new Option(label, deviceId));
    offer(this.#fields.microphone, options, this.microphoneId);
  }

  #choose(name, value) {
    this.#chosen[name] = value;
    remember(this.#chosen);
  }

  /** This matters only on a narrow screen; a wide one always shows the panel. */
  #reveal(isOpen) {
    this.#panel.classList.toggle("open", isOpen);
    this.#toggle.setAttribute("aria-expanded", isOpen);
  }
}

function recall() {
  try {
    return { ...JSON.parse(localStorage.getItem(STORAGE_KEY)) };
  } catch {
    return {};
  }
}

function remember(chosen) {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(chosen));
  } catch {
    // Storage can be blocked or full. The choices then last until the page is closed.
  }
}
