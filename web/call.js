// One call: microphone to link to player. It knows nothing of what is on the page.

import { Microphone, closeDevice } from "./audio/microphone.js";
import { Player } from "./audio/player.js";
import { Link } from "./wire/link.js";

const HIGHEST_RATE_HZ = 48000;
const FRAME_ID = "camera";
const MAX_UNANSWERED_FRAMES = 2;
const CANCEL_ID = "cancel-before-typing";

export class Call {
  /** "connecting", "starting", "waking", "open", "reconnecting", "restarting", "ending", "ended". */
  state = "connecting";
  /** Resolves to whether the session opened. */
  opened;
  /** The model hears only audio, and decides for itself when to speak. */
  modelLeads = false;
  /** The model is shown the caller's pictures. */
  sees = false;
  #unansweredFrames = 0;
  #settleOpened;
  /** Resolves once the server keeps what it is sent, which is before it opens if it is waking. */
  #heard;
  #settleHeard;
  #listener;
  #context;
  #link = null;
  #player = null;
  #microphone = null;
  #capturedMs = 0;
  #typedCount = 0;
  #hasOpened = false;

  /** The listener's `onEnded` is told why, when anything but `end` has ended the call. */
  constructor(context, hello, listener) {
    this.#context = context;
    this.#listener = listener;
    this.opened = new Promise((resolve) => (this.#settleOpened = resolve));
    this.#heard = Promise.race([this.opened, new Promise((done) => (this.#settleHeard = done))]);
    this.#open(hello).catch((error) => this.#endWith("audio_failed", error.message));
  }

  get hasMicrophone() {
    return this.#microphone?.isLive ?? false;
  }

  get isMuted() {
    return this.#microphone?.isMuted ?? false;
  }

  set isMuted(isMuted) {
    this.#microphone.isMuted = isMuted;
  }

  /** Takes over the stream, in place of any other, and stops it when the call ends. */
  async listenTo(stream) {
    await this.#heard;
    if (this.#isOver) return closeDevice(stream);
    this.#microphone ??= new Microphone(this.#context, {
      onFrame: (audio, level, lengthMs) => {
        this.#link.send({ type: "append_audio", audio });
        this.#listener.onCaptured((this.#capturedMs += lengthMs), level);
      },
      onLost: () => this.#listener.onMicrophoneLost(),
    });
    this.#microphone.use(stream);
  }

  /** Resolves to the id that the text's item will have, or to null if it cannot be sent. */
  async say(text) {
    await this.opened;
    if (this.#isOver || this.modelLeads) return null;
    const id = `typed_${++this.#typedCount}`;
    // Always, since a response may have started that has not reached us yet.
    this.#link.send({ type: "cancel_response", id: CANCEL_ID });
    this.#link.send({ type: "add_item", role: "user", text, id, item_id: id });
    this.#link.send({ type: "respond" });
    return id;
  }

  /** A frame is left out while the line is down or slow, so that it cannot hold up the speech. */
  show(file) {
    if (this.state !== "open" || this.#unansweredFrames >= MAX_UNANSWERED_FRAMES) return;
    this.#unansweredFrames++;
    this.#link.send({ type: "add_item", role: "user", images: [{ data: file }], id: FRAME_ID });
  }

  async configure(changes) {
    if (this.#link || (await this.opened)) this.#link.send({ type: "configure", changes });
  }

  async cloneVoice(clip) {
    if (this.#link || (await this.opened)) this.#link.send({ type: "clone_voice", ...clip });
  }

  end() {
    if (this.state === "ended") return;
    this.#link?.close();
    this.#microphone?.release();
    this.#context?.close();
    this.#settleOpened(false);
    this.#enter("ended");
  }

  get #isOver() {
    return this.state === "ending" || this.state === "ended";
  }

  async #open({ settings, apiKey, model }) {
    const context = this.#context;
    if (context) await Promise.all([Microphone.load(context), Player.load(context)]);
    if (this.state === "ended") return;
    if (context) {
      const format = { encoding: "pcm16", rate_hz: context.sampleRate };
      settings = { ...settings, input_format: format, output_format: format };
      this.#player = new Player(context, {
        onProgress: this.#listener.onProgress,
        onPlayed: (id, ms) => this.#link.send({ type: "played", response_id: id, played_ms: ms }),
      });
    } else {
      settings = { ...settings, speak: false };
    }
    this.#link = new Link({ settings, apiKey, model }, {
      onEvent: (event) => this.#take(event),
      onState: (state) => this.#enter(state),
      onFailure: (code, message) => this.#endWith(code, message),
    });
  }

  #take(event) {
    if (event.type === "rejected" && event.command_id === CANCEL_ID) return;
    const isFrame = event.type === "item_added" && event.item.images.length > 0;
    if (isFrame || event.command_id === FRAME_ID) this.#unansweredFrames--;
    if (isFrame) return;
    if (event.type === "opened") {
      this.sees = event.sees;
      this.#unansweredFrames = 0;
      this.modelLeads = event.model_leads;
      if (this.#hasOpened) this.#capturedMs = 0; // a restored session counts its input afresh
      this.#hasOpened = true;
      this.#settleOpened(true);
    }
    this.#player?.take(event);
    this.#listener.onEvent(event);
    if (event.type === "ended") this.#hearOut(event.reason);
  }

  /** The agent has ended the call, but some of its goodbye may still be in the player. */
  async #hearOut(reason) {
    this.#link.close();
    this.#microphone?.release();
    this.#enter("ending");
    await this.#player?.playOut();
    this.#endWith(reason);
  }

  #enter(state) {
    if (state === this.state) return;
    this.state = state;
    if (state === "waking") this.#settleHeard();
    this.#listener.onState(state);
  }

  #endWith(code, message) {
    if (this.state === "ended") return;
    this.end();
    this.#listener.onEnded(code, message);
  }
}

/**
 * Call it straight from a click or a key, or the browser may refuse to play. Null over plain HTTP,
 * which has no worklets; such a call is in writing.
 */
export function createAudioContext() {
  if (!window.AudioWorkletNode || !window.isSecureContext) return null;
  // At the device's own rate the browser has nothing to resample.
  const context = new AudioContext();
  if (context.sampleRate <= HIGHEST_RATE_HZ) return context;
  context.close();
  return new AudioContext({ sampleRate: HIGHEST_RATE_HZ });
}
