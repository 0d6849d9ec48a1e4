"""The program that the offline script has the agent write. It runs in the sandbox."""

import csv
import json
from collections import Counter
from html import escape
from pathlib import Path

regions, customers, seen, duplicates = Counter(), Counter(), set(), []
with open("orders.csv", newline="", encoding="utf-8-sig") as file:
    for row in csv.DictReader(file):
        purchase = (row["customer"], row["region"], row["amount"])
        if purchase in seen:
            duplicates.append(int(row["order"]))
            continue
        seen.add(purchase)
        regions[row["region"]] += float(row["amount"])
        customers[row["customer"]] += float(row["amount"])

bars = []
for number, (region, amount) in enumerate(regions.most_common()):
    y, width = 50 + 36 * number, 300 * amount / max(regions.values())
    bars.append(
        f'<text x="16" y="{y + 17}">{escape(region)}</text>'
        f'<rect x="90" y="{y}" width="{width:.0f}" height="24" rx="3" fill="#3b6fd4"/>'
        f'<text x="{98 + width:.0f}" y="{y + 17}">{amount:,.2f}</text>'
    )
Path("revenue.svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="480" height="{60 + 36 * len(bars)}" '
    'font-family="sans-serif" font-size="14"><rect width="100%" height="100%" fill="white"/>'
    f'<text x="16" y="30" font-weight="bold">Revenue by region</text>{"".join(bars)}</svg>'
)
revenue = {region: round(amount, 2) for region, amount in regions.most_common()}
print(json.dumps({"revenue": revenue, "top": customers.most_common(1)[0][0], "duplicates": duplicates}))
