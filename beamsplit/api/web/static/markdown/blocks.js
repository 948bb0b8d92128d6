// Reads Markdown's blocks. Each reader takes the lines and a start, and gives a view and its end.

const DEEPEST = 12;
const MOST_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/s;
const UNDERLINE = /^ {0,3}(?:(={3,})|-{3,}) *$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|(\d{1,9})[.)])( {1,4}|$)/;
const TASK = /^\[([ xX])\] /;

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const dedented = (line, width) => line.slice(Math.min(width, indentOf(line)));

// Gives each block's view and first line. `unfinished` says that the last line may go on.
function blocks(lines, unfinished = false, depth = 0) {
  const readers = depth < DEEPEST ? [fenced, indented, heading, rule, quote, list, table, paragraph] : [paragraph];
  const context = { depth, isOpen: (end) => unfinished && end >= lines.length };
  const found = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let block;
    for (const reader of readers) block ||= reader(lines, start, context);
    found.push({ start, view: block.view });
    start = block.end;
  }
  return found;
}

function nested(lines, end, { depth, isOpen }) {
  return blocks(lines, isOpen(end), depth + 1).map(({ view }) => view);
}

// The first line from `start` on that does not belong.
function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

// "1984. It was" in the middle of a paragraph starts no list, and nor does a lone dash.
function interrupts(line) {
  const item = ITEM.exec(line);
  if (item && item[0] !== line && (item[3] ?? "").length < 3) return true;
  return [FENCE, HEADING, RULE, QUOTE].some((pattern) => pattern.test(line));
}

function fenced(lines, start, { isOpen }) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const isFenceLike = (line) => indentOf(line) < indent.length + 4 && !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, start + 1, (line) => !(isFenceLike(line) && line.includes(fence)));
  const body = lines.slice(start + 1, end).map((line) => dedented(line, indent.length));
  if (isOpen(end) && body.length && isFenceLike(body.at(-1))) body.pop();
  return { view: codeBlock(body.join("\n"), language), end: end + 1 };
}

function indented(lines, start) {
  if (indentOf(lines[start]) < 4 || ITEM.test(lines[start])) return null;
  const end = endOf(lines, start, (line) => isBlank(line) || indentOf(line) >= 4);
  return { view: codeBlock(lines.slice(start, end).map((line) => line.slice(4)).join("\n").trimEnd(), ""), end };
}

function codeBlock(code, language) {
  const onclick = ({ currentTarget: button }) => copyWith(button, code, button.parentNode.nextSibling);
  return h("div", { class: "listing" },
    h("div", {},
      h("span", {}, language.slice(0, 30)),
      h("button", { type: "button", class: "copy", "aria-label": "Copy the code", onclick }, "Copy")),
    h("pre", { tabindex: 0 }, h("code", {}, highlighted(code, language))));
}

// The page has the first two levels of heading.
function title(level, children) {
  return h(`h${Math.min(level + 2, 6)}`, {}, children);
}

function heading(lines, start, { isOpen }) {
  const [, signs, text] = HEADING.exec(lines[start]) ?? [];
  if (!signs) return null;
  return { view: title(signs.length, inline(text.trim().replace(/ #+$/, ""), isOpen(start + 1))), end: start + 1 };
}

function rule(lines, start) {
  return RULE.test(lines[start]) && { view: h("hr"), end: start + 1 };
}

function quote(lines, start, context) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && { view: h("blockquote", {}, nested(inner, end, context)), end };
}

function list(lines, start, context) {
  const first = ITEM.exec(lines[start]);
  if (!first) return null;
  const isSibling = (item) => item && !item[3] === !first[3] && !RULE.test(item.input);
  const items = [];
  let end = start;
  for (let item = first; isSibling(item); item = ITEM.exec(lines[end] ?? "")) {
    // Models often indent by two under "1.", where the standard asks for three.
    const isInside = (line) => isBlank(line) || line[0] === "\t" || indentOf(line) >= item[1].length + 2;
    const runsOn = (line, at) => !isBlank(lines[at - 1]) && !ITEM.test(line) && !interrupts(line) && !headsTable(lines, at);
    const after = endOf(lines, end + 1, (line, at) => isInside(line) || runsOn(line, at));
    const rest = lines.slice(end + 1, after).map((line) => (line[0] === "\t" ? line.slice(1) : dedented(line, item[0].length)));
    const text = lines[end].slice(item[0].length);
    const task = TASK.exec(text);
    const box = task && h("input", { type: "checkbox", disabled: "", checked: task[1] !== " " && "", "aria-label": "Done" });
    items.push(h("li", {}, box, nested([text.replace(TASK, ""), ...rest], after, context)));
    end = after;
  }
  return { view: first[3] ? h("ol", { start: Number(first[3]) }, items) : h("ul", {}, items), end };
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function headsTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return false;
  const rules = cellsOf(lines[start + 1]);
  return rules.length <= MOST_COLUMNS && rules.length === cellsOf(lines[start]).length
    && rules.every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, start, { isOpen }) {
  if (!headsTable(lines, start)) return null;
  const sides = cellsOf(lines[start + 1]).map((cell) => cell.endsWith(":") && (cell[0] === ":" ? "centre" : "right"));
  const end = endOf(lines, start + 2, (line) => line.includes("|") && !interrupts(line));
  const row = (tag, at) => {
    const cells = cellsOf(lines[at]);
    // Cells past the last column stay in it, so that nothing the model wrote is lost.
    cells.push(cells.splice(sides.length - 1).join(" | "));
    // A cell has no other way to break a line.
    const content = (cell) => inline(cell.replace(/<br ?\/?>/g, "\n"), isOpen(at + 1));
    return h("tr", {}, cells.map((cell, column) => h(tag, { class: sides[column] }, content(cell))));
  };
  const rows = lines.slice(start + 2, end).map((_, index) => row("td", start + 2 + index));
  const view = h("table", {}, h("thead", {}, row("th", start)), h("tbody", {}, rows));
  return { view: h("div", { class: "table", tabindex: 0 }, view), end };
}

function paragraph(lines, start, { isOpen }) {
  const goesOn = (line, at) => !isBlank(line) && !interrupts(line) && !UNDERLINE.test(line) && !headsTable(lines, at);
  const end = endOf(lines, start + 1, goesOn);
  const children = inline(lines.slice(start, end).join("\n").trim(), isOpen(end));
  const underline = end === start + 1 && UNDERLINE.exec(lines[end] ?? "");
  if (underline) return { view: title(underline[1] ? 1 : 2, children), end: end + 1 };
  return { view: h("p", {}, children), end };
}
