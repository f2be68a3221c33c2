// What it takes to carry a call on at a server that does not hold its session.

// These are about sound that only the lost session had. Half a turn would be worse than none.
const FLEETING = new Set(["append_audio", "played"]);

export class RestorePoint {
  snapshot = new Uint8Array();
  /** The commands that have been sent, and are not in the snapshot. */
  #since = [];
  #unendedIds = new Set();

  noteSent(command) {
    if (!FLEETING.has(command.type) && !command.images) this.#since.push(command);
  }

  noteReceived(message) {
    if (message.type === "response_started") this.#unendedIds.add(message.response_id);
    if (message.type === "response_ended") this.#unendedIds.delete(message.response_id);
    if (message.type !== "snapshot") return;
    const snapshot = new Uint8Array(message.keep + message.tail.length);
    snapshot.set(this.snapshot.subarray(0, message.keep));
    snapshot.set(message.tail, message.keep);
    this.snapshot = snapshot;
    this.#since = this.#since.filter(({ seq }) => seq > message.ack);
  }

  /** What to send first in a restored session. */
  takeCommands() {
    return this.#since.splice(0);
  }

  /** The ends of responses that the lost session still owed. They cannot say what was heard. */
  takeEndings() {
    const ending = { type: "response_ended", status: "failed", reason: "the server was lost" };
    const endings = [...this.#unendedIds].map((id) => ({ ...ending, response_id: id }));
    this.#unendedIds.clear();
    return endings;
  }
}
