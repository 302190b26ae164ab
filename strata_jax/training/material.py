"""What the model is given while its rows are recorded: prompts to answer, or text to read."""

import hashlib
import json
import random
import string
import textwrap
from collections.abc import Iterable
from typing import NamedTuple, Self

from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, read_text

_COUNT = 12_000  # tries; their answers would fill the limit on data several times

_FILLINGS = {
    "subject": """photosynthesis|black holes|inflation|plate tectonics|the water cycle|electric cars|sleep|
        the printing press|machine learning|coral reefs|the stock market|antibiotics|solar power|jazz|
        the French Revolution|climate change|DNA|the internet|volcanoes|democracy|meditation|the Silk Road|
        earthquakes|human memory|recycling|quantum computing|the Renaissance|honeybees|supply chains|chess|
        encryption|the Cold War|evolution|nutrition|copyright law|ocean tides|remote work|ancient Egypt|
        social media|bird migration|compound interest|the Industrial Revolution|nuclear energy|Stoicism|
        cloud computing|urban planning|the human heart|free trade|impressionist painting|rainforests|
        space travel|language learning|income tax|the Olympic Games|databases|hurricanes|organic farming|
        the United Nations|mental health|video games|satellite navigation|the Mongol Empire|Buddhism|
        advertising|public libraries|glaciers|robotics|Shakespeare's plays|insurance|gravity|film editing|
        operating systems|the Moon|elections|fermentation|statistics|architecture|whales|diabetes|batteries""",
    "reader": """a beginner|a student|an expert|a busy manager|my grandmother|a sceptic|a journalist|
        a school class|an engineer|someone in a hurry""",
    "person": """a retired detective|a young witch|a lonely robot|two rival chefs|a shy astronaut|a stray dog|
        an old fisherman|a girl called Mara|a travelling musician|a clockmaker|three brothers|a night guard|
        a dragon|a village doctor|a thief|an exiled queen|a boy and his grandfather|a scientist|a farmer|
        a taxi driver|a soldier|a painter|a fox|a librarian|twin sisters|a mapmaker|a ghost|a shopkeeper""",
    "place": """a mountain village|a desert city|a space station|an old forest|Paris|a small coastal town|
        Tokyo|a frozen kingdom|a crowded market|an abandoned factory|New York|a river valley|Mars|Cairo|
        a boarding school|a country inn|Mexico|a hospital|Scotland|a mining colony|India|a vineyard""",
    "event": """loses something precious|must keep a promise|meets a stranger|wakes with no memory|
        discovers a hidden door|is caught in a storm|comes home after many years|wins by accident|
        has one day left|makes an unlikely friend|is wrongly accused|inherits a house""",
    "genre": "short|funny|sad|mystery|bedtime|science fiction|fantasy|adventure|detailed|suspenseful",
    "task": """change a tyre|grow tomatoes|prepare for an interview|save money|run a marathon|make pancakes|
        learn the guitar|paint a room|train a puppy|write a CV|start a small business|cook a curry|
        plan a wedding|study for an exam|move house|set up a home network|give a speech|take better photos|
        make vegetable soup|buy a used car|lead a meeting|stop procrastinating|pack for a hike|brew coffee""",
    "message": """an email to a colleague|a note to a neighbour|a message to a customer|a memo to the staff|
        a letter to an old friend|an email to a professor|a short speech|a blog post|an announcement""",
    "purpose": """apologizes for a delay|says thank you|asks for advice|announces a new product|
        declines an invitation|proposes a meeting|reports on a project|celebrates an anniversary|
        explains a change of plan|asks for a refund|welcomes a newcomer|applies for a job""",
    "language": "Python|Python|Python|Python|JavaScript|TypeScript|Java|C++|C|Go|Rust|C#",
    "job": """reverses a linked list|checks for a palindrome|merges two sorted lists|parses a CSV file|
        counts the words in a text|finds the primes below n|does a binary search|flattens nested lists|
        validates an email address|multiplies two matrices|removes duplicates|converts Roman numerals|
        finds the shortest path in a graph|retries a failed request|groups records by a key|sorts by merging|
        computes a moving average|formats a duration|reads settings from JSON|walks a folder of files|
        checks that brackets balance|computes an edit distance|shuffles a deck of cards|hashes a password|
        finds the days between two dates|downloads a web page|solves a sudoku|makes a URL slug|
        computes Fibonacci numbers|rotates an image|finds the median|encodes runs of characters|
        converts temperatures|splits a list into chunks|finds anagrams|computes a loan's interest""",
    "thing": """a bank account|a shopping cart|an LRU cache|a binary tree|a to-do list|a rate limiter|a stack|
        a library catalogue|a matrix|an event emitter|a hash table|a game of noughts and crosses|a logger|
        a user session|a hotel booking|a 2D vector|a stopwatch|a warehouse's stock|a student's grades|a trie""",
    "extra": "| Add comments.| Handle errors.| Show how to use it.| Give only the code.| Explain it after.",
    "tool": """a SQL query|a bash script|a regular expression|a pandas snippet|a REST API in Flask|
        a React component|an HTML page|a JSON schema|a command-line tool in Python|a SQL table""",
    "data": """employees and salaries|blog posts|log files|monthly sales|film ratings|weather readings|
        user accounts|flight bookings|product reviews|phone numbers|invoices|sports results""",
    "concept": """recursion|closures|generics|exceptions|threads|iterators|inheritance|unit testing|pointers|
        asynchronous code|string formatting|dictionaries|file handling|sorting|modules|mocking""",
    "snippet": """def mean(xs):\n    return sum(xs) / len(xs)|
        def clamp(x, low, high):\n    return max(low, min(x, high))|
        def find(items, key):\n    for i in range(len(items) + 1):\n        if items[i] == key:\n            return i|
        def grade(points):\n    if points >= 90:\n        return "A"\n    return "B" if points >= 75 else "C"|
        class Counter:\n    def __init__(self):\n        self.n = 0\n    def add(self, k=1):\n        self.n += k|
        def load(path):\n    f = open(path)\n    return [line.split(",") for line in f]|
        def invert(d):\n    out = dict()\n    for k, v in d.items():\n        out[v] = k\n    return out|
        const sum = (xs) => xs.reduce((a, b) => a + b);|
        int gcd(int a, int b) { return b == 0 ? a : gcd(b, a % b); }|
        def shipping(kg, express=False):\n    cost = 4 + 1.5 * kg\n    return cost * 2 if express else cost""",
    "request": """Explain this code|Find the bugs in this|Add types and documentation to this|Refactor this|
        Write pytest cases for this|Test this with unittest|Rewrite this in Java|Review this""",
    "things": """countries|fruits|animals|chemical elements|English verbs|famous scientists|capital cities|
        musical instruments|sports|jobs|names for a cat|rivers|classic novels|colours|business ideas""",
    "numbers": "whole numbers|whole numbers|integers|even numbers|odd numbers|multiples of 5|multiples of 3",
    "layout": "on one line|one to a line|separated by spaces|as a comma-separated list|as a JSON array",
    "tongue": "French|German|Spanish|Italian|Portuguese",
    "small": "|".join(map(str, range(2, 20))),
    "medium": "|".join(map(str, range(20, 100))),
    "large": "|".join(map(str, range(110, 1000, 7))),
}

_PROSE = """\
Write a {genre} story about {person} in {place}.
Tell me a {genre} story in which {person} {event}.
Write the first chapter of a novel, set in {place}, where {person} {event}.
Continue this tale: "Once, in {place}, there lived {person}."
Write a dialogue between {person} and {person} about {subject}.
Write a poem about {person} in {place}.
Describe a day in {place}, as {person} sees it.
Write an essay on {subject} for {reader}.
Write a news article that links {subject} and {subject}.
Write {message} that {purpose}.
Plan a trip of {small} days to {place}."""

_QUESTIONS = """\
Explain {subject} to {reader}.
What should {reader} know about {subject}?
Why does the subject of {subject} matter? Answer for {reader}.
What do {subject} and {subject} have in common, and how do they differ?
Give a short history of {subject}, with {small} key facts.
What do people get wrong about {subject}? I am {reader}.
How do I {task}? I have {small} days.
Advise {reader} on the best way to {task}.
What are the pros and cons of trying to {task} in {place}?
In {tongue}, say a few words about {subject}."""

_CODE = """\
Write a {language} function that {job}.{extra}
I need {language} code that {job}.{extra}
Implement {thing} in {language}.{extra}
Write a test suite in {language} for {thing}.
Write Python test cases for a function that {job}.{extra}
Write {tool} for {data}.{extra}
Show {concept} in {language} with an example.
{request}:\\n\\n```\\n{snippet}\\n```"""

_NUMBERS = """\
List the {numbers} between {small} and {large}, {layout}.
Starting at {large}, write the next {medium} {numbers}, {layout}.
Give a numbered list of {medium} {things}.
Make a table of {small} {things}, with a fact about each.
Write out the {small} times table, up to {medium}.
What is {large} times {medium}, plus {large}? Show your work.
Solve {small}x + {medium} = {large}, step by step.
A shop sells {medium} items at ${small} each and gives {small}% off. What does it take in?"""


def _choices(name: str) -> list[str]:
    return [choice.removeprefix("\n        ") for choice in _FILLINGS[name].split("|")]


def _filled(template: str, rng: random.Random) -> str:
    parts = string.Formatter().parse(template.replace("\\n", "\n"))
    return "".join(text + (rng.choice(_choices(name)) if name else "") for text, name, _, _ in parts)


def built_in() -> list[str]:
    """Make thousands of prompts, all different, and the same in every run."""
    rng = random.Random(0)
    kinds = rng.choices([_PROSE, _QUESTIONS, _CODE, _NUMBERS], weights=[30, 28, 30, 12], k=_COUNT)
    return list(dict.fromkeys(_filled(rng.choice(kind.splitlines()), rng) for kind in kinds))


MAX_BYTES = 16 << 20  # of a file; the rows of its tokens would pass the limit on data
_PASSAGE = 1500  # characters of a text that are read as one sequence
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 32
_ANSWERS = 4  # to each prompt at most; more of them would differ too little


class Material(NamedTuple):
    """A fit's prompts or passages of text. They are shuffled, so that any first part is a fair sample."""

    held_out: list[str]
    training: list[str]
    is_text: bool

    @classmethod
    def built_in(cls) -> Self:
        return cls._split(built_in(), is_text=False)

    @classmethod
    def of_prompts(cls, path: Pathlike) -> Self:
        """Read a file that has one prompt on each line."""
        lines = _distinct(line.strip() for line in _read(path).split("\n"))
        if len(lines) < 2:
            raise StrataError(f"{path} has only one prompt; give one to a line, as some are held out")
        return cls._split(lines, is_text=False)

    @classmethod
    def of_text(cls, path: Pathlike) -> Self:
        passages = _distinct(_passages(_read(path)))
        if len(passages) < 2:
            raise StrataError(
                f"{path} is too short: some is held out, so it needs over {3 * _PASSAGE // 2:,} characters"
            )
        return cls._split(passages, is_text=True)

    @classmethod
    def _split(cls, items: list[str], *, is_text: bool) -> Self:
        items = random.Random(0).sample(items, len(items))
        count = min(max(1, int(_HELD_OUT_SHARE * len(items))), _MOST_HELD_OUT)
        repeats = 1 if is_text else _ANSWERS
        return cls(held_out=items[:count], training=items[count:] * repeats, is_text=is_text)

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]


def _distinct(texts: Iterable[str]) -> list[str]:
    """Return the texts in order, without repeats or blank ones."""
    return list(dict.fromkeys(text for text in texts if text.strip()))


def _read(path: Pathlike) -> str:
    text = read_text(path, MAX_BYTES).strip()
    if not text:
        raise StrataError(f"{path} is empty")
    if "\0" in text:
        raise StrataError(f"{path} is not text: it has a NUL character")
    return text


def _passages(text: str) -> list[str]:
    """Cut between words, with all the white space kept. A short tail is joined on: it could be all that is held out."""
    passages = textwrap.wrap(
        text,
        _PASSAGE,
        expand_tabs=False,
        replace_whitespace=False,
        drop_whitespace=False,
        break_on_hyphens=False,
    )
    if len(passages[-1]) < _PASSAGE // 2:
        passages[-2:] = ["".join(passages[-2:])]
    return passages
