"""Writes train.jsonl and eval.jsonl beside itself: questions about the shops of shop.py, with their answers.

A question has a form, a measure and some conditions. The held-out ones are about other shops, and pair forms with
measures as no training question does.
"""

import json
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from shop import CARRIERS, CHANNELS, DEPARTMENTS, REGIONS, Terms, make_shop

SHOPS = {"train": range(40), "eval": range(1000, 1008)}  # their seeds
PER_SHOP = {"train": 96, "eval": 24}
MIN_SALES = 20  # that meet a question's conditions

# One row a sale, with the glossary applied. The model's database doesn't have this table.
SALES = """
CREATE TEMP TABLE sales AS
SELECT o.id, customer_id, placed_on, substr(placed_on, 1, 7) AS month, channel, carrier, t.name AS city, region,
  referred_by, units, revenue, cost, departments,
  (SELECT SUM(amount_cents) / 100.0 FROM refunds WHERE order_id = o.id) AS refunded,
  julianday(delivered_on) - julianday({clock_starts}) AS days,
  strftime('%Y', placed_on) - (strftime('%m', placed_on) + 0 < {fiscal_month}) AS fiscal_year,
  COUNT(*) OVER (PARTITION BY customer_id) AS customer_sales,
  o.id = MIN(o.id) OVER (PARTITION BY customer_id) AS is_first
FROM orders o JOIN customers c ON c.id = customer_id JOIN cities t ON t.id = city_id
LEFT JOIN shipments s ON s.order_id = o.id
JOIN (
  SELECT order_id, SUM(quantity) AS units, SUM(quantity * cost_cents) / 100.0 AS cost,
    SUM(quantity * unit_price_cents * (100 - IFNULL(discount_percent, 0))) / 10000.0 AS revenue,
    group_concat(d.name) AS departments
  FROM order_items JOIN products p ON p.id = product_id
  JOIN categories k ON k.id = category_id JOIN categories d ON d.id = k.parent_id
  GROUP BY order_id
) i ON i.order_id = o.id
WHERE NOT is_test AND status IN ({statuses})
"""
MEASURES = {
    "total revenue in dollars": "SUM(revenue)",
    "total net revenue in dollars": "SUM(revenue) - TOTAL(refunded)",
    "total gross profit in dollars": "SUM(revenue - cost)",
    "mean revenue per sale in dollars": "AVG(revenue)",
    "net revenue per distinct customer in dollars": "(SUM(revenue) - TOTAL(refunded)) / COUNT(DISTINCT customer_id)",
    "total gross profit as a percentage of total revenue": "100 * SUM(revenue - cost) / SUM(revenue)",
    "number of units sold": "SUM(units)",
    "mean delivery time in days": "AVG(days)",
    "total revenue in dollars from late deliveries": "TOTAL(revenue * (days > {late_days}))",
    "total of refunds in dollars": "TOTAL(refunded)",
}
GROUPS = {"city": "city", "calendar month (as YYYY-MM)": "month", "customer": "customer_id"}
# `chosen` has the sales that meet the conditions, and `ranked` the measure of each group. A tie gives no single row.
FORMS = {
    "What is their {measure}?": "SELECT {measure} FROM chosen",
    "Group them by {group}. Which group has the highest {measure}?": "SELECT name FROM ranked WHERE place = 1",
    "Group them by {group}. What is the third highest {measure} of any group?": (
        "SELECT value FROM ranked WHERE place = 3 AND (SELECT COUNT(DISTINCT place) FROM ranked WHERE place <= 3) = 3"
    ),
    "What is their {measure} for fiscal 2023, minus that for fiscal 2022?": (
        "SELECT (SELECT {measure} FROM chosen WHERE fiscal_year = 2023)"
        " - (SELECT {measure} FROM chosen WHERE fiscal_year = 2022)"
    ),
    "Keep only those of the five customers with the most revenue among them. What is their {measure}?": (
        "SELECT {measure} FROM chosen WHERE customer_id IN"
        " (SELECT customer_id FROM chosen GROUP BY customer_id ORDER BY SUM(revenue) DESC LIMIT 5)"
    ),
}
QUERY = """
WITH chosen AS (SELECT * FROM sales WHERE {conditions}),
grouped AS (SELECT {group} AS name, ROUND({measure}, 6) AS value FROM chosen GROUP BY name),
ranked AS (SELECT *, RANK() OVER (ORDER BY value DESC) AS place FROM grouped WHERE value IS NOT NULL)
"""


def kinds(split: str) -> list[tuple[str, str]]:
    """Pairs of a form and a measure. A fifth are held out, which leaves each form and each measure in training."""
    pairs = [((i + j) % 5 == 0, form, measure) for i, form in enumerate(FORMS) for j, measure in enumerate(MEASURES)]
    return [(form, measure) for is_held_out, form, measure in pairs if is_held_out == (split == "eval")]


def conditions(rng: random.Random, terms: Terms) -> dict[str, str]:
    """One to three of them, as words and as SQL."""
    region, channel, carrier = rng.choice(REGIONS), rng.choice(CHANNELS), rng.choice(CARRIERS)
    department = rng.choice([*DEPARTMENTS])
    choices = {
        f"are in the {region} region": f"region = '{region}'",
        f"came through the {channel} channel": f"channel = '{channel}'",
        f"were shipped by {carrier}": f"carrier = '{carrier}'",
        f"include a product of the {department} department (count each such sale whole)": (
            f"instr(departments, '{department}')"
        ),
        "went to loyal customers": f"customer_sales >= {terms.loyal_sales}",
        "went to customers whom somebody referred": "referred_by IS NOT NULL",
        "are bulk sales": f"units >= {terms.bulk_units}",
        "are not first sales": "NOT is_first",
        "had no refund": "refunded IS NULL",
    }
    return dict(rng.sample([*choices.items()], rng.randint(1, 3)))


def answer_of(database: sqlite3.Connection, where: str, sql: str) -> str | float | None:
    """None if the question has no single answer, or one that is easy to guess."""
    if database.execute(f"SELECT COUNT(*) FROM sales WHERE {where}").fetchone()[0] < MIN_SALES:
        return None
    match database.execute(sql).fetchall():
        case [(str(name),)]:
            return name
        case [(int(number) | float(number),)] if abs(number) > 0.1:
            return round(number, 6)
    return None


def questions(split: str, seed: int, count: int) -> Iterator[dict[str, Any]]:
    shop, rng, asked = make_shop(seed), random.Random(f"questions {seed}"), set[str]()
    terms = shop.terms._asdict() | {"statuses": ", ".join(f"'{status}'" for status in shop.terms.statuses)}
    with closing(shop.connect()) as database:
        database.execute(SALES.format(**terms))
        while len(asked) < count:
            (form, measure), group, chosen = (
                rng.choice(kinds(split)),
                rng.choice([*GROUPS]),
                conditions(rng, shop.terms),
            )
            prompt = f"Take the sales that {' and '.join(chosen)}. {form.format(measure=measure, group=group)}"
            if "Which group" in form and group == "customer":
                prompt += " Give the customer's id."
            where = " AND ".join(chosen.values())
            sql = (QUERY + FORMS[form]).format(
                conditions=where, group=GROUPS[group], measure=MEASURES[measure].format(**terms)
            )
            if prompt not in asked and (answer := answer_of(database, where, sql)) is not None:
                asked.add(prompt)
                yield {"prompt": prompt, "answer": answer, "shop": seed, "checksum": shop.checksum}


if __name__ == "__main__":
    for split, seeds in SHOPS.items():
        rows = [row for seed in seeds for row in questions(split, seed, PER_SHOP[split])]
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
