"""The script for --offline. It knows the steps, and takes every figure from a tool's result."""

import json
from pathlib import Path

from delphi_agent import ModelError, call, say
from delphi_agent.llm.messages import ToolResult
from delphi_agent.llm.scripted import Step
from samples.common import script
from samples.data_assistant.company import Report

PROMPT = "Chart the revenue by region in orders.csv, look up the top customer, and refund duplicate orders."


def _text(result: ToolResult) -> str:
    if result.is_error:
        raise ModelError(f"The script cannot go on, because {result.tool_name} failed: {result.text}")
    return result.text


def _ask_the_company(results: list[ToolResult]) -> Step:
    found = json.loads(_text(results[1]))
    first = say(f"Orders that repeat an earlier one: {found['duplicates']}.")
    refunds = (call("refund_order", order=order) for order in found["duplicates"])
    return sum(refunds, first + call("look_up_customer", customer=found["top"]))


def _report(results: list[ToolResult]) -> str:
    found, customer = json.loads(results[1].text), json.loads(_text(results[2]))
    refunds = zip(found["duplicates"], results[3:], strict=True)
    return Report(
        revenue_by_region=found["revenue"],
        top_customer=customer["customer"],
        top_customer_plan=customer["plan"],
        refunded_orders=[str(order) for order, result in refunds if not result.is_error],
        chart="revenue.svg",
    ).model_dump_json()


_PROGRAM = Path(__file__).with_name("analyse.py").read_text()
OFFLINE = script(
    {
        PROMPT: [
            call("write", path="analyse.py", content=_PROGRAM),
            call("bash", command="python3 analyse.py"),
            _ask_the_company,
            _report,
        ]
    }
)
