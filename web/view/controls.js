// The buttons, the message box and the status line.

const CONNECTION_LABELS = {
  idle: "Ready",
  connecting: "Connecting",
  starting: "Waiting for the server",
  reconnecting: "Reconnecting",
};
const REPLY_LABELS = { thinking: "Thinking", speaking: "Speaking", paused: "Paused" };

export class Controls {
  #talk = document.querySelector("#talk");
  #mute = document.querySelector("#mute");
  #end = document.querySelector("#end");
  #message = document.querySelector("#message");
  #status = document.querySelector("#status");
  #call = null;
  /** "thinking", "speaking", "paused", or null between replies. */
  #reply = null;
  #isSending = false;

  /** `onType` resolves to whether the text was sent. */
  constructor({ onTalk, onMute, onEnd, onType }) {
    this.#talk.onclick = onTalk;
    this.#mute.onclick = onMute;
    this.#end.onclick = onEnd;
    this.#message.form.onsubmit = (submission) => {
      submission.preventDefault();
      this.#send(onType);
    };
  }

  show(call) {
    const focused = document.activeElement;
    this.#call = call;
    if (!call) this.#reply = null;
    this.#talk.hidden = Boolean(call?.hasMicrophone);
    this.#mute.hidden = !call?.hasMicrophone;
    this.#mute.setAttribute("aria-pressed", Boolean(call?.isMuted));
    this.#end.hidden = !call;
    // A button that goes away hands the keyboard's focus on.
    if (focused?.hidden) (this.#talk.hidden ? this.#mute : this.#talk).focus();
    this.#showStatus();
  }

  take(event) {
    if (event.type === "opened") this.#fit(event.model_leads ? "model" : "server");
    const before = this.#reply;
    if (event.type === "response_started") this.#reply = "thinking";
    else if (event.type === "response_ended") this.#reply = null;
    else if (event.type === "audio_delta" && before === "thinking") this.#reply = "speaking";
    else if (event.type === "paused" && before) this.#reply = "paused";
    else if (event.type === "resumed" && before) this.#reply = "speaking";
    if (this.#reply !== before) this.#showStatus();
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
