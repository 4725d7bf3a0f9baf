"""An invented shop's database, made from a seed. Each shop has its own records, and its own meanings for some terms."""

import random
import sqlite3
import zlib
from contextlib import closing
from datetime import date, timedelta
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

SCHEMA = """
CREATE TABLE glossary (term TEXT PRIMARY KEY, definition TEXT);
CREATE TABLE cities (id INTEGER PRIMARY KEY, name TEXT, region TEXT);
CREATE TABLE customers (
  id INTEGER PRIMARY KEY, name TEXT, city_id INTEGER REFERENCES cities,
  referred_by INTEGER REFERENCES customers, -- NULL if nobody referred them
  is_test INTEGER -- 1 for the staff's test accounts
);
CREATE TABLE categories (
  id INTEGER PRIMARY KEY, name TEXT,
  parent_id INTEGER REFERENCES categories -- NULL for a department
);
CREATE TABLE products (
  id INTEGER PRIMARY KEY, name TEXT, category_id INTEGER REFERENCES categories,
  cost_cents INTEGER -- what the shop pays for one unit
);
CREATE TABLE orders (
  id INTEGER PRIMARY KEY, -- in the order in which they were placed
  customer_id INTEGER REFERENCES customers, placed_on TEXT, channel TEXT, status TEXT
);
CREATE TABLE order_items (
  order_id INTEGER REFERENCES orders, product_id INTEGER REFERENCES products, quantity INTEGER,
  unit_price_cents INTEGER, -- before the discount
  discount_percent INTEGER, -- NULL if there is none
  PRIMARY KEY (order_id, product_id)
);
CREATE TABLE shipments (
  order_id INTEGER PRIMARY KEY REFERENCES orders, carrier TEXT, shipped_on TEXT,
  delivered_on TEXT -- NULL if it has not arrived
);
CREATE TABLE refunds (id INTEGER PRIMARY KEY, order_id INTEGER REFERENCES orders, amount_cents INTEGER);
CREATE INDEX orders_by_customer ON orders (customer_id);
CREATE INDEX refunds_by_order ON refunds (order_id);
"""
REGIONS = ["North", "South", "East", "West"]
CHANNELS = ["web", "app", "phone"]
CARRIERS = ["Heron", "Kestrel", "Plover"]
DEPARTMENTS = {
    "Kitchen": ["Pans", "Knives", "Kettles"],
    "Garden": ["Seeds", "Spades", "Hoses"],
    "Office": ["Pens", "Lamps", "Chairs"],
    "Camping": ["Tents", "Stoves", "Torches"],
}
CITIES = [*map("".join, product(["Ash", "Elm", "Oak", "Fir", "Yew", "Bay"], ["ford", "wick", "mouth", "stead"]))]
FIRST_DAY, DAYS, CUSTOMERS, PRODUCTS, ORDERS = date(2022, 1, 1), 3 * 365, 200, 60, 1200


class Terms(NamedTuple):
    statuses: tuple[str, ...]
    fiscal_month: int
    clock_starts: str
    late_days: int
    loyal_sales: int
    bulk_units: int

    def glossary(self) -> dict[str, str]:
        start = date(2023, self.fiscal_month, 1)
        return {
            "sale": f"An order whose status is one of {', '.join(self.statuses)}, unless it is a test account's. "
            "Its date is the day on which it was placed, and its city and region are its customer's.",
            "revenue": "What a sale's items cost the customer after discounts, unrounded. Refunds don't lower it.",
            "net revenue": "Revenue less all of the sale's refunds.",
            "gross profit": "Revenue less what the shop pays for the units. Refunds don't lower it.",
            "fiscal year": f"Twelve months, named for the year in which they begin. Fiscal 2023 begins on {start}.",
            "delivery time": f"The days from {self.clock_starts} to delivered_on. Only what has arrived has one.",
            "late": f"With a delivery time of more than {self.late_days} days.",
            "loyal customer": f"One with at least {self.loyal_sales} sales in the whole database.",
            "bulk sale": f"A sale of at least {self.bulk_units} units in all.",
            "first sale": "A customer's earliest sale in the whole database.",
        }


class Shop(NamedTuple):
    terms: Terms
    image: bytes
    checksum: int
    """Of its schema and its records."""

    def connect(self) -> sqlite3.Connection:
        """To a copy of the database, in memory."""
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        connection.deserialize(self.image)
        return connection


@lru_cache(maxsize=256)
def make_shop(seed: int) -> Shop:
    rng = random.Random(seed)
    terms = Terms(
        statuses=rng.choice([("shipped",), ("shipped", "returned"), ("paid", "shipped", "returned")]),
        fiscal_month=rng.randint(2, 11),
        clock_starts=rng.choice(["placed_on", "shipped_on"]),
        late_days=rng.randint(5, 9),
        loyal_sales=rng.randint(5, 9),
        bulk_units=rng.randint(6, 10),
    )
    tables = {"glossary": [*terms.glossary().items()], **people(rng), **catalogue(rng)}
    tables |= trade(rng, costs=[row[-1] for row in tables["products"]])
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(SCHEMA)
        for name, rows in tables.items():
            connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        connection.commit()
        return Shop(terms, connection.serialize(), zlib.crc32(repr((SCHEMA, tables)).encode()))


def people(rng: random.Random) -> dict[str, list[Any]]:
    customers = []
    for number in range(1, CUSTOMERS + 1):
        referrer = rng.randrange(1, number) if number > 1 and rng.random() < 0.35 else None
        customers.append((number, f"Account {number}", rng.randint(1, len(CITIES)), referrer, int(rng.random() < 0.06)))
    names = rng.sample(CITIES, len(CITIES))
    return {"cities": [(n, name, REGIONS[n % 4]) for n, name in enumerate(names, 1)], "customers": customers}


def catalogue(rng: random.Random) -> dict[str, list[Any]]:
    categories: list[Any] = [(number, name, None) for number, name in enumerate(DEPARTMENTS, 1)]
    for parent, names in enumerate(DEPARTMENTS.values(), 1):
        categories += [(number, name, parent) for number, name in enumerate(names, len(categories) + 1)]
    kinds = enumerate(rng.choices(categories[len(DEPARTMENTS) :], k=PRODUCTS), 1)
    products = [(n, f"{name}, type {n}", category, rng.randint(200, 9000)) for n, (category, name, _) in kinds]
    return {"categories": categories, "products": products}


def trade(rng: random.Random, costs: list[int]) -> dict[str, list[Any]]:
    orders, items, shipments, refunds = [], [], [], list[Any]()
    buyers = rng.choices(range(1, CUSTOMERS + 1), [rng.random() for _ in range(CUSTOMERS)], k=ORDERS)
    statuses = rng.choices(["shipped", "returned", "paid", "cancelled", "unpaid"], [70, 8, 7, 9, 6], k=ORDERS)
    days = [FIRST_DAY + timedelta(day) for day in sorted(rng.choices(range(DAYS), k=ORDERS))]
    for order, (buyer, status, placed) in enumerate(zip(buyers, statuses, days, strict=True), 1):
        orders.append((order, buyer, str(placed), rng.choice(CHANNELS), status))
        for index in rng.sample(range(PRODUCTS), rng.randint(1, 4)):
            price, discount = int(costs[index] * rng.uniform(1.3, 2)), rng.choice([None, None, None, 5, 10, 20])
            items.append((order, index + 1, rng.randint(1, 5), price, discount))
        if status in ("shipped", "returned"):
            shipped = placed + timedelta(rng.randint(0, 4))
            delivered = None if status == "shipped" and rng.random() < 0.08 else shipped + timedelta(rng.randint(1, 11))
            shipments.append((order, rng.choice(CARRIERS), str(shipped), delivered and str(delivered)))
            for _ in range(rng.randint(1, 2) if status == "returned" or rng.random() < 0.15 else 0):
                refunds.append((len(refunds) + 1, order, int(items[-1][3] * rng.uniform(0.1, 0.4))))
    return {"orders": orders, "order_items": items, "shipments": shipments, "refunds": refunds}
