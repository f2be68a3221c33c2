// The queue of audio that waits to be played, and the playhead. It has no clock but `render`.

// An empty buffer waits for this much audio, or this long, so that one late packet is one gap
// and not a stutter. A reply's first packet is usually larger, and plays at once.
const REFILL_MS = 60;

export class JitterBuffer {
  isPaused = false;
  #rateHz;
  #chunks = [];
  #offset = 0;
  #queuedSamples = 0;
  #waitedSamples = 0;
  #isFlowing = false;
  #responseId = null;
  #playedSamples = 0;

  constructor(rateHz) {
    this.#rateHz = rateHz;
  }

  get isEmpty() {
    return this.#queuedSamples === 0;
  }

  /** The response whose audio was played last, and how much of it has been. */
  get playhead() {
    // Rounded up, or a reply that has been played to its end would seem to be just short of it.
    const playedMs = Math.ceil((1000 * this.#playedSamples) / this.#rateHz);
    return { responseId: this.#responseId, playedMs };
  }

  push(responseId, pcm) {
    if (pcm.length === 0) return;
    this.#chunks.push({ responseId, pcm });
    this.#queuedSamples += pcm.length;
  }

  clear() {
    this.#chunks = [];
    this.#offset = this.#queuedSamples = this.#waitedSamples = 0;
    this.isPaused = this.#isFlowing = false;
  }

  /** Fills the start of `output`, and returns with how many samples. */
  render(output) {
    if (this.isPaused || this.isEmpty) return 0;
    if (!this.#isFlowing) {
      this.#waitedSamples += output.length;
      const refillSamples = (this.#rateHz * REFILL_MS) / 1000;
      if (Math.max(this.#queuedSamples, this.#waitedSamples) < refillSamples) return 0;
      this.#waitedSamples = 0;
    }
    const count = Math.min(output.length, this.#queuedSamples);
    for (let at = 0; at < count; at++) output[at] = this.#nextSample();
    this.#queuedSamples -= count;
    this.#isFlowing = !this.isEmpty;
    return count;
  }

  #nextSample() {
    const { responseId, pcm } = this.#chunks[0];
    if (responseId !== this.#responseId) {
      this.#responseId = responseId;
      this.#playedSamples = 0;
    }
    this.#playedSamples++;
    const sample = pcm[this.#offset++] / 32768;
    if (this.#offset === pcm.length) {
      this.#chunks.shift();
      this.#offset = 0;
    }
    return sample;
  }
}
