"""A chat template is a stranger's program: it ends soon, in little memory, or renders as plain Jinja would."""

import concurrent.futures

import jinja2
import pytest

from strata_jax import StrataError, Tokenizer
from strata_jax.text import sandbox
from strata_jax.text.template import ChatTemplate
from tests.support import tiny
from tests.support.common import allocates_under

TOKENIZER = Tokenizer(tiny.tokenizer_metadata())
USER = [{"role": "user", "content": "hi"}]

BIG = "{% set big = 'x' * 100000 %}"
NS = "{% set ns = namespace(a='xx', t=(1,), u=(1,), n=3) %}"
# Two equal tuples that take a few hundred bytes, and have 2^50 leaves.
TREES = NS + "{% for _ in range(50) %}{% set ns.t = (ns.t, ns.t) %}{% set ns.u = (ns.u, ns.u) %}{% endfor %}"


def often(body):
    return "{% for i in range(99999) %}" + body + "{% endfor %}"


def shown(*expressions, after=""):
    return [after + "{{ " + expression + " }}" for expression in expressions]


GREEDY = [
    often(often("")),
    often("{% for j in range(99999) if false %}{% endfor %}"),
    often("x" * 100000),
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% for i in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
    *(
        NS + often("{% set ns.a = " + grown + " %}")
        for grown in ["ns.a + ns.a", "ns.a ~ ns.a", "[ns.a] | string"]
    ),
    NS + often("{% set ns.t = ns.t + ns.t %}"),
    NS + often("{% set ns.n = ns.n * ns.n %}"),
    NS + often("{% set ns.a %}{{ ns.a }}{{ ns.a }}{% endset %}"),
    NS + "{% for _ in range(1000) %}{% set ns.t = (ns.t,) %}{% endfor %}{{ {ns.t: 1} }}",
    BIG + NS + often("{% set ns.t = (ns.t, big[1:]) %}"),
    BIG + "{% set all %}" + often("{% filter default(big, true) %}{% endfilter %}") + "{% endset %}",
    BIG + often("{{ 'y' in big }}"),
    BIG + often("{{ cycler(*big) is none }}"),
    *shown(
        "'x' * 1000000000",
        "1000000000 * [1]",
        "9 ** 999999999",
        "9 ** 9 ** 9",
        "('f' * 99999) | int(base=16)",
    ),
    *shown("'x' | center(1000000000)", "'a\nb' | indent(1000000000)", "[[1]] | tojson(indent=1000000000)"),
    *shown("[1] | batch(1000000000, 0) | list", "[1] | slice(1000000000) | list", "1 | round(-1000000000)"),
    *shown("'%1000000000s' % 1", "'%.1000000000f' | format(1)", "'%((a)b)1000000000s' % {'(a)b': 1}"),
    *shown("'{:1000000000}'.format(1)", "'%1000000000d' is odd", "0x" + "f" * 1000),
    *shown("'x'.ljust(1000000000)", "'x'.zfill(1000000000)", "['x'] | map('center', 1000000000) | list"),
    *shown("range(99999) | join(big)", "big.join(big)", "big | replace('x', big)", after=BIG),
    *shown("big | wordwrap(1, wrapstring=big)", "('a.com ' * 9999) | urlize(rel=big)", after=BIG),
    *shown("big.replace('', big)", "('\n' * 99999) | indent(big, blank=true)", "big.strip(big)", after=BIG),
    *shown("('{0}' * 9999).format(big)", "('%(a)s' * 9999) % {'a': big}", "[big] * 99999", after=BIG),
    *shown("range(99999) | list | tojson(separators=(big, big))", "strftime_now(big * 9)", after=BIG),
    *shown(
        "([namespace(a=big)] * 9999) | join(attribute='a')", "([[1] * 99] * 9999) | sum(start=[])", after=BIG
    ),
    *shown(
        "[[big]] | sort(attribute='0,' * 99999 ~ '0')", "([(big | safe).upper] * 99999) | string", after=BIG
    ),
    *shown(
        "ns.t", "ns.t ~ ''", "ns.t == ns.u", "ns.t in [ns.u]", "ns.t is eq ns.u", "{ns.t: 1}", after=TREES
    ),
    *shown(
        "{}[ns.t]", "{}.get(ns.t)", "ns.t | tojson", "[ns.t] | select | join", "'%s' % [ns.t]", after=TREES
    ),
    *shown("raise_exception(ns.t)", "{1: 1}.keys() - [ns.t] | select", "[ns.t, ns.u] | max", after=TREES),
    "x" * 300000,
    "{{ 1 }}" * 2100,
    "{{ [" + ", ".join(f"v{i}" for i in range(1001)) + "] }}",
    "".join(f"{{% macro m{i}() %}}" for i in range(50)) + "{% endmacro %}" * 50,
]
# What has no price is refused outright, each for its own cause.
UNPRICED = {
    "{% if false %}{% include 'other' %}{% endif %}": "it uses include",
    "{{ lipsum(1000000000) }}": "'lipsum' is undefined",
    "{{ '\t'.expandtabs(1000000000) }}": "it calls expandtabs, which templates may not",
    "{{ (1).to_bytes(1000000000) }}": "it calls to_bytes, which templates may not",
    "{{ '%*s' % (1000000000, 1) }}": r"a format takes no \* as a width",
    "{{ '{:{}}'.format(1, 1000000000) }}": "format takes only plain fields",
    "{{ dict.fromkeys('ab') }}": "'function object' has no attribute 'fromkeys'",
    "{{ [1] | map('pay a fee', -1000000000) | list }}": "there is no filter named 'pay a fee'",
    "{{ " + "(" * 5000 + ")" * 5000 + " }}": "maximum recursion depth exceeded",
    "{{ 1" + " + 1" * 1000 + " }}": "maximum recursion depth exceeded",
    TREES + "{{ dict([[ns.t, 1] | select]) }}": "a value holds an iterator",
    TREES + "{{ '{0.t}'.format(ns) }}": "format takes only plain fields",
    TREES + "{% for t in [1, ns.t] %}{{ loop | join }}{% endfor %}": "only a macro may be given `loop`",
}


@pytest.mark.parametrize("source", ["{{ 'x' * 1000000000 }}", often(often(""))], ids=["memory", "time"])
def test_a_greedy_template_fails_chat_only(load, tmp_path, source):
    engine = load(tiny.build(tmp_path / "greedy.gguf", "llama", {"tokenizer.chat_template": source}))
    with pytest.raises(StrataError, match=r"greedy\.gguf's chat template failed: .*limit of .*--raw"):
        engine.generate("hi")
    assert engine.render("hi", raw=True) == [*b"hi"]


@pytest.mark.parametrize("source", [*GREEDY, *UNPRICED], ids=lambda source: source[-60:])
def test_every_way_to_be_greedy_is_refused(source, monkeypatch):
    monkeypatch.setattr(sandbox, "LEAST_BUDGET", 1 << 19)  # to be quick
    monkeypatch.setattr(sandbox, "MAX_STRING", 1 << 19)
    monkeypatch.setattr(sandbox, "MAX_NODES", 2000)
    message = f"template failed: {UNPRICED[source]}" if source in UNPRICED else "limit|deep"

    def render():
        with pytest.raises(StrataError, match=message):
            ChatTemplate(source, TOKENIZER).render(USER)

    assert allocates_under(20e6, render)


def test_a_namespace_does_not_write_out_what_it_holds():
    assert ChatTemplate(TREES + "{{ [ns] }}", TOKENIZER).render(USER) == "[<Namespace>]"


# The habits of real templates: text that grows in a namespace, a search of the rest for each message, and recursion.
BUSY = """
{%- macro spell(value) -%}
  {%- if value is mapping -%}
    {%- for key, item in value | dictsort -%}{{ key }}:{{ spell(item) }}{{ ',' if not loop.last }}{%- endfor -%}
  {%- elif value is iterable and value is not string -%}[{{ value | map('string') | join(', ') }}]
  {%- else -%}{{ value | tojson }}{%- endif -%}
{%- endmacro -%}
{%- set ns = namespace(calls='', seen=[]) -%}
{%- for message in messages if message.role in ['user', 'assistant'] -%}
  {%- for later in messages[loop.index:] -%}
    {%- if later['role'] == 'tool' and later.content.startswith('stop') %}!{% endif -%}
  {%- endfor -%}
  {{ '<%s %03d>' % (message.role | upper, loop.index0) + loop.cycle('a', 'b') }}
  {{- message.content.split('</think>')[-1].lstrip('\\n') | replace('word', 'term') | trim | indent(2) }}
  {%- for call in message.get('tool_calls', []) -%}
    {%- set ns.calls = ns.calls ~ '{}={name}'.format(loop.index * 2 ** 3 // 3 - 1, name=call.name) -%}
    {%- set ns.seen = ns.seen + [call.name] -%}
    {{ spell(call) }}{{ call | tojson(indent=2) }}
  {%- endfor -%}
{%- endfor -%}
{%- filter lower %}{{ ns.calls }} END{% endfilter -%}
{{ ns.seen | unique | sort | reverse | list }} {{ 'a' in ns.seen | map('first') }} {{ 1 < 2 <= 2 }}
{{ (messages | selectattr('role', 'equalto', 'user') | reverse)[0].content[:9] }} {{ dict(a=1, **{'b': 2}) }}
"""


def test_a_long_conversation_renders_as_in_plain_jinja_on_any_thread(monkeypatch):
    monkeypatch.setattr(sandbox, "LEAST_BUDGET", 0)  # so it must earn what it needs
    messages = []
    for i in range(100):
        call = {"name": f"tool{i % 7}", "arguments": {"path": "a/b", "lines": [1, i], "how": {"fast": None}}}
        messages += [
            {"role": "user", "content": "a word\n" * 20},
            {"role": "assistant", "content": "why</think>\n\nso", "tool_calls": [call]},
            {"role": "tool", "content": "stop" if i % 9 else "go"},
        ]
    plain = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    plain.policies["json.dumps_kwargs"] = {}
    want = plain.from_string(BUSY).render(messages=messages)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(ChatTemplate(BUSY, TOKENIZER).render, [messages] * 2)) == [want] * 2


ORDINARY = """
-3 | abs; s | attr('upper') is callable; l | batch(linecount=2, fill_with=0) | list; s | capitalize
s | center(width=20); l | count; x | d(1); '' | default('a', boolean=true)
d | dictsort(by='value', reverse=true); s | e; s | escape; 1e6 | filesizeformat; l | first; '1.5' | float
s | forceescape; '%s-%5.2f' | format(1, 2); '%(a)s' | format(a=1); ms | groupby('role', default='x') | list
s | indent(width='>', first=true); 'ff' | int(base=16); d | items | list; ms | join(d=',', attribute='role')
l | last; l | length; s | list; s | lower; l | map('string') | list; l | max
ms | map(attribute='a', default=1) | list; ms | min(attribute='role'); d | pprint; [1] | random
l | reject('odd') | list; ms | rejectattr('a') | list; s | replace(old='a', new='b', count=1)
11 | replace(1, 2); s | reverse; 2.55 | round(1, 'floor'); (s | safe) + '<'; l | select('>', 1) | list
ms | selectattr('role', 'in', ['user']) | list; l | slice(slices=2) | list
ms | sort(attribute='role,content'); l | string; l | sum(start=1); [l, l] | sum(start=[]); s | title
s | trim(chars='a'); s | truncate(5, leeway=0); l | unique | list; s | upper; d | urlencode; s | wordcount
d | xmlattr; x | join; x | list; x | trim; x | length; x ~ s; none | string; 4 is divisibleby(num=2)
2 is in(seq=l); 2 is even; s is lower; 'e' is filter; s.split(); s.split(sep='a', maxsplit=1)
s.rsplit(' ', 1); s.splitlines(); s.strip(none); s.rfind('a', 1, 5); s.zfill(20); s.ljust(20, '.')
s.startswith(('a', 'b'), 0); '-'.join(l | map('string')); '{0!r:>9}{a}'.format(s, a=1); s.partition('a')
d.get('z', 1); d.keys() - ['a']; d.values() | list; d.copy(); l.index(2); s.count('a')
dict([('a', 1)], b=2); 7 % 4; range(3, 0, -1) | list; cycler(1, 2).next(); joiner()(); namespace(d, c=3).c
2 ** -1; 2 ** 100; 1.5 * 2; true * 'a'; 'a' * -1; s | wordwrap(3); s | striptags; s | urlize
"""


def test_ordinary_expressions_mean_what_they_do_in_plain_jinja():
    names = "{% set s, l, d, ms = 'a <b>\\nca', [2, 1, 2], {'a': 2, 'b': 1}, messages %}"
    source = names + "|".join(shown(*ORDINARY.strip().replace("\n", ";").split(";")))
    want = jinja2.Environment().from_string(source).render(messages=USER)
    assert ChatTemplate(source, TOKENIZER).render(USER) == want
