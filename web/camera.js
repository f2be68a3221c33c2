// The camera as a preview, and as one JPEG a second.

import { closeDevice } from "./audio/microphone.js";

const FRAME_MS = 1000;
const LONGEST_SIDE = 1024; // models shrink a larger picture anyway
const QUALITY = 0.75;

export class Camera {
  #video;
  #listener;
  #canvas = document.createElement("canvas");
  #stream = null;
  #timer = null;
  /** Rises at each start and stop, so that whatever was begun before can tell that it is stale. */
  #run = 0;
  #isAsking = false;

  /** The listener has `onFrame` for the bytes of each JPEG, `onChange` and `onLost`. */
  constructor(video, listener) {
    this.#video = video;
    this.#listener = listener;
  }

  get isOn() {
    return this.#stream !== null;
  }

  /** Rejects with the browser's `DOMException`. */
  async start() {
    if (this.#isAsking || this.isOn) return;
    const run = ++this.#run;
    this.#isAsking = true;
    const stream = await navigator.mediaDevices
      .getUserMedia({ video: { width: { ideal: 1280 }, height: { ideal: 720 } } })
      .finally(() => (this.#isAsking = false));
    if (run !== this.#run) return closeDevice(stream);
    stream.getVideoTracks()[0].onended = () => {
      this.stop();
      this.#listener.onLost();
    };
    this.#timer = setInterval(() => this.#capture(run), FRAME_MS);
    this.#show(stream);
  }

  stop() {
    this.#run++;
    clearInterval(this.#timer);
    if (this.#stream) closeDevice(this.#stream);
    this.#show(null);
  }

  #show(stream) {
    this.#video.srcObject = this.#stream = stream;
    this.#video.hidden = !stream;
    this.#listener.onChange(this.isOn);
  }

  #capture(run) {
    const { videoWidth: width, videoHeight: height } = this.#video;
    if (!width) return;
    const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
    const size = { width: Math.round(width * scale), height: Math.round(height * scale) };
    const canvas = Object.assign(this.#canvas, size);
    canvas.getContext("2d").drawImage(this.#video, 0, 0, size.width, size.height);
    const deliver = async (blob) => {
      const file = blob && new Uint8Array(await blob.arrayBuffer());
      if (file && run === this.#run) this.#listener.onFrame(file);
    };
    canvas.toBlob(deliver, "image/jpeg", QUALITY);
  }
}
