// The settings panel. The server's defaults stand until the user changes something.

const STORAGE_KEY = "duplex.settings";

export class Settings {
  #panel;
  #fields;
  #onChange;
  #toggle = document.querySelector("#toggle-settings");
  /** What the user has changed, by field name. The API key is never among it, so never stored. */
  #chosen = recall();

  constructor(panel, { onChange, onMicrophoneChange }) {
    const form = panel.querySelector("form");
    this.#panel = panel;
    this.#fields = form.elements;
    this.#onChange = onChange;
    this.#fields.instructions.value = this.#chosen.instructions ?? "";
    this.#fields.turn_detection.value = this.#chosen.turn_detection ?? "silence";
    form.onsubmit = (submission) => submission.preventDefault();
    form.onchange = ({ target: { name, value } }) => {
      if (name === "api_key") return;
      this.#chosen[name] = value;
      remember(this.#chosen);
      if (name === "microphone") onMicrophoneChange();
      else onChange({ [name]: name === "voice" ? value || null : value });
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
    const { instructions, turn_detection, voice } = this.#fields;
    if (event.type === "welcome") {
      offer(voice, event.voices.map((name) => new Option(name)), this.#chosen.voice);
    } else if (event.type === "opened") {
      if (document.activeElement !== instructions) instructions.value = event.settings.instructions;
      turn_detection.value = event.settings.turn_detection;
      if (voice.value) this.#onChange({ voice: voice.value });
    }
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

  /** This matters only on a narrow screen; a wide one always shows the panel. */
  #reveal(isOpen) {
    this.#panel.classList.toggle("open", isOpen);
    this.#toggle.setAttribute("aria-expanded", isOpen);
  }
}

/** The first option is the default, and stays. */
function offer(select, options, preferred) {
  select.replaceChildren(select.options[0], ...options);
  select.value = options.some(({ value }) => value === preferred) ? preferred : "";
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
