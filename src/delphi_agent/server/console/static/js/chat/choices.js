// The choice of agent and model. Both stick to a session, so only a change is sent.

import { h } from "../dom.js";

export class Choices {
  #session = {};
  #chosen = {};

  constructor({ models, agents }) {
    this.models = models;
    this.agents = agents;
    const plain = !agents.some((agent) => agent.default) && h("option", { value: "" }, "Default agent");
    this.agentSelect = h(
      "select",
      { "aria-label": "Agent", hidden: !agents.length, onchange: () => this.#chooseAgent() },
      plain,
      agents.map(({ name, description }) => h("option", { value: name, title: description }, name)),
    );
    this.modelSelect = h(
      "select",
      { "aria-label": "Model", onchange: () => this.#chooseModel() },
      models.map(({ name }) => h("option", null, name)),
    );
    this.#render();
  }

  /** The fields to add to a request. */
  get changes() {
    return this.#chosen;
  }

  showSession(session) {
    this.#session = session;
    this.#render();
  }

  #chooseAgent() {
    this.#chosen = { agent: this.agentSelect.value || null };
    this.#render();
  }

  #chooseModel() {
    const { provider, id } = this.models[this.modelSelect.selectedIndex];
    this.#chosen = { ...this.#chosen, provider, modelId: id };
  }

  #render() {
    const wanted = { ...this.#session, ...this.#chosen };
    const agent = this.agents.find((each) => (wanted.agent ? each.name === wanted.agent : each.default));
    const free = !agent || agent.overridable.includes("modelId");
    const { provider, modelId } = free && wanted.modelId ? wanted : (agent ?? {});
    const matches = (model) => model.id === modelId && (!provider || model.provider === provider);
    this.agentSelect.value = agent?.name ?? "";
    // A request can name another agent, but cannot take a session's agent away.
    this.agentSelect.querySelector("[value='']")?.toggleAttribute("disabled", Boolean(this.#session.agent));
    this.modelSelect.selectedIndex = this.models.findIndex(modelId ? matches : (model) => model.default);
    this.modelSelect.disabled = !free;
    this.modelSelect.title = free ? "" : "This agent has a model of its own.";
  }
}
