"""The company's side: its own API, and the tools through which the agent reaches it.

The API is a stand-in that keeps its refunds in a file, so that they outlive a restart.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from delphi_agent import ToolContext, ToolError, tool

PLANS = {"acme": {"c-1": "enterprise", "c-2": "team", "c-3": "team", "c-4": "free", "c-5": "free"}}

AGENT = {
    "description": "Analyses a customer's orders.",
    "system-prompt": (
        "You analyse the CSV files in the workspace. Compute every figure with a program, using only "
        "Python's standard library, and draw charts as SVG files."
    ),
    "overridable": ["outputSchema"],
    "tools": {
        **dict.fromkeys(["read", "write", "edit", "ls", "bash", "look_up_customer"], "allow"),
        "refund_order": "ask",
    },
}


class Report(BaseModel):
    revenue_by_region: dict[str, float] = Field(description="Without the duplicate orders")
    top_customer: str
    top_customer_plan: str
    refunded_orders: list[str] = Field(description="Only those whose refund went through")
    chart: str = Field(description="The path of an SVG file in the workspace")


def tools(refunds: Path) -> list[Any]:
    @tool(category="READONLY")
    def look_up_customer(customer: str, context: ToolContext) -> dict[str, str]:
        """A customer's record in the billing system."""
        if plan := PLANS.get(context.tenant, {}).get(customer):
            return {"customer": customer, "plan": plan}
        raise ToolError(f"There is no customer {customer}.")

    @tool
    def refund_order(order: int, context: ToolContext) -> str:
        """Pays an order back. This cannot be undone."""
        with refunds.open("a") as ledger:
            print(context.tenant, order, file=ledger)
        return f"Order {order} was refunded."

    return [look_up_customer, refund_order]
