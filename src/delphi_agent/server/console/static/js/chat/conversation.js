// Keeps a view in step with one session: it reads what is stored, follows the active run, and reads again.
// Sending is apart from reading, so a reload, a queued run and a fresh prompt all take this one way.

import { ApiError, get, sessionPath } from "../api.js";
import { backOff, runEvents } from "../events.js";

export class Conversation {
  #syncing = false;
  #stale = false;
  // Counted, so that a slow answer cannot undo a newer one.
  #sessionReads = 0;
  #requestReads = 0;

  /** `view` hears onSession, onEvent, onRequests, onIdle, onOnline and onError. */
  constructor(id, history, view, signal) {
    Object.assign(this, { id, history, view, signal });
  }

  /** Call it whenever the session may have changed. Entries and events are applied by one loop, in order. */
  async sync() {
    this.#stale = true;
    if (this.#syncing) return;
    this.#syncing = true;
    for (let failures = 0; this.#stale && !this.signal.aborted;) {
      try {
        this.#stale = false;
        await this.#step();
        failures = 0;
      } catch (error) {
        if (error instanceof ApiError && error.temporary) {
          this.#stale = true;
          this.view.onOnline(false);
          await backOff(failures++);
        } else if (!this.signal.aborted) {
          this.view.onError(error);
        }
      }
    }
    this.#syncing = false;
  }

  async readSession() {
    const turn = ++this.#sessionReads;
    const session = await get(sessionPath(this.id), {}, this.signal);
    if (turn === this.#sessionReads) this.view.onSession(session);
    return session;
  }

  /** The stored run is asked, since a replayed `input_required` may have been answered since. */
  async readRequests(runId) {
    const turn = ++this.#requestReads;
    const { pendingInputs } = await this.#run(runId);
    if (turn === this.#requestReads) this.view.onRequests(pendingInputs);
  }

  async #step() {
    const session = await this.readSession();
    const last = await this.history.catchUp();
    this.view.onOnline(true);
    if (session.activeRunId) {
      await this.#follow(session.activeRunId);
      this.#stale = true;
    } else if (session.queuedRunIds.length) {
      await backOff(2); // the next run has not been taken up yet
      this.#stale = true;
    } else {
      this.history.transcript.settle();
      this.view.onIdle(await this.#ending(last?.runId));
    }
  }

  async #follow(runId) {
    const { transcript } = this.history;
    for await (const event of runEvents(runId, this.signal, (online) => this.view.onOnline(online))) {
      const { name, data } = event;
      const newPrompt =
        data.role === "user" && data.entryId && !event.subagentId && !transcript.has(data.entryId);
      transcript.apply(event);
      this.view.onEvent(event);
      // For what was missed, or for the prompt's images.
      if (name === "resync" || newPrompt) await this.history.catchUp();
      if (name === "input_required") await this.readRequests(runId);
      if (name === "run_failed") transcript.showEnding(runId, data);
    }
  }

  /** The run of the last entry may have failed with nobody watching. */
  async #ending(runId) {
    try {
      const run = runId && (await this.#run(runId));
      if (run) this.history.transcript.showEnding(run.id, run);
      return run;
    } catch (error) {
      if (error.status !== 404) throw error; // a fork outlives the runs that it copied
    }
  }

  #run(runId) {
    return get(`api/runs/${runId}`, {}, this.signal);
  }
}
