"""Random small grammars, their GBNF, and a plain recognizer that lists their short strings.

A grammar maps names to expressions, and an expression is a tuple that starts with its kind.
"""

ALPHABET = "abéè"  # the last two start with the same byte
LONGEST = 5
CLASSES = {
    "[ab]": "ab",
    "[a-b]": "ab",
    "[^a]": "béè",
    "[bé]": "bé",
    "[è-é]": "éè",
    "[^é]": "abè",
    ".": ALPHABET,
}
COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{1,3}": (1, 3)}
COUNTS |= {"{2,}": (2, None), "{2,3}": (2, 3), "{0}": (0, 0)}


def random_grammar(rng):
    """Draw a grammar whose rules can all end. The last refer only to later ones, so they can be lexemes."""
    names = ["root", "x", "y", "z", "w"][: rng.randint(2, 5)]
    recursive = rng.randint(1, len(names))

    def expression(depth, known):
        kind = rng.choice(
            ["text", "class", "name", "name"] + ["all", "all", "any", "repeat", "repeat"] * depth
        )
        if kind == "repeat" and rng.random() < 0.15:  # as in (letter{1,3} space?)+
            run = kind, expression(0, known), rng.choice(list(COUNTS))
            gap = rng.choice(
                [(kind, expression(0, known), "?"), ("any", [("text", ""), expression(1, known)])]
            )
            return kind, ("all", [run, gap]), rng.choice(list(COUNTS))
        if kind in ("all", "any"):
            return kind, [expression(depth - 1, known) for _ in range(rng.randint(2, 3))]
        if kind == "repeat":
            return kind, expression(depth - 1, known), rng.choice([*COUNTS, "*", "+", "*", "+"])
        if kind == "name" and known:
            return kind, rng.choice(known)
        if kind == "class":
            return kind, rng.choice(list(CLASSES))
        return "text", "".join(rng.choices(ALPHABET, [4, 4, 1, 1], k=rng.choice([0, 1, 1, 1, 2, 2, 3])))

    grammar = {
        name: expression(rng.randint(1, 3), names if index < recursive else names[index + 1 :])
        for index, name in enumerate(names)
    }
    return grammar if all(wholes for wholes, _ in strings(grammar).values()) else random_grammar(rng)


def gbnf(grammar):
    def written(expression):
        match expression:
            case "text", text:
                return f'"{text}"'
            case "all" | "any" as kind, parts:
                return "(" + (" " if kind == "all" else " | ").join(map(written, parts)) + ")"
            case "repeat", part, operator:
                return written(part) + operator
        return expression[1]

    return "".join(f"{name} ::= {written(body)}\n" for name, body in grammar.items())


def _joined(heads, tails):
    fitting = [[tail for tail in tails if len(tail) <= LONGEST - used] for used in range(LONGEST + 1)]
    return {head + tail for head in heads for tail in fitting[len(head)]}


def _strings(expression, rules):
    match expression:
        case "text", text:
            return {text}, {text[:end] for end in range(len(text) + 1)}
        case "class", spelling:
            return set(CLASSES[spelling]), {"", *CLASSES[spelling]}
        case "name", name:
            return rules[name]
        case "any", parts:
            wholes, starts = zip(*(_strings(part, rules) for part in parts), strict=True)
            return set().union(*wholes), set().union(*starts)
        case "all", parts:
            turns, least = [_strings(part, rules) for part in parts], len(parts)
        case "repeat", part, operator:
            least, most = COUNTS[operator]
            turns = [_strings(part, rules)] * (LONGEST + 1 if most is None else most)
    so_far, wholes, starts = {""}, set() if least else {""}, {""}
    for count, (whole, start) in enumerate(turns, 1):
        starts |= _joined(so_far, start)
        so_far = _joined(so_far, whole)
        wholes |= so_far if count >= least else set()
    return wholes, starts


def strings(grammar):
    """Return each rule's whole strings, and the starts of its strings, of up to `LONGEST` characters."""
    rules = {name: (set(), {""}) for name in grammar}
    while (grown := {name: _strings(body, rules) for name, body in grammar.items()}) != rules:
        rules = grown
    return rules
