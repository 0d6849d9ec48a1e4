"""A whole product: upload a CSV, analyse it, call the company's API, ask first, and return a typed report."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn

from delphi_agent import Delphi, PendingInput, create_app, load_settings
from samples.common import parser, runtime, show, start
from samples.data_assistant import company
from samples.data_assistant.offline import OFFLINE, PROMPT

PI = {"agents": {"analyst": company.AGENT}, "defaults": {"agent": "analyst"}}


async def assist(delphi: Delphi, args: Namespace) -> None:
    """The same code drives the embedded runtime and a server."""

    def approve(request: PendingInput) -> bool:
        print(f"Allow {request.tool_name} {request.args}? [y/N] ", end="", flush=True)
        try:
            answer = "y" if args.yes else input()  # a web application would `await` its user here
        except EOFError:
            answer = "n"
        allowed = answer.strip().lower() in ("y", "yes")
        print("Allowed." if allowed else "Denied.")
        return allowed

    session = await delphi.create_session("acme", user="user-1", name="Orders")
    await session.files.write("orders.csv", args.csv)
    report = (await show(session.stream(PROMPT, output=company.Report, approve=approve))).output
    for region, amount in report.revenue_by_region.items():
        print(f"{region:<8}{amount:>10,.2f}")
    print(f"Top customer: {report.top_customer} ({report.top_customer_plan})")
    print("Refunded:", ", ".join(report.refunded_orders) or "nothing")
    await session.files.download(report.chart, args.chart)
    print("Chart:", args.chart)


async def main(args: Namespace) -> None:
    model = OFFLINE if args.offline else None
    if args.url:
        async with Delphi.connect(args.url) as delphi:
            await assist(delphi, args)
    elif args.serve:
        settings = load_settings(pi=PI)
        app = create_app(settings, tools=company.tools(settings.data_dir / "refunds.txt"), model=model)
        await uvicorn.Server(uvicorn.Config(app, port=settings.port, timeout_graceful_shutdown=2)).serve()
    else:
        with TemporaryDirectory() as folder:
            async with runtime(model, pi=PI, tools=company.tools(Path(folder, "refunds.txt"))) as delphi:
                await assist(delphi, args)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--csv", type=Path, default=Path(__file__).with_name("orders.csv"))
    options.add_argument("--chart", type=Path, default=Path("revenue.svg"), help="where to save the chart")
    options.add_argument("--yes", action="store_true", help="approve without asking")
    options.add_argument("--serve", action="store_true", help="be the server, on PORT")
    options.add_argument("--url", help="be a client of that server")
    start(main, options)
