"""The tool, the reward and the questions of the recipe `qwen3-8b-agent`."""

import json
import re
from collections import Counter, defaultdict
from contextlib import closing
from datetime import date
from statistics import mean
from types import SimpleNamespace

import pytest

from tests.chat import families
from tests.workflows.local import Parrot, extend_one_another, outcome, play
from tidemill import recipes
from tidemill.core.user_code import load_object

FOLDER = recipes.folder("qwen3-8b-agent")
Analyst, make_shop = (load_object(f"{FOLDER}/analyst.py:{name}") for name in ("Analyst", "make_shop"))
questions, kinds, SHOPS = (load_object(f"{FOLDER}/make_questions.py:{n}") for n in ("questions", "kinds", "SHOPS"))
FOR_EVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


def task(answer):
    return {"prompt": "How many orders?", "answer": answer, "shop": 0, "checksum": make_shop(0).checksum}


@pytest.fixture
def analyst():
    with closing(Analyst()) as analyst:
        analyst.reset(task(1200))
        yield analyst


def test_the_schema_and_the_glossary_are_shown_whole(analyst):
    for sql in ("SELECT * FROM sqlite_master", "SELECT * FROM glossary", "PRAGMA table_info(orders)"):
        assert not re.search("Error|cut off", analyst.query(sql))
    assert "-- NULL for a department" in analyst.query("SELECT sql FROM sqlite_master")
    assert analyst.query("SELECT name FROM pragma_table_info('cities')") == "name\nid\nname\nregion"


def test_a_result_says_when_it_is_empty_or_cut_off(analyst):
    assert analyst.query("SELECT COUNT(*) AS n, NULL AS x FROM orders;") == "n | x\n1200 | NULL"
    assert analyst.query("SELECT id FROM orders WHERE id < 0") == "id\n(no rows)"
    assert analyst.query(FOR_EVER.format("i")).split("\n") == ["i", *map(str, range(1, 51)), "(the rest is cut off)"]
    assert len(analyst.query("SELECT hex(zeroblob(1000)) FROM orders")) < 4100


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM orders",
        "UPDATE orders SET status = 'paid'",
        "UPDATE sqlite_master SET name = 'x'",
        "WITH x AS (SELECT 1) INSERT INTO refunds SELECT 9999, 1, 1 FROM x",
        "DROP TABLE orders",
        "CREATE TEMP TABLE mine AS SELECT 1",
        "SELECT 1; DELETE FROM orders",
        "PRAGMA query_only = OFF",
        "BEGIN",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/copy.db'",
        "SELECT load_extension('{folder}/none')",
        "SELECT zeroblob(1000000000)",
        "SELECT * FROM sales",
    ],
)
def test_all_but_reading_is_refused(analyst, tmp_path, sql):
    assert analyst.query(sql.format(folder=tmp_path)).startswith("Error: ")
    analyst.database.set_authorizer(None)
    assert analyst.database.serialize() == make_shop(0).image and not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit", ["MAX_STEPS", "MAX_CPU_S"])
def test_each_limit_stops_a_runaway_query_and_the_next_query_runs(analyst, monkeypatch, limit):
    limits = {"MAX_STEPS": float("inf"), "MAX_CPU_S": float("inf")} | {limit: 0.01 if "CPU" in limit else 100_000}
    for name, value in limits.items():
        monkeypatch.setitem(Analyst.query.__globals__, name, value)
    for sql in (FOR_EVER.format("MAX(i)"), "SELECT SUM(a.id * b.id * c.id) FROM orders a, orders b, orders c"):
        assert analyst.query(sql) == "Error: the query takes too long."
    assert analyst.query("SELECT 1 AS n") == "n\n1"


def test_the_query_behind_the_answers_is_within_the_limits(analyst):
    sales = load_object(f"{FOLDER}/make_questions.py:SALES").partition(" AS\n")[2]
    sales = sales.format(clock_starts="placed_on", fiscal_month=4, statuses="'shipped'")
    assert re.fullmatch(r"n\n[\d.]+", analyst.query(f"SELECT SUM(revenue + refunded) AS n FROM ({sales})"))


@pytest.mark.parametrize(
    ("answer", "content", "reward"),
    [
        (1234.5649, "It is this.\n\nAnswer: 1234.56", 1),
        (1234.5649, "**Answer:** $1,234.56.", 1),
        (1234.5649, "Answer: 7? No.\nFinal answer: **1234.5649**", 1),
        (-12.5, "Answer: -$12.50", 1),
        (38.204, "Answer: 38.20%", 1),
        ("Elmwick", "Answer: elmwick", 1),
        ("2023-04", "Answer: 2023-04", 1),
        (1234.5649, "Answer: 1234.58", 0),
        (1234.5649, "Answer: 1235", 0),
        (1234.5649, "1234.56", 0),
        (1234.5649, "Answer: 1234.56 or 99", 0),
        (1234.5649, "Answer: 1234.56\nAnswer: 99", 0),
        (1234.5649, "Answer: nan", 0),
        (-12.5, "Answer: 12.5", 0),
        (12.5, "Answer: --12.5", 0),
        (152, "Answer: 1,52", 0),
        ("Elmwick", "Answer: Elmwick, Oakford", 0),
        ("Elmwick", "Answer:", 0),
    ],
)
def test_only_one_right_answer_scores(answer, content, reward):
    with closing(Analyst()) as analyst:
        analyst.reset(task(answer))
        assert analyst.step(content, {"content": content})[1:3] == (reward, True)


def test_a_task_is_refused_once_its_database_has_changed():
    with pytest.raises(ValueError, match=r"Run make_questions\.py again"):
        Analyst().reset(task(1) | {"checksum": 0})


@pytest.mark.parametrize(("ending", "reward"), [("</think>Answer: {}", 1), ("Answer: {}</think>Answer: 7", 0)])
async def test_an_episode_in_qwen3_s_format_is_one_sequence_and_is_scored(tmp_path, ending, reward):
    def call(sql):
        asked = json.dumps({"name": "query", "arguments": {"sql": sql}})
        return f"<think>\nLook.\n</think>\n\n<tool_call>\n{asked}\n</tool_call>"

    def answer(prompt):
        return "<think>" + ending.format(re.findall(r"(\d+)\n</tool_response>", prompt)[-1])

    replies = call("DELETE FROM orders"), call("SELECT COUNT(*) FROM orders"), answer
    turns = await play(Parrot(families.save(tmp_path, "qwen3"), *replies), task(1200), environment=Analyst)
    assert outcome(turns) == (3, reward, "done") and extend_one_another(turns)
    assert turns[-1].metrics == {"queries": 2, "failed_queries": 1, "answered": 1}


def test_held_out_questions_are_of_other_kinds_and_about_other_shops():
    assert kinds("eval") and not set(kinds("eval")) & set(kinds("train"))
    assert not set(SHOPS["eval"]) & set(SHOPS["train"])


@pytest.mark.parametrize("split", ["train", "eval"])
def test_the_answers_follow_from_the_words_of_the_question_and_of_the_glossary(split):
    answers = Counter()
    for seed in SHOPS[split][:3]:
        sales = read_sales(seed)
        for row in questions(split, seed, 80):
            assert row["answer"] == pytest.approx(solve(row["prompt"], sales), abs=1e-5), row
            answers[row["answer"]] += 1
    assert max(answers.values()) < 0.03 * answers.total()


def read_sales(seed):
    """With no SQL but `SELECT *`, and nothing but what the model can see."""
    with closing(make_shop(seed).connect()) as database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        tables = {name: database.execute(f"SELECT * FROM {name}").fetchall() for name in names}
    by_id, by_order = {name: {row[0]: row[1:] for row in rows} for name, rows in tables.items()}, defaultdict(list)
    for order, *item in tables["order_items"]:
        by_order[order].append(item)

    def term(name, pattern=r"\d+"):
        return re.search(pattern, by_id["glossary"][name][0])[0]

    sales = []
    for order, customer, placed, channel, status in tables["orders"]:
        _, city, referrer, is_test = by_id["customers"][customer]
        if is_test or status not in term("sale", "(?<=one of ).*(?=, unless)").split(", "):
            continue
        carrier, shipped, delivered = by_id["shipments"].get(order, [None] * 3)
        start = {"placed_on": placed, "shipped_on": shipped}[term("delivery time", r"\w+_on")]
        days = delivered and (date.fromisoformat(delivered) - date.fromisoformat(start)).days
        items = [(*by_id["products"][product], *rest) for product, *rest in by_order[order]]
        units, (city, region) = sum(item[3] for item in items), by_id["cities"][city]
        sale = SimpleNamespace(customer=customer, city=city, month=placed[:7], units=units, days=days)
        sale.revenue = sum(count * price * (1 - (off or 0) / 100) for *_, count, price, off in items) / 100
        sale.profit = sale.revenue - sum(cost * count for _, _, cost, count, *_ in items) / 100
        sale.refunded = sum(cents for _, its, cents in tables["refunds"] if its == order) / 100
        sale.is_late = bool(days) and days > int(term("late"))
        sale.year = int(placed[:4]) - (placed[5:] < term("fiscal year", r"(?<=2023-)\d\d-\d\d"))
        departments = {by_id["categories"][by_id["categories"][item[1]][1]][0] for item in items}
        sale.facts = {
            f"are in the {region} region",
            f"came through the {channel} channel",
            f"were shipped by {carrier}",
            *(f"include a product of the {each} department (count each such sale whole)" for each in departments),
            referrer and "went to customers whom somebody referred",
            units >= int(term("bulk sale")) and "are bulk sales",
            any(each.customer == customer for each in sales) and "are not first sales",
            not sale.refunded and "had no refund",
        }
        sales.append(sale)
    counts = Counter(sale.customer for sale in sales)
    for sale in sales:
        sale.facts.add(counts[sale.customer] >= int(term("loyal customer")) and "went to loyal customers")
    return sales


def total(name, sales):
    return sum(getattr(sale, name) for sale in sales)


def net(sales):
    return total("revenue", sales) - total("refunded", sales)


MEASURES = {
    "from late deliveries": lambda sales: total("revenue", [each for each in sales if each.is_late]),
    "total revenue in dollars": lambda sales: total("revenue", sales),
    "total net revenue": net,
    "gross profit in dollars": lambda sales: total("profit", sales),
    "mean revenue per sale": lambda sales: total("revenue", sales) / len(sales),
    "per distinct customer": lambda sales: net(sales) / len({each.customer for each in sales}),
    "as a percentage": lambda sales: 100 * total("profit", sales) / total("revenue", sales),
    "units sold": lambda sales: total("units", sales),
    "mean delivery time": lambda sales: mean([each.days for each in sales if each.days] or [0]),
    "total of refunds": lambda sales: total("refunded", sales),
}


def solve(prompt, sales):
    conditions, question = prompt.removeprefix("Take the sales that ").split(". ", 1)
    sales = [sale for sale in sales if set(conditions.split(" and ")) <= sale.facts]
    measure = next(measure for words, measure in MEASURES.items() if words in question)

    def ranking(key, by):
        groups = defaultdict(list)
        for sale in sales:
            groups[getattr(sale, key)].append(sale)
        return sorted(((by(group), name) for name, group in groups.items()), reverse=True)

    if group := re.match("Group them by (?:calendar )?(city|month|customer)", question):
        ranked = ranking(group[1], measure)
        return ranked[2][0] if "third highest" in question else ranked[0][1]
    if "fiscal 2023, minus" in question:
        later, earlier = (measure([sale for sale in sales if sale.year == year]) for year in (2023, 2022))
        return later - earlier
    if "five customers" in question:
        best = [name for _, name in ranking("customer", MEASURES["total revenue in dollars"])[:5]]
        return measure([sale for sale in sales if sale.customer in best])
    return measure(sales)
