// The buttons, the message box and the status line.

const CONNECTION_LABELS = {
  idle: "Ready",
  connecting: "Connecting",
  starting: "Waiting for the server",
  waking: "Waking up",
  reconnecting: "Reconnecting",
  restarting: "Reconnecting",
  ending: "Hanging up",
};
const REPLY_LABELS = { thinking: "Thinking", speaking: "Speaking", paused: "Paused" };
const DOUBLE_CLICK_MS = 600;
const DOUBLE_CLICK_PX = 24;

export class Controls {
  #talk = document.querySelector("#talk");
  #mute = document.querySelector("#mute");
  #camera = document.querySelector("#camera");
  #end = document.querySelector("#end");
  #message = document.querySelector("#message");
  #status = document.querySelector("#status");
  #call = null;
  /** "thinking", "speaking", "paused", or null between replies. */
  #reply = null;
  #isSending = false;
  #lastClick = null;

  /** `onType` resolves to whether the text was sent. */
  constructor({ onTalk, onMute, onCamera, onEnd, onType }) {
    this.#talk.onclick = (click) => this.#isMeant(click) && onTalk();
    this.#mute.onclick = (click) => this.#isMeant(click) && onMute();
    this.#camera.onclick = (click) => this.#isMeant(click) && onCamera();
    this.#end.onclick = (click) => this.#isMeant(click) && onEnd();
    this.#talk.parentElement.onkeydown = (press) => {
      if (press.key === "Tab") this.#lastClick = null;
      else if (press.repeat) press.preventDefault();
    };
    this.#message.form.onsubmit = (submission) => {
      submission.preventDefault();
      this.#send(onType);
    };
  }

  /** Start a call: with the message in the box if there is one, or else by voice. */
  begin() {
    const hasMessage = this.#message.value.trim() && !this.#message.form.hidden;
    this.#lastClick = null;
    (hasMessage ? this.#message : this.#talk).focus();
    if (hasMessage) this.#message.form.requestSubmit();
    else this.#talk.click();
  }

  /** Put text that the server never took back in the box, before whatever is there now. */
  giveBack(text) {
    this.#message.value = `${text} ${this.#message.value}`.trimEnd();
  }

  show(call) {
    const focused = document.activeElement;
    this.#call = call;
    if (!call) this.#reply = null;
    this.#talk.hidden = Boolean(call?.hasMicrophone) || call?.state === "ending";
    this.#mute.hidden = !call?.hasMicrophone;
    this.#mute.setAttribute("aria-pressed", Boolean(call?.isMuted));
    this.#camera.hidden = !(call?.sees && window.isSecureContext) || call.state === "ending";
    this.#end.hidden = !call;
    // A button that goes away hands the keyboard's focus on.
    if (focused?.hidden) [this.#talk, this.#mute, this.#end].find(({ hidden }) => !hidden).focus();
    this.#showStatus();
  }

  showCamera(isOn) {
    this.#camera.setAttribute("aria-pressed", isOn);
  }

  take(event) {
    if (event.type === "opened") this.show(this.#call);
    if (event.type === "opened") this.#fit(event.model_leads ? "model" : "server");
    const before = this.#reply;
    if (event.type === "response_started") this.#reply = "thinking";
    else if (event.type === "response_ended") this.#reply = null;
    else if (event.type === "audio_delta" && before === "thinking") this.#reply = "speaking";
    else if (event.type === "paused" && before) this.#reply = "paused";
    else if (event.type === "resumed" && before) this.#reply = "speaking";
    if (this.#reply !== before) this.#showStatus();
  }

  /** The second half of a double click is not meant for a button that has just taken the place. */
  #isMeant({ currentTarget: button, timeStamp, clientX: x, clientY: y, detail }) {
    const last = this.#lastClick;
    if (last && last.button !== button) {
      const isNear = Math.hypot(x - last.x, y - last.y) < DOUBLE_CLICK_PX;
      if (detail > 1 || (isNear && timeStamp - last.timeStamp < DOUBLE_CLICK_MS)) return false;
    }
    this.#lastClick = { button, timeStamp, x, y };
    return true;
  }

  /** Some parts of the page apply only if the server decides who speaks, or only if the model does. */
  #fit(leader) {
    const wasTyping = this.#message.form.contains(document.activeElement);
    for (const part of document.querySelectorAll("[data-leader]")) {
      part.hidden = part.dataset.leader !== leader;
    }
    if (wasTyping && this.#message.form.hidden) this.#talk.focus();
  }

  async #send(onType) {
    const typed = this.#message.value;
    if (!typed.trim() || this.#isSending) return;
    this.#isSending = true;
    try {
      // The text stays in the box until there is a session, so a refusal does not lose it.
      if ((await onType(typed.trim())) && this.#message.value.startsWith(typed)) {
        this.#message.value = this.#message.value.slice(typed.length);
      }
    } finally {
      this.#isSending = false;
    }
  }

  #showStatus() {
    const state = this.#call?.state ?? "idle";
    this.#status.dataset.state = state;
    this.#status.textContent = CONNECTION_LABELS[state] ?? this.#activity();
  }

  #activity() {
    if (this.#reply) return REPLY_LABELS[this.#reply];
    if (!this.#call.hasMicrophone) return "Connected";
    return this.#call.isMuted ? "Muted" : "Listening";
  }
}
