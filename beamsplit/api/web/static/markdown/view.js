// Shows Markdown as it streams in. It draws marked's tokens, and never its HTML.

// New text can join the last block to the one before it, but cannot change any earlier one.
const UNSETTLED_BLOCKS = 2;
const DEEPEST = 24;
const ALIGNMENTS = { right: "right", center: "centre" };

// A link goes only to a full web or mail address, and not to one that hides its host behind a name.
function link({ href, text }, children) {
  const url = URL.canParse(href) && new URL(href);
  if (!url || !["http:", "https:", "mailto:"].includes(url.protocol) || url.username || url.password) {
    return h("span", {}, children, href && text !== href && ` (${href})`);
  }
  return h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function listing(code, language) {
  const onclick = ({ target }) => copyWith(target, code, target.parentNode.nextSibling);
  return h("div", { class: "listing", dir: "ltr" },
    h("div", {}, h("span", {}, language), h("button", { class: "copy", "aria-label": "Copy the code", onclick }, "Copy")),
    h("pre", { tabindex: 0 }, h("code", {}, highlighted(code, language))));
}

// Temml draws into the element itself. TeX that it cannot read is shown as it was written.
class Formula extends preact.Component {
  shouldComponentUpdate = ({ raw }) => raw !== this.props.raw;

  render({ raw, tex, isBlock }) {
    const typeset = (node) => {
      try {
        if (node) temml.render(tex, node, { displayMode: isBlock, throwOnError: true, maxSize: [20, 200] });
      } catch {
        node.replaceChildren(element("code", {}, raw));
      }
    };
    return h("span", { class: isBlock ? "formula display" : "formula", dir: "ltr", ref: typeset });
  }
}

// marked drops a row's cells beyond the header's. Here they join its last cell.
function rowsOf({ raw, header, rows }) {
  return rows.map((cells, index) => {
    const all = raw.split("\n")[index + 2].trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    if (all.length <= header.length) return cells;
    const rest = all.slice(header.length - 1).join("|").trim();
    return cells.with(-1, { ...cells.at(-1), tokens: marked.Lexer.lexInline(rest, markdown.defaults) });
  });
}

function viewOf(token, depth = 0) {
  if (depth > DEEPEST) return token.raw;
  const inside = ({ tokens } = token) => tokens.map((each) => viewOf(each, depth + 1));
  // A block takes its direction from its first letters, and what it holds follows it.
  const own = depth ? {} : { dir: "auto" };
  const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, { class: ALIGNMENTS[cell.align] },
    inside(cell).flatMap((view) => (typeof view === "string" ? view.split(/(<br ?\/?>)/) : view))
      .map((view) => (/^<br ?\/?>$/.test(view) ? h("br") : view)))));
  switch (token.type) {
    case "space": return "";
    case "paragraph": case "alone": return h("p", own, inside());
    case "heading": return h(`h${Math.min(6, token.depth + 2)}`, own, inside());
    case "blockquote": return h("blockquote", own, inside());
    case "code": return listing(token.text, /\S*/.exec(token.lang ?? "")[0]);
    case "list":
      if (!token.items.length) return "";
      return h(token.ordered ? "ol" : "ul", { ...own, start: token.start > 1 || token.start === 0 ? token.start : undefined },
        token.items.map((item) => h("li", {}, inside(item))));
    case "checkbox": return h("input", { type: "checkbox", disabled: true, defaultChecked: token.checked });
    case "table":
      return h("div", { ...own, class: "table", tabindex: 0 }, h("table", {},
        h("thead", {}, row("th", token.header)), h("tbody", {}, rowsOf(token).map((cells) => row("td", cells)))));
    case "hr": case "br": return h(token.type);
    case "strong": case "em": case "del": return h(token.type, {}, inside());
    case "codespan": return h("code", {}, token.text);
    case "math": return h(Formula, token);
    case "link": return link(token, inside());
    // An image becomes a link, since loading it would tell its host what the model chose to tell.
    case "image": return link(token, `Image: ${token.text || token.href}`);
    case "escape": return token.text;
    default: return token.tokens ? h("p", {}, inside()) : token.raw;
  }
}

class MarkdownView {
  text = "";
  settled = []; // The views of blocks that cannot change. They are not read again.
  settledLength = 0;

  constructor(node) {
    this.node = node;
  }

  draw(unfinished) {
    // Some models open with a space, which belongs in the history but not on the page.
    const tail = this.text.trimStart().replace(/\r\n?/g, "\n").slice(this.settledLength);
    let tokens = readBlocks(tail);
    // Blocks settle only at a blank line, across which no mark reaches.
    const starts = tokens.flatMap(({ type }, index) => (tokens[index - 1]?.type === "space" && type !== "space" ? index : []));
    const settling = tokens.slice(0, starts.at(-UNSETTLED_BLOCKS) ?? 0);
    const source = settling.map(({ raw }) => raw).join("");
    const rest = tail.startsWith(source) ? tail.slice(source.length) : tail;
    if (rest !== tail) {
      this.settled.push(...settling.map((token) => viewOf(token)).filter(Boolean));
      this.settledLength += source.length;
      tokens = tokens.slice(settling.length);
    }
    const mended = tokens.at(-1)?.type === "code" ? rest.replace(/\n {0,3}`{1,2}$/, "") : closeMarks(rest);
    if (unfinished && mended !== rest) tokens = readBlocks(mended);
    patch(this.node, [...this.settled, ...tokens.map((token) => viewOf(token)).filter(Boolean)]);
  }
}
