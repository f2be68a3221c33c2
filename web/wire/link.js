// One call by the native protocol, over as many sockets and servers as it takes.

import { decode, encode } from "./msgpack.js";
import { RestorePoint } from "./restore-point.js";

const FINAL_CLOSE_CODES = new Set([1000, 1001, 1008, 1009, 1011, 1013]);
const CLOSED_TO_RESTART = 1012;
const PASSING_REFUSALS = new Set(["server_draining", "server_full"]);
const CLOSE_TO_RESUME = 4000; // not a final code, so the server keeps the session
const ACK_EVERY = 50; // the server's rule, and ours
// A dead network closes nothing, so an answer that is this late counts as a dropped connection.
const ANSWER_TIMEOUT_MS = 5000;
const FIRST_RETRY_MS = 100;
const SLOWEST_RETRY_MS = 1000;
const LOADING = "the stages are starting"; // the reason that /health gives
const MAX_LOADING_MS = 15 * 60_000;

/**
 * Calls `onEvent` once for each of the server's events, in order, and for each `welcome`.
 * Calls `onState` with "starting", "waking", "open", "reconnecting" or, once the session is known
 * to be gone, "restarting". Calls `onFailure` with a code and a message if the call ends without
 * `close`.
 */
export class Link {
  #hello;
  #listener;
  #socket = null;
  #isWelcomed = false;
  #isClosed = false;
  #hasSeenHealthy = false;
  #welcome = null;
  #restorePoint = new RestorePoint();
  /** The code to fail with if the grace period runs out. */
  #outage = null;
  #isRestarting = false;
  #isWaking = false;
  #loadingSinceMs = null;
  #unconfirmed = [];
  #sentSeq = 0;
  #receivedSeq = 0;
  #ackedSeq = 0;
  #turn = 0;
  #epoch = 0;
  #retryMs = FIRST_RETRY_MS;
  #retryTimer = null;
  #answerTimer = null;
  #graceTimer = null;

  constructor({ settings, apiKey, model }, listener) {
    const given = { settings, api_key: apiKey || undefined, model: model || undefined };
    this.#hello = { type: "hello", ...given, wants_snapshots: true };
    this.#listener = listener;
    this.#connect();
  }

  /** While the connection is down, commands wait here. Speech does not wait for a new session. */
  send(command) {
    if (this.#isClosed || (this.#isRestarting && command.type === "append_audio")) return;
    const seq = ++this.#sentSeq;
    const frame = this.#stamp({ ...command, seq });
    this.#unconfirmed.push({ seq, frame });
    this.#restorePoint.noteSent({ ...command, seq });
    if (!this.#isWelcomed) return;
    this.#socket.send(frame);
    if (this.#unconfirmed.length >= ACK_EVERY) this.#expectAnswer();
  }

  close() {
    this.#isClosed = true;
    clearTimeout(this.#retryTimer);
    clearTimeout(this.#graceTimer);
    this.#leaveSocket(1000);
  }

  #stamp(message) {
    this.#ackedSeq = this.#receivedSeq;
    return encode({ ...message, ack: this.#receivedSeq, turn: this.#turn, epoch: this.#epoch });
  }

  #connect() {
    const url = new URL("v1/duplex", document.baseURI);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(url));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      const { snapshot } = this.#restorePoint;
      socket.send(this.#stamp({ ...this.#hello, token: this.#welcome?.token, snapshot }));
    };
    socket.onmessage = ({ data }) => this.#receive(decode(new Uint8Array(data)));
    socket.onclose = ({ code, reason }) => {
      if (FINAL_CLOSE_CODES.has(code)) this.#fail("closed", reason);
      else this.#recover(code === CLOSED_TO_RESTART ? "shut_down" : null);
    };
    this.#expectAnswer();
  }

  #receive(message) {
    this.#stopExpecting();
    const firstKept = this.#unconfirmed.findIndex(({ seq }) => seq > message.ack);
    this.#unconfirmed.splice(0, firstKept < 0 ? Infinity : firstKept);
    if (message.type === "welcome") {
      this.#resume(message);
    } else if (message.code === "server_asleep") {
      // Behind a balancer, another server may carry the call on.
      if (this.#restorePoint.snapshot?.length) this.#recover(message.code);
      else this.#fail(message.code);
    } else if (!this.#isWelcomed || (this.#isWaking && message.type === "rejected")) {
      if (this.#welcome && PASSING_REFUSALS.has(message.code)) this.#recover(message.code);
      else this.#fail(message.code, message.message);
    } else if (message.type === "waking") {
      this.#isWaking = true;
      this.#listener.onState("waking");
    } else if (message.type === "snapshot") {
      this.#restorePoint.noteReceived(message);
    } else if (message.seq > this.#receivedSeq) {
      // Only events move the epoch: a welcome can be ahead of a `cleared` yet to be replayed.
      this.#receivedSeq = message.seq;
      this.#turn = Math.max(this.#turn, message.turn);
      this.#epoch = Math.max(this.#epoch, message.epoch);
      const isAckDue = message.seq - this.#ackedSeq >= ACK_EVERY;
      if (isAckDue) this.#socket.send(this.#stamp({ type: "ack" }));
      this.#restorePoint.noteReceived(message);
      this.#listener.onEvent(message);
      if (this.#isWaking) this.#listener.onState("open");
      this.#isWaking = false;
    }
  }

  #resume(welcome) {
    clearTimeout(this.#graceTimer);
    this.#graceTimer = this.#outage = this.#loadingSinceMs = null;
    this.#isRestarting = false;
    this.#retryMs = FIRST_RETRY_MS;
    this.#welcome = welcome;
    if (welcome.restored) this.#startOver();
    this.#isWelcomed = true;
    for (const { frame } of this.#unconfirmed) this.#socket.send(frame);
    this.#listener.onEvent(welcome);
    this.#listener.onState("open");
  }

  #startOver() {
    this.#unconfirmed = [];
    this.#sentSeq = this.#receivedSeq = this.#ackedSeq = 0;
    for (const command of this.#restorePoint.takeCommands()) this.send(command);
    for (const ending of this.#restorePoint.takeEndings()) this.#listener.onEvent(ending);
  }

  async #recover(cause = null) {
    this.#leaveSocket(CLOSE_TO_RESUME);
    if (this.#welcome) {
      this.#waitThrough(cause);
      this.#lookForLoading();
    } else {
      // A browser hides why a handshake failed, so ask over HTTP.
      const { status: health } = await fetchHealth();
      if (this.#isClosed) return;
      if (health === "unavailable") this.#listener.onState("starting");
      else if (health === "not_started") return this.#fail("not_started");
      else if (health !== "ok") return this.#fail("unreachable");
      // Once may mean that the server became ready between the two requests.
      else if (this.#hasSeenHealthy) return this.#fail("no_websocket");
      this.#hasSeenHealthy = health === "ok";
    }
    this.#retryTimer = setTimeout(() => this.#connect(), this.#retryMs);
    this.#retryMs = Math.min(2 * this.#retryMs, SLOWEST_RETRY_MS);
  }

  #waitThrough(cause, atLeastMs = 0) {
    const graceMs = Math.max(atLeastMs, this.#welcome.resume_grace_s * 1000);
    this.#outage = cause ?? this.#outage ?? "connection_lost";
    this.#isRestarting ||= ["shut_down", "restart_unfinished", "server_asleep"].includes(cause);
    this.#graceTimer ??= setTimeout(() => this.#fail(this.#outage), graceMs);
    this.#listener.onState(this.#isRestarting ? "restarting" : "reconnecting");
  }

  /** The grace period begins afresh each time that the server is seen to be loading its models. */
  async #lookForLoading() {
    const { reason } = await fetchHealth();
    if (reason !== LOADING || this.#isClosed || this.#isWelcomed) return;
    this.#loadingSinceMs ??= performance.now();
    if (performance.now() - this.#loadingSinceMs > MAX_LOADING_MS) return;
    clearTimeout(this.#graceTimer);
    this.#graceTimer = null;
    this.#waitThrough("restart_unfinished", 2 * SLOWEST_RETRY_MS);
  }

  #expectAnswer() {
    this.#answerTimer ??= setTimeout(() => this.#recover(), ANSWER_TIMEOUT_MS);
  }

  #stopExpecting() {
    clearTimeout(this.#answerTimer);
    this.#answerTimer = null;
  }

  #leaveSocket(code) {
    this.#stopExpecting();
    this.#isWelcomed = false;
    if (!this.#socket) return;
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close(code);
    this.#socket = null;
  }

  #fail(code, message) {
    this.close();
    this.#listener.onFailure(code, message);
  }
}

async function fetchHealth() {
  try {
    const signal = AbortSignal.timeout(ANSWER_TIMEOUT_MS);
    const response = await fetch("health", { cache: "no-store", signal });
    return { ...(await response.json()) };
  } catch {
    return {};
  }
}
