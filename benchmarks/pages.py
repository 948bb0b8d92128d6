"""The CPU that the playground spends to draw a long reply as it streams in, in Chromium.

Run it with `python -m benchmarks.pages`, after `make test-browser`."""

from beamsplit.api.web.bundle import STATIC, Bundle
from beamsplit.api.web.pages import MARKDOWN
from tests.support.browser import chromium

CHARACTERS = 40_000
# As at 600 tokens a second, drawn 30 times a second.
CHARACTERS_A_DRAW = 80
SENTENCE = "The **cache** holds `n` blocks, so a *long* turn is [read once](https://example.com). "
CODE = 'def area(r):\n    """A disc\'s."""\n    return 3.14 * r**2  # roughly\n'
REPLIES = {
    "Headings, paragraphs, lists and code": (
        "",
        f"## Step\n\n{SENTENCE * 4}\n\n- {SENTENCE}\n- {SENTENCE}\n\n```python\n{CODE}```\n\n",
    ),
    "One listing": ("```python\n", CODE),
    "One list": ("", f"- {SENTENCE}\n"),
    "One table": ("| Step | What | Cost |\n|---|---|--:|\n", f"| 7 | {SENTENCE}| 12 ms |\n"),
    "Maths": ("", "So $a_i^2$ grows as\n\n$$\\sum_{i=1}^n \\frac{x_i}{\\sqrt{i}}$$\n\n"),
}
STREAM = """([text, step]) => {
  const view = new MarkdownView(document.body.appendChild(document.createElement("div")));
  view.node.className = "markdown";
  for (let end = step; end <= text.length; end += step) {
    view.text = text.slice(0, end);
    view.draw(true);
    view.node.scrollHeight; // The page reads this too, which lays the reply out.
  }
}"""


def time_draws(browser, script: str, style: str, text: str) -> float:
    """Gives the mean CPU time of one draw, in ms."""
    with browser.new_context() as context:
        page = context.new_page()
        page.set_content(f"<!doctype html><style>{style}</style>")
        page.evaluate(f"() => {{ {script}\nwindow.MarkdownView = MarkdownView; }}")
        (tools := context.new_cdp_session(page)).send("Performance.enable")

        def read_cpu_s() -> float:
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "ThreadTime")

        before_s = read_cpu_s()
        page.evaluate(STREAM, [text, CHARACTERS_A_DRAW])
        return 1000 * (read_cpu_s() - before_s) / (len(text) // CHARACTERS_A_DRAW)


def main() -> None:
    script = Bundle("playground/index.html", [], MARKDOWN).script
    style = (STATIC / "markdown" / "style.css").read_text("utf-8")
    print(f"| A reply of {CHARACTERS:,} characters | CPU for each draw, ms |\n|---|---|")
    with chromium() as browser:
        for name, (start, piece) in REPLIES.items():
            text = (start + piece * (CHARACTERS // len(piece) + 1))[:CHARACTERS]
            print(f"| {name} | {time_draws(browser, script, style, text):.1f} |", flush=True)


if __name__ == "__main__":
    main()
