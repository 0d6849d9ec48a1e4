// Reads a run's events. EventSource cannot send identity headers, so this reads the stream with fetch.

import { ApiError, request } from "./api.js";

const SILENCE_MS = 40_000; // the server sends at least a comment every 15 s

/** Yields each event of a run once, reconnecting from the cursor. `onOnline` hears whether it is connected. */
export async function* runEvents(runId, signal, onOnline) {
  let lastEventId = null;
  for (let failures = 0; ; failures++) {
    try {
      const response = await request("api/chat/events", { query: { runId, lastEventId }, signal });
      onOnline(true);
      if (response.status === 204) return;
      for await (const event of parse(response.body.pipeThrough(new TextDecoderStream()).getReader())) {
        signal.throwIfAborted();
        failures = 0;
        lastEventId = event.eventId ?? lastEventId;
        yield event;
        if (["run_completed", "run_failed", "ack"].includes(event.name)) return;
      }
    } catch (error) {
      if (!(error instanceof ApiError && error.temporary)) throw error;
    }
    signal.throwIfAborted();
    onOnline(false);
    await backOff(failures);
  }
}

export function backOff(failures) {
  return new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures, 5000)));
}

/** Ends when the connection closes, breaks or falls silent. */
async function* parse(reader) {
  let unfinished = "";
  while (true) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    clearTimeout(watchdog);
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
}
