"""The benchmarks' prompts. All the text is the project's own."""

import random
from collections.abc import Callable

from strata_jax import StrataError, Tokenizer
from strata_jax.text.template import ChatTemplate
from strata_jax.weights.locate import open_model

PROSE = """\
The ferry to the outer island leaves twice a day in winter, and only if the harbour master likes the look of \
the sky. Most of the passengers are not travelling for pleasure. There is a nurse who visits on Tuesdays, a \
man who repairs the diesel generator, and a teacher who has eleven pupils between the ages of five and \
fourteen. They sit in the same seats every week and rarely speak before the boat has cleared the breakwater.

Fifty years ago the island had four hundred people and two shops. The herring left first, then the young \
families, and finally the priest. What kept the place alive was an accident of geology: a spring that never \
runs dry, even in the hottest August. A small brewery now bottles the water, turns some of it into beer, and \
employs nine adults, which is enough to keep the school open.

Visitors usually ask whether life there is lonely. The islanders find the question odd. In a city, they point \
out, one can go a month without anybody noticing a drawn curtain, whereas here somebody would knock by noon.
"""

FUNCTION = '''\
def settle_accounts(orders, payments, fees, tolerance=0.01):
    """Match payments to orders and return what each customer still owes."""
    balance = {}
    for order in orders:
        if order.cancelled:
            continue
        amount = order.quantity * order.unit_price
        if order.discount:
            amount -= amount * order.discount / 100
        amount += fees.get(order.region, 0)
        balance[order.customer] = balance.get(order.customer, 0) + amount

    unknown = []
    for payment in sorted(payments, key=lambda item: item.date):
        if payment.customer not in balance:
            unknown.append(payment)
            continue
        if payment.currency != "EUR":
            raise ValueError(f"unsupported currency: {payment.currency}")
        balance[payment.customer] -= payment.amount

    debts, refunds = [], []
    for customer, remaining in balance.items():
        if abs(remaining) <= tolerance:
            continue
        if remaining > 0:
            debts.append((customer, round(remaining, 2)))
        else:
            refunds.append((customer, round(-remaining, 2)))

    debts.sort(key=lambda pair: pair[1], reverse=True)
    refunds.sort(key=lambda pair: pair[0])
    overdue = []
    for customer, remaining in debts:
        dates = [order.date for order in orders if order.customer == customer]
        if dates and days_since(min(dates)) > 30:
            overdue.append(customer)
            notify(customer, f"Your account shows {remaining:.2f} EUR unpaid.")

    summary = {
        "customers": len(balance),
        "owed": sum(remaining for _, remaining in debts),
        "to_refund": sum(remaining for _, remaining in refunds),
        "unmatched": len(unknown),
        "overdue": overdue,
    }
    if summary["unmatched"] > len(payments) / 2:
        log.warning("more than half of the payments matched no order")
    log.info("settled %d accounts", summary["customers"])
    return debts, refunds, unknown, summary
'''

COPY_EDIT = (
    f"```python\n{FUNCTION}```\n"
    "Return this whole function unchanged, except that `balance` is renamed to `ledger`."
)

QUESTIONS = [
    "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
    "Explain how vaccines work to a curious twelve-year-old.",
    "Write a Python class for a priority queue, with comments and tests.",
    "Count from 1 to 200, with commas between the numbers.",
    "Compare trains and planes for a journey of 800 kilometres.",
    "Describe how to bake bread, step by step.",
    "What caused the fall of the Western Roman Empire?",
    "Write a polite letter that asks a landlord to repair a heater.",
]

# For judging a draft head, so none of these may be among the prompts that it is fitted to.
UNSEEN = {
    "prose": [
        "Tell the story of a night porter who keeps a diary about the hotel's guests.",
        "Why do some rivers freeze over in winter while others do not? Answer at length.",
        "Write a speech for the reopening of a village library after a flood.",
        "Discuss whether a small town should replace its car park with a market hall.",
    ],
    "code": [
        "Write a Python module that reads a ferry timetable from CSV and finds the next departure.",
        "In C, work out the fee for a stay in a car park, with a main that tests it.",
        "Write a JavaScript class for a shopping basket with discounts, and show its use.",
        "Write a Python class for a ring buffer of sensor readings, with unit tests.",
    ],
    "counting": [
        "Count from 317 to 600, with commas between the numbers.",
        "Count down from 450 to 1, with one number on each line.",
        "List every multiple of 3 from 3 to 900, with commas between them.",
        "List the even numbers from 1000 to 1400, with spaces between them.",
    ],
}

_PHRASES = [
    "The nurse|A teacher|The harbour master|An old pilot|The brewer|A visitor|The engineer|A child",
    "counted|repaired|painted|photographed|asked about|walked past|argued over|wrote down",
    "the north pier|a broken lamp|the timetable|six empty barrels|the school roof|a grey seal|the spring",
    "before dawn|after the storm|on Tuesday|in late August|at low tide|during lunch|for an hour",
]
_NAMES = "price weight depth speed score width count delay level margin volume rate"


def _sentence(rng: random.Random) -> str:
    return " ".join(rng.choice(phrases.split("|")) for phrases in _PHRASES) + ". "


def sentences(count: int, seed: int) -> str:
    rng = random.Random(seed)
    return "".join(_sentence(rng) for _ in range(count))


def _function(rng: random.Random) -> str:
    a, b, c = rng.sample(_NAMES.split(), 3)
    body = f"    total = {a} {rng.choice('+-*')} {b}\n    if total > {rng.randrange(10, 999)}:\n        return {c}\n"
    return f"def {a}_by_{b}({a}, {b}, {c}):\n{body}    return total\n\n"


# The text that is lengthened or cut to size, and the task that follows it.
WORKLOADS: dict[str, tuple[str, Callable[[random.Random], str], str]] = {
    "prose": (PROSE, _sentence, "\n\nWrite a long, original story set in this place."),
    "code": (FUNCTION, _function, "\n\nWrite thorough unit tests for the code above."),
    "counting": (PROSE, _sentence, "\n\nNow count from 1 to 500, with commas between the numbers."),
    "copy_edit": (
        "",
        _function,
        "\n\nReturn the code above unchanged, except that `total` is renamed to `result`.",
    ),
}


def template_of(model: str) -> ChatTemplate:
    """The model's chat template. Unlike `Engine.render`, it also encodes a text that is too long for a context."""
    metadata = open_model(model).metadata
    return ChatTemplate(metadata.get("tokenizer.chat_template"), Tokenizer(metadata))


def prompt_ids(template: ChatTemplate, workload: str, length: int, seed: int = 0) -> list[int]:
    """A chat prompt of exactly `length` tokens."""
    opening, more, task = WORKLOADS[workload]
    rng = random.Random(seed)

    def encode(text: str) -> list[int]:
        return template.encode([{"role": "user", "content": text + task}])

    bare = encode("x")  # with no text at all, a template would trim the blank line before the task
    full = encode(opening + "".join(more(rng) for _ in range(length // 4 + 1)))
    if length < len(bare):
        raise StrataError(f"the {workload} workload needs at least {len(bare)} tokens, not {length}")
    pairs = zip(reversed(bare), reversed(full), strict=False)
    ending = next((i for i, (a, b) in enumerate(pairs) if a != b), len(bare))  # the task and the template's
    return full[: length - ending] + full[len(full) - ending :]
