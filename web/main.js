// Where the controls, the call and the views meet.

import { closeDevice, openDevice } from "./audio/microphone.js";
import { Call, createAudioContext } from "./call.js";
import { Camera } from "./camera.js";
import { Controls } from "./view/controls.js";
import { offerExport } from "./view/export.js";
import { Notice } from "./view/notice.js";
import { Settings } from "./view/settings.js";
import { Timeline } from "./view/timeline.js";
import { Transcript } from "./view/transcript.js";

let call = null;
let isAskingForMicrophone = false;
/** The last call ended before the server had some typed text, which is now back in the box. */
let hasTextComeBack = false;

const notice = new Notice(document.querySelector("#notice"));
const transcript = new Transcript(document.querySelector("#transcript"), {
  onUnsent(text) {
    hasTextComeBack = true;
    controls.giveBack(text);
  },
});
const timeline = new Timeline(document.querySelector("#timeline"));
const settings = new Settings(document.querySelector("#settings"), {
  onChange: (changes) => call?.configure(changes),
  onClip(clip) {
    notice.withdraw("bad_clip");
    call?.cloneVoice(clip);
  },
  onBadClip: (cause) => notice.show("bad_clip", cause),
  onMicrophoneChange: () => call?.hasMicrophone && talk(),
  onEnter: () => call || controls.begin(),
});
const controls = new Controls({
  onTalk: talk,
  async onType(text) {
    const joined = call ?? startCall(createAudioContext());
    const itemId = await joined.say(text);
    if (joined.modelLeads) notice.show("hears_only_audio");
    if (itemId) transcript.addTyped(itemId, text);
    return Boolean(itemId);
  },
  onEnd: () => call.end(),
  onCamera: toggleCamera,
  onMute() {
    call.isMuted = !call.isMuted;
    controls.show(call);
  },
});

const camera = new Camera(document.querySelector("#preview"), {
  onFrame: (file) => call?.show(file),
  onChange: (isOn) => controls.showCamera(isOn),
  onLost: () => notice.show("camera_lost"),
});

const listener = {
  onEvent(event) {
    for (const view of [notice, transcript, timeline, settings, controls]) view.take(event);
    if (event.type === "opened" && !event.sees) camera.stop();
  },
  onState(state) {
    const waits = ["starting", "waking", "reconnecting", "restarting"];
    notice.withdraw(...waits);
    if (waits.includes(state)) notice.show(state);
    if (state === "ending" || state === "ended") camera.stop();
    if (state === "ended") {
      call = null;
      hasTextComeBack = false;
      settings.endCall();
      transcript.endCall();
      timeline.stop();
    }
    controls.show(call);
  },
  onEnded(code, message) {
    if (code === "invalid_api_key") {
      const { apiKey, model } = settings.hello;
      // A client secret may be right, but for another agent.
      notice.show(apiKey ? "wrong_key" : "missing_key", apiKey && model && message);
      settings.askFor("api_key");
    } else {
      notice.show(code, message);
    }
    if (code === "model_not_found") settings.askFor("agent");
    if (hasTextComeBack) notice.add("Your unsent message is back in the box.");
  },
  onCaptured: (capturedMs, level) => timeline.addCaptured(capturedMs, level),
  onProgress(responseId, playedMs, level) {
    transcript.follow(responseId, playedMs);
    timeline.addPlayed(level);
  },
  onMicrophoneLost() {
    notice.show("microphone_lost");
    controls.show(call);
  },
};

function startCall(context) {
  if (context) notice.hide();
  call = new Call(context, settings.hello, listener);
  settings.beginCall();
  controls.show(call);
  return call;
}

async function talk() {
  if (!window.isSecureContext) return notice.show("plain_http");
  if (isAskingForMicrophone) return;
  const joined = call;
  const context = joined ? null : createAudioContext();
  // The microphone comes first, so that no session is held while the browser's prompt is up.
  const stream = await askForMicrophone();
  if (!stream || call) context?.close();
  if (!stream) return;
  if (joined && joined !== call) return closeDevice(stream);
  if (call?.state === "open") notice.hide();
  settings.listMicrophones();
  await (call ?? startCall(context)).listenTo(stream);
  controls.show(call);
}

async function askForMicrophone() {
  isAskingForMicrophone = true;
  try {
    return await openDevice(settings.microphoneId);
  } catch (error) {
    const causes = { NotAllowedError: "microphone_denied", NotFoundError: "microphone_missing" };
    notice.show(causes[error.name] ?? "microphone_failed");
    return null;
  } finally {
    isAskingForMicrophone = false;
  }
}

async function toggleCamera() {
  if (camera.isOn) return camera.stop();
  notice.withdraw("camera_denied", "camera_missing", "camera_failed", "camera_lost");
  try {
    await camera.start();
  } catch (error) {
    const causes = { NotAllowedError: "camera_denied", NotFoundError: "camera_missing" };
    notice.show(causes[error.name] ?? "camera_failed");
  }
}

offerExport(document.querySelector("#export"), () => transcript.asHeard());
// Otherwise the server could keep this caller's place for the whole grace period.
window.addEventListener("pagehide", () => call?.end());
if (!window.isSecureContext) notice.show("plain_http");
