// An audio file as the clip that a voice is cloned from. The browser does the decoding.

const RATE_HZ = 24000;
// Half of what the server takes, since the microphone's audio waits behind it on a slow line.
const LONGEST_S = 15;
const LARGEST_MB = 30; // all of the file is decoded, into memory

/** The fields of a `clone_voice`. Throws an `Error` whose message is for the user. */
export async function readClip(file) {
  if (file.size > LARGEST_MB * 1e6) throw new Error(`the file is over ${LARGEST_MB} MB`);
  let sound;
  try {
    sound = await new OfflineAudioContext(1, 1, RATE_HZ).decodeAudioData(await file.arrayBuffer());
  } catch {
    throw new Error("this browser cannot read the file as audio");
  }
  const mixer = new OfflineAudioContext(1, Math.min(sound.length, LONGEST_S * RATE_HZ), RATE_HZ);
  const source = new AudioBufferSourceNode(mixer, { buffer: sound });
  source.connect(mixer.destination);
  source.start();
  const mono = (await mixer.startRendering()).getChannelData(0);
  const pcm = Int16Array.from(mono, (x) => Math.max(-32768, Math.min(32767, Math.round(x * 32768))));
  return { audio: new Uint8Array(pcm.buffer) };
}
