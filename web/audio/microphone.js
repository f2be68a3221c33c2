// The microphone as an unbroken run of frames, through mutes and changes of device.

const FRAME_MS = 20;

/** Rejects with the browser's `DOMException`. A device that has gone falls back to the default. */
export async function openDevice(deviceId) {
  // Without echo cancellation the agent would hear itself from the loudspeaker.
  const audio = { echoCancellation: true, noiseSuppression: true, channelCount: 1 };
  if (deviceId) audio.deviceId = { exact: deviceId };
  try {
    return await navigator.mediaDevices.getUserMedia({ audio });
  } catch (error) {
    if (deviceId && ["OverconstrainedError", "NotFoundError"].includes(error.name)) {
      return openDevice("");
    }
    throw error;
  }
}

export function closeDevice(stream) {
  for (const track of stream.getTracks()) track.stop();
}

export class Microphone {
  static load(context) {
    return context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
  }

  #node;
  #onLost;
  #source = null;
  #isMuted = false;

  constructor(context, { onFrame, onLost }) {
    this.#onLost = onLost;
    this.#node = new AudioWorkletNode(context, "capture", {
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { frameMs: FRAME_MS },
    });
    this.#node.port.onmessage = ({ data: { pcm, level } }) =>
      onFrame(new Uint8Array(pcm.buffer), level, (1000 * pcm.length) / context.sampleRate);
    // Its output is silent, but some browsers run only the nodes that lead to the destination.
    this.#node.connect(context.destination);
  }

  get isLive() {
    return this.#source !== null;
  }

  get isMuted() {
    return this.#isMuted;
  }

  /** A disabled track gives silence, so a turn in progress still ends. */
  set isMuted(isMuted) {
    this.#isMuted = isMuted;
    for (const track of this.#source?.mediaStream.getTracks() ?? []) track.enabled = !isMuted;
  }

  use(stream) {
    this.release();
    this.#source = this.#node.context.createMediaStreamSource(stream);
    this.isMuted = this.#isMuted;
    this.#source.connect(this.#node);
    stream.getAudioTracks()[0].onended = () => {
      this.release();
      this.#onLost();
    };
  }

  release() {
    if (!this.#source) return;
    this.#source.disconnect();
    closeDevice(this.#source.mediaStream);
    this.#source = null;
  }
}
