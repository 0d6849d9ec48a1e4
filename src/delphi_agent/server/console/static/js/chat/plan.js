import { fill, h } from "../dom.js";
import { words } from "../format.js";
import { icon } from "../icons.js";
import { statusMark } from "../widgets.js";

const MARKS = { in_progress: "running", completed: "done", failed: "failed", blocked: "failed" };

export class PlanView {
  element = h("details.card.plan", { hidden: true });
  #plan = null;

  show(plan) {
    if (plan === this.#plan) return;
    this.#plan = plan;
    this.element.hidden = !plan;
    if (!plan) return;
    const done = plan.steps.filter((step) => step.status === "completed").length;
    const current = plan.steps.find((step) => step.status === "in_progress");
    const item = ({ title, status }) =>
      h("li", null, statusMark(MARKS[status] ?? "idle", words(status)), title);
    const summary = h(
      "summary",
      null,
      icon("plan"),
      h("strong", null, "Plan"),
      h("span.subject", null, current?.title ?? plan.task),
      h("span.hint", null, `${done} of ${plan.steps.length}`),
    );
    fill(this.element, summary, h("ol.card-body", null, plan.steps.map(item)));
  }
}
