// Drives the official client, which checks the order and shape of events. Each line of input is one
// runAgent call, and each line of output what the client then holds.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const agents = new Map();
let warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};

for await (const line of createInterface({ input: process.stdin })) {
  const { config, add, parameters, stopAt } = JSON.parse(line);
  if (!agents.has(config.threadId)) agents.set(config.threadId, new HttpAgent(config));
  const agent = agents.get(config.threadId);
  const events = [];
  let error = null;
  warnings = [];
  agent.addMessages(add);
  try {
    await agent.runAgent(parameters, {
      onEvent({ event }) {
        events.push(event);
        if (event.type === stopAt) agent.abortRun();
      },
    });
  } catch (thrown) {
    error = thrown.message;
  }
  const { messages, state, pendingInterrupts } = agent;
  console.log(JSON.stringify({ events, error, warnings, messages, state, interrupts: pendingInterrupts }));
}
