// A test reads the events that reach the page, and the audio that it plays, from `overheard`.

window.overheard = { events: [], samples: [] };

window.RTCPeerConnection = class extends RTCPeerConnection {
  constructor(...options) {
    super(...options);
    overheard.connection = this;
    this.addEventListener("track", ({ streams }) => {
      const context = new AudioContext({ sampleRate: 8000 });
      const tap = context.createScriptProcessor(1024, 1, 1);
      tap.onaudioprocess = ({ inputBuffer }) =>
        overheard.samples.push(...inputBuffer.getChannelData(0));
      overheard.source = context.createMediaStreamSource(streams[0]);
      overheard.source.connect(tap).connect(context.destination);
    });
  }

  createDataChannel(...options) {
    const channel = super.createDataChannel(...options);
    channel.addEventListener("message", ({ data }) => overheard.events.push(JSON.parse(data)));
    channel.addEventListener("close", () => overheard.events.push({ type: "closed" }));
    return channel;
  }
};
