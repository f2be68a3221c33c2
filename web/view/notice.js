// What has gone wrong, and what to do about it.

const NOTICES = {
  microphone_denied: [
    "The microphone is blocked",
    "Allow it for this site (the icon beside the address) and start again.",
  ],
  microphone_missing: ["No microphone was found", "Plug one in and start again."],
  microphone_failed: [
    "The microphone would not start",
    "Another program may be using it. Close that, or choose another microphone in the settings.",
  ],
  microphone_lost: [
    "The microphone was disconnected",
    "The call is still open. Press Start talking to use another.",
  ],
  camera_denied: ["The camera is blocked", "Allow it for this site (the icon beside the address)."],
  camera_missing: ["No camera was found", "Plug one in and press Camera again."],
  camera_failed: ["The camera would not start", "Another program may be using it."],
  camera_lost: ["The camera was disconnected", "The call is still open."],
  plain_http: [
    "Voice needs HTTPS or localhost",
    "Browsers keep the microphone from pages sent over plain HTTP. Put the server behind HTTPS, " +
      "or forward its port with ssh -L and open it as localhost.",
  ],
  audio_failed: ["Audio would not start", "Reload the page and try again."],
  server_full: ["The server is full", "Every line is in use. Try again when a call has ended."],
  server_draining: [
    "The server is shutting down",
    "It takes no new calls. Try again in a moment.",
  ],
  server_asleep: ["The server is asleep", "It takes no calls until whoever runs it wakes it."],
  waking: ["The server is waking up", "You can begin. It will answer as soon as its models are ready."],
  missing_key: ["This server needs an API key", "Enter it in the settings and start again."],
  model_not_found: ["This server has no such agent", "Check its name in the settings, or clear it."],
  wrong_key: ["The API key is wrong", "Check it in the settings and start again."],
  starting: [
    "The server is still starting",
    "It is loading its models. The call will begin as soon as they are ready.",
  ],
  not_started: [
    "The server has not been started",
    "The service that mounts it must run its lifespan. Its log says how.",
  ],
  origin_not_allowed: [
    "The server does not take calls from this address",
    "Open it as localhost, or add this page's origin to server.allowed_origins.",
  ],
  unreachable: ["The server cannot be reached", "Check your network, and that it is running."],
  no_websocket: [
    "The server is up, but calls do not reach it",
    "A proxy in between may not be passing WebSockets on.",
  ],
  reconnecting: [
    "Connection lost, reconnecting",
    "What you say now may be lost, so wait until the line is back.",
  ],
  restarting: [
    "Waiting for the server to restart",
    "It cannot hear you now. The call goes on by itself if the server is back in time.",
  ],
  restart_unfinished: ["The server did not finish restarting", "Start a new call when it is back."],
  restored: [
    "The call is back",
    "The agent has the conversation so far. Say again whatever was not answered.",
  ],
  restarted: [
    "The call is back",
    "The model has started afresh, and does not remember what was said.",
  ],
  connection_lost: [
    "The connection was lost",
    "It did not come back in time to resume the call. Check your network and start a new one.",
  ],
  session_expired: [
    "The call could not be resumed",
    "The server no longer has this conversation. Start a new one.",
  ],
  invalid_snapshot: ["The call could not be moved to this server", "Start a new one."],
  shut_down: ["The server has shut down", "Start a new call when it is back."],
  closed: ["The server ended the call", "Start a new one to go on."],
  hung_up: ["The agent hung up", "You can start a new call."],
  transferred: ["The agent passed the call on", "Only a phone call can follow, so this one has ended."],
  hears_only_audio: [
    "This model cannot read",
    "It hears only audio, so your message was not sent. Press Start talking.",
  ],
  lagging: [
    "The model is slower than real time",
    "It is missing some of what you say, and may break up. It needs a faster machine or fewer calls.",
  ],
  bad_clip: ["That file cannot give a voice", "The voice is as it was."],
  rejected: ["The server refused a request", ""],
};
const OUTAGES = new Set(["reconnecting", "restarting"]);
const PASSING = new Set([...OUTAGES, "starting", "waking", "restored", "restarted", "lagging"]);
const EXPECTED = new Set(["hung_up", "transferred"]);
const VOICELESS = new Set(["microphone_denied", "microphone_missing", "microphone_lost", "plain_http"]);
const LAG_OVER_MS = 8000; // while it lasts, the server reports it every 5 s
// The server's own words would add nothing to these.
const SELF_EXPLAINED = new Set([
  "origin_not_allowed",
  "server_asleep",
  "server_draining",
  "server_full",
  "session_expired",
  "shut_down",
]);

export class Notice {
  #root;
  #code = null;
  #lagTimer = null;
  #modelReads = true;

  constructor(root) {
    this.#root = root;
    root.querySelector("button").onclick = () => {
      this.hide();
      document.querySelector("#transcript").focus();
    };
  }

  take(event) {
    if (event.type === "opened") this.#modelReads = !event.model_leads;
    if (event.type === "restored") this.show(this.#modelReads ? "restored" : "restarted");
    if (event.type === "response_started") this.withdraw("restored");
    if (event.type === "rejected") this.show("rejected", event.message);
    if (event.type !== "lagging") return;
    // Once for each spell, so that it can be dismissed.
    if (this.#lagTimer === null) this.show("lagging");
    clearTimeout(this.#lagTimer);
    this.#lagTimer = setTimeout(() => {
      this.#lagTimer = null;
      this.withdraw("lagging");
    }, LAG_OVER_MS);
  }

  show(code, detail) {
    const [title, advice] = NOTICES[code] ?? NOTICES.rejected;
    const cause = detail && !SELF_EXPLAINED.has(code) ? `Cause: ${detail}` : "";
    this.#code = code;
    this.#root.hidden = false;
    this.#root.classList.toggle("passing", PASSING.has(code));
    this.#root.classList.toggle("expected", EXPECTED.has(code));
    this.#root.querySelector("strong").textContent = title;
    this.#root.querySelector("p").textContent = advice;
    if (this.#modelReads && VOICELESS.has(code)) this.add("You can still type.");
    if (this.#modelReads && OUTAGES.has(code)) this.add("What you type is kept.");
    if (cause) this.add(cause);
  }

  add(sentence) {
    const paragraph = this.#root.querySelector("p");
    const before = paragraph.textContent.replace(/[^.?!]$/, "$&.");
    paragraph.textContent = `${before} ${sentence}`.trim();
  }

  hide() {
    this.#code = null;
    this.#root.hidden = true;
  }

  /** Hide the notice if it is one of these. */
  withdraw(...codes) {
    if (codes.includes(this.#code)) this.hide();
  }
}
