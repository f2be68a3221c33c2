// A microphone that a test speaks into when it chooses. Chromium's fake device plays its file on
// its own schedule, and through a noise suppressor that takes tones for noise.

if (navigator.mediaDevices) {
  let microphone;

  navigator.mediaDevices.getUserMedia = async () => {
    microphone = new AudioContext().createMediaStreamDestination();
    // A stream with nothing connected delivers nothing, where a microphone delivers silence.
    const silence = new ConstantSourceNode(microphone.context, { offset: 0 });
    silence.connect(microphone);
    silence.start();
    return microphone.stream;
  };

  window.unplugMicrophone = () => microphone.stream.getTracks()[0].dispatchEvent(new Event("ended"));

  window.playIntoMicrophone = (samples, sampleRate) => {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate });
    buffer.copyToChannel(Float32Array.from(samples), 0);
    const source = new AudioBufferSourceNode(microphone.context, { buffer });
    source.connect(microphone);
    source.start();
    return new Promise((resolve) => (source.onended = () => resolve()));
  };
}
