"""The Markdown renderer by itself."""

import html
import random

import pytest

from beamsplit.api.web.bundle import Bundle
from beamsplit.api.web.pages import MARKDOWN

HARNESS = """
window.drawn = (text, unfinished = false) => {
  const view = Object.assign(new MarkdownView(document.createElement("div")), { text });
  view.draw(unfinished);
  return view.node;
};
window.MarkdownView = MarkdownView;
window.plain = (text, unfinished) => {
  const node = window.drawn(text, unfinished);
  const hidden = ["title", "target", "rel", "tabindex", "aria-label", "dir"];
  for (const bar of node.querySelectorAll(".listing > div")) bar.remove();
  for (const math of node.querySelectorAll("math")) math.replaceWith(math.textContent);
  for (const each of node.querySelectorAll("*")) {
    for (const name of hidden) each.removeAttribute(name);
  }
  for (const wrap of node.querySelectorAll("div, span:not([class])")) {
    wrap.replaceWith(...wrap.childNodes);
  }
  return node.innerHTML;
};
"""
URL = "https://example.com/a"
INLINE = {
    "**b** *i* __b__ _i_": "<strong>b</strong> <em>i</em> <strong>b</strong> <em>i</em>",
    "***both*** ~~old~~ ~5": "<em><strong>both</strong></em> <del>old</del> ~5",
    "*a **b** c* **a *b***": "<em>a <strong>b</strong> c</em> <strong>a <em>b</em></strong>",
    "*a**b**c*": "<em>a<strong>b</strong>c</em>",
    "**Step (1)**: go": "<strong>Step (1)</strong>: go",
    "这是**“重点”**内容": "这是<strong>“重点”</strong>内容",
    "max_new_tokens, 2*3*4, 2**8 and a * b * c": "max_new_tokens, 2*3*4, 2**8 and a * b * c",
    "**never closed, `nor this": "**never closed, `nor this",
    "`*a*` `` ` ``": "<code>*a*</code> <code>`</code>",
    r"\*a\* C:\temp": r"*a* C:\temp",
    r"\(a*b*c\)": '<span class="formula">a\u2217b\u2217c</span>',
    r"$\no{a}$, $5 and $6": r'<span class="formula"><code>$\no{a}$</code></span>, $5 and $6',
    "[1]: a-source": "[1]: a-source",
    "one\r\ntwo": "one<br>two",
    "list[0] and [x] (y)": "list[0] and [x] (y)",
    f'[*a*]({URL}_(b) "t")': f'<a href="{URL}_(b)"><em>a</em></a>',
    f"(see {URL}_b_c).": f'(see <a href="{URL}_b_c">{URL}_b_c</a>).',
    f"<{URL}>": f'<a href="{URL}">{URL}</a>',
    f"[{URL}]({URL}b)": f'<a href="{URL}b">{URL}</a>',
    f"![cat]({URL}.png)": f'<a href="{URL}.png">Image: cat</a>',
    "<b>x</b> &amp; <!-- y -->": html.escape("<b>x</b> &amp; <!-- y -->"),
}
BLOCKS = {
    "# A\n## B ##\nC\n===\n#tag": "<h3>A</h3><h4>B</h4><h3>C</h3><p>#tag</p>",
    "a\n\n* * *\nb": "<p>a</p><hr><p>b</p>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "3. a\n  - b\n\n4. c\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li></ol>'
        '<ol start="4"><li><p>c<br>d</p></li></ol>'
    ),
    "1. a\n  - b\n\n- c": (
        "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li></ol><ul><li><p>c</p></li></ul>"
    ),
    "- a\n\t- b": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul>",
    "- [x] a": '<ul><li><input type="checkbox" disabled="" checked=""><p>a</p></li></ul>',
    "In\n1984. It was": "<p>In<br>1984. It was</p>",
    "- a\n  ```\n  b\n\n   c\n  ```": "<ul><li><p>a</p><pre><code>b\n\n c</code></pre></li></ul>",
    "````md\n```\n\t*a*\n```\n````\nb": "<pre><code>```\n\t*a*\n```</code></pre><p>b</p>",
    "a\n\n    b\n\nc": "<p>a</p><pre><code>b</code></pre><p>c</p>",
    "```py\nif '#': # 1\n```": (
        '<pre><code><span class="keyword">if</span> <span class="string">\'#\'</span>: '
        '<span class="comment"># 1</span></code></pre>'
    ),
    "```constructor\nif\n```": "<pre><code>if</code></pre>",
    "a | b\n-|-:\n`x\\|y` | 1<br>2 | 3": (
        '<table><thead><tr><th>a</th><th class="right">b</th></tr></thead><tbody>'
        '<tr><td><code>x|y</code></td><td class="right">1<br>2 | 3</td></tr></tbody></table>'
    ),
}
UNFINISHED = {
    "a **b": "<p>a <strong>b</strong></p>",
    "a **b*": "<p>a <strong>b</strong></p>",
    "a **": "<p>a </p>",
    "a `b": "<p>a <code>b</code></p>",
    "[a](https://exam": "<p>a</p>",
    "**a\n\nb": "<p>**a</p><p>b</p>",
    "```\na\n``": "<pre><code>a</code></pre>",
}
PIECES = [
    *("\n", "\n", "\n\n", " ", "  ", "\t", "word", "*", "**", "_", "~~", "`", "```", "\\", "$$"),
    *(
        "# ",
        "- ",
        "1. ",
        "> ",
        "|",
        "a|b\n-|-\n",
        "---",
        "[",
        "![",
        "]",
        "](",
        ")",
        "<",
        ">",
        "\r\n",
    ),
    *(URL, "javascript:alert(1)", "<script>", '" onclick="x', "<img src=x>", "&lt;", "🌍"),
]
TAGS = "p br h3 h4 h5 h6 hr em strong del code pre span div a ul ol li input blockquote button "
TAGS += "table thead tbody tr th td"


@pytest.fixture(scope="module")
def page(browser):
    page = browser.new_page()
    page.set_content("<!doctype html>")  # Temml needs standards mode.
    script = Bundle("playground/index.html", [], MARKDOWN).script
    page.evaluate(f"() => {{ {script}\n{HARNESS} }}")
    return page


def plain(page, text, unfinished=False):
    return page.evaluate("([text, unfinished]) => plain(text, unfinished)", [text, unfinished])


def soup(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PIECES, k=40)) for _ in range(count)]


@pytest.mark.parametrize("text", INLINE)
def test_marks_within_a_paragraph(page, text):
    assert plain(page, text) == f"<p>{INLINE[text]}</p>"


@pytest.mark.parametrize("text", BLOCKS)
def test_blocks(page, text):
    assert plain(page, text) == BLOCKS[text]


@pytest.mark.parametrize("text", UNFINISHED)
def test_a_half_streamed_reply_looks_as_it_will(page, text):
    assert plain(page, text, unfinished=True) == UNFINISHED[text]


@pytest.mark.parametrize(
    "address",
    [
        *("javascript:alert(1)", "JaVaScRiPt:alert(1)", "<java\tscript:x>", "<\x01javascript:x>"),
        *("data:text/html,x", "file:///a", "blob:x", "/v1/models", "//example.com"),
        "https://bank.example@example.com",
    ],
)
def test_only_a_plain_web_address_becomes_a_link(page, address):
    shown = f"({html.escape(address.strip('<>'))})"
    assert plain(page, f"[a]({address}) ![b]({address})") == f"<p>a {shown} Image: b {shown}</p>"


def test_no_text_makes_an_element_or_a_link_that_it_should_not(page):
    found = page.evaluate(
        """texts => texts
          .flatMap((text) => [...drawn(text).querySelectorAll(":not(math, math *)")])
          .map((node) => [node.localName, node.getAttributeNames(), node.protocol, node.rel])""",
        soup(1000),
    )
    assert {tag for tag, *_ in found} <= set(TAGS.split())
    names = {name for _, names, *_ in found for name in names}
    assert not {name for name in names if name.startswith(("on", "src", "style"))}
    links = {(protocol, rel) for tag, _, protocol, rel in found if tag == "a"}
    assert links == {("https:", "noopener noreferrer")}


def test_a_reply_looks_the_same_wherever_its_chunks_were_cut(page):
    differing = page.evaluate(
        """texts => texts.filter((text) => {
          const view = new MarkdownView(document.createElement("div"));
          for (const character of text) {
            view.text += character;
            view.draw(true);
          }
          view.draw(false);
          return !view.node.isEqualNode(drawn(text));
        })""",
        ["\n\n".join([*INLINE, *BLOCKS]), *soup(500)],
    )
    assert differing == []


def test_streaming_keeps_the_nodes_that_are_already_there(page):
    assert page.evaluate(
        """() => {
          const view = new MarkdownView(document.createElement("div"));
          view.text = "one\\n\\n```\\ntwo";
          view.draw(true);
          const text = view.node.querySelector("code").firstChild;
          const nodes = [text, ...view.node.querySelectorAll("*")];
          view.text += " three\\n```\\n" + "more\\n\\n".repeat(50);
          view.draw(true);
          return nodes.every((node) => view.node.contains(node)) && view.settled.length === 50;
        }"""
    )


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "piece", ["*a ", "*a _b ", "[", "[a](", "![[", "> ", "- ", "1. ", "`a``", r"\(", "<http:", " "]
)
def test_a_reply_that_loops_neither_hangs_nor_overflows_the_stack(page, piece):
    text = f"{piece * 100_000}end{' b_ a*' * 1000}"
    assert "end" in page.evaluate("text => drawn(text).textContent", text)
