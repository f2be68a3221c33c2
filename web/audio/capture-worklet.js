// On the audio thread: cuts the microphone's signal into frames of 16-bit samples.

class Capture extends AudioWorkletProcessor {
  #frame;
  #filled = 0;
  #energy = 0;

  constructor({ processorOptions: { frameMs } }) {
    super();
    this.#frame = new Int16Array(Math.round((sampleRate * frameMs) / 1000));
  }

  process([[channel]], [[output]]) {
    // With no source there is no channel. Silence goes out then, so that the server's clock runs.
    for (const sample of channel ?? output) {
      this.#frame[this.#filled++] = Math.max(-32768, Math.min(32767, Math.round(sample * 32768)));
      this.#energy += sample * sample;
      if (this.#filled === this.#frame.length) {
        this.port.postMessage({ pcm: this.#frame, level: Math.sqrt(this.#energy / this.#filled) });
        this.#filled = this.#energy = 0;
      }
    }
    return true;
  }
}

registerProcessor("capture", Capture);
