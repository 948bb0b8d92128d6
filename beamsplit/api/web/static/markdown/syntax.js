// Reads a reply with marked. It adds maths, and keeps as text whatever Markdown would swallow.

// marked's time grows with the square of a paragraph's length, so a longer one is left as it is.
const LONGEST_PARSED = 10_000;
const MATH_BLOCK = /^ {0,3}(?:\$\$(?<dollars>(?:(?!\$\$|\n\n)[^])*)(?<end>\$\$)?|\\\[(?<brackets>(?:(?!\\\]|\n\n)[^])*)(?<close>\\\])?) *(?=\n|$)/;
// As in Pandoc, a lone dollar sign opens before a non-space, and closes after one and before no digit.
const MATH = /^(?:\$\$(?<a>[^$]+)\$\$|\\\[(?<b>[^]+?)\\\]|\\\((?<c>[^]+?)\\\)|\$(?![\s$])(?<d>(?:\\.|[^\\$\n])+)(?<!\s)\$(?!\w))/;
// Chinese and Japanese put no space beside a mark, which Markdown needs next to punctuation.
const UNSPACED_STRONG = /^\*\*(?=\p{P})(?!\*)([^*\n]*[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}][^*\n]*)\*\*|^\*\*([^*\n]+(?<=[^\0-\x7f])(?<=\p{P}))\*\*/u;

function rule(level, start, tokenizer) {
  const find = (source) => {
    const at = source.slice(0, LONGEST_PARSED).search(start);
    return at < 0 ? undefined : at;
  };
  return { name: tokenizer.name, level, tokenizer, ...(start && { start: find }) };
}

const asText = (raw) => ({ type: "verbatim", raw });

const markdown = new marked.Marked({
  gfm: true,
  breaks: true,
  // marked tries the last of these first. A block of type "alone" is a paragraph that it joins to no other.
  extensions: [
    rule("block", /\n {0,3}(?:\$\$|\\\[)/, function mathBlock(source) {
      const { 0: raw, groups } = MATH_BLOCK.exec(source.slice(0, LONGEST_PARSED)) ?? {};
      if (!raw) return undefined;
      const tex = groups.dollars ?? groups.brackets;
      return { type: "alone", raw, tokens: [groups.end || groups.close ? { type: "math", raw, tex, isBlock: true } : asText(raw)] };
    }),
    rule("block", null, function longLine(source) {
      const [raw] = source.length > LONGEST_PARSED && !source.slice(0, LONGEST_PARSED).includes("\n") ? /.*/.exec(source) : [];
      return raw && { type: "alone", raw, tokens: [asText(raw)] };
    }),
    rule("inline", /[$\\]/, function math(source) {
      const { 0: raw, groups: { a, b, c, d } = {} } = MATH.exec(source) ?? {};
      return raw && { type: "math", raw, tex: a ?? b ?? c ?? d, isBlock: Boolean(a ?? b) };
    }),
    rule("inline", null, function unspacedStrong(source) {
      const [raw, one, other] = UNSPACED_STRONG.exec(source) ?? [];
      return raw && { type: "strong", raw, tokens: this.lexer.inlineTokens(one ?? other) };
    }),
    // Stars between digits multiply, and one tilde means "about".
    rule("inline", null, function arithmetic(source, before) {
      const [raw] = /\d$/.test(before.at(-1)?.raw) && /^\*\*?(?=\d)/.exec(source) || /^~(?!~)/.exec(source) || [];
      return raw && asText(raw);
    }),
    rule("inline", null, function longParagraph(source) {
      return source.length > LONGEST_PARSED ? asText(source) : undefined;
    }),
  ],
  // HTML stays text, and so does a line such as "[1]: a source", which would otherwise vanish.
  tokenizer: { html: () => undefined, tag: () => undefined, def: () => undefined },
});

// Models indent bullets under a numbered item by two spaces, where Markdown asks for three.
function nestBullets(tokens) {
  for (const [index, token] of tokens.entries()) {
    const above = tokens[index - 1];
    if (!above?.ordered || token.type !== "list" || token.ordered) continue;
    const end = token.items.findIndex(({ raw }) => !raw.startsWith(" "));
    above.items.at(-1).tokens.push({ ...token, items: token.items.splice(0, end < 0 ? Infinity : end) });
  }
  return tokens;
}

function readBlocks(text) {
  try {
    return nestBullets(markdown.lexer(text));
  } catch {
    return [{ type: "paragraph", raw: text, tokens: [asText(text)] }]; // It nests too deeply.
  }
}

// Closes the marks that are still open on the last line, so that it looks as it will once it is whole.
function closeMarks(text) {
  const start = text.lastIndexOf("\n") + 1;
  let line = text.slice(start);
  if (line.length > LONGEST_PARSED || /^\s*(```|~~~|\*\s|\*\*\*)/.test(line) && !/\*\*\w/.test(line)) return text;
  const isOpen = (mark) => line.split(mark).length % 2 === 0;
  line = line.replace(/\[([^[\]]*)\]\([^\s)]*$/, "$1");
  if (isOpen("`")) line = line.endsWith("`") ? line.slice(0, -1) : `${line}\``;
  if (isOpen("**") && !/\d\*\*\d/.test(line)) line = /\*\*$/.test(line) ? line.slice(0, -2) : `${line.replace(/[\s*]+$/, "")}**`;
  return text.slice(0, start) + line;
}
