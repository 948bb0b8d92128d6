// Reads the Markdown within a block: emphasis, code and links. HTML is left as the text that it is.

// Only this many marks wait for a partner, which bounds both the search and the nesting.
const MOST_OPEN_MARKS = 16;
const MARK = /\\[^]|\$\$|`+|\*+|_+|~+|!?\[|\]|<(?=https?:|mailto:)|\bhttps?:\/\/|\n/g;
const TARGET = /\( ?(?:<([^<>\n]{0,2000})>|((?:[^\s()]|\([^\s()]{0,200}\)){0,2000}))(?: "[^"\n]{0,300}")? ?\)/y;
const UNFINISHED_TARGET = /\([^\s)]{0,2000}$/y;
const ANGLED_URL = /([^\s<>]{1,2000})>/y;
const BARE_URL = /(?:[\w\-.~:/?#@!$&+,;=%]|\([\w\-.%]{0,200}\)){1,2000}(?<![.,:;!?_~])/y;
const TEX_ENDS = new Map([["\\(", "\\)"], ["\\[", "\\]"], ["$$", "$$"]]);
const PUNCTUATION = /[\p{P}\p{S}]/u;
// Chinese and Japanese put no space beside a mark, so their letters count as a word's edge.
const WORD_EDGE = /[\s\p{P}\p{S}\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;

// `unfinished` says that more text may follow. Marks that are still open then take effect early.
function inline(text, unfinished = false) {
  return new InlineReader(text, unfinished).read();
}

// A link goes only to a full web or mail address, and not to one that hides its host behind a name.
function link(address, children) {
  const url = URL.canParse(address) && new URL(address);
  if (!url || !["http:", "https:", "mailto:"].includes(url.protocol) || url.username || url.password) {
    return h("span", {}, children, address && children[0] !== address && ` (${address})`);
  }
  return h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function withoutLinks(views) {
  return views.flatMap((view) => {
    if (typeof view === "string") return view;
    return view.tag === "a" ? view.children : { ...view, children: withoutLinks(view.children) };
  });
}

function joined(views) {
  const result = [];
  for (const view of views.filter(Boolean)) {
    if (typeof view === "string" && typeof result.at(-1) === "string") result[result.length - 1] += view;
    else result.push(view);
  }
  return result;
}

class InlineReader {
  views = [];
  open = []; // Each mark that waits for a partner, with its place in `views`.
  absent = new Set(); // Closing marks that the rest of the text is known to lack.
  position = 0;

  constructor(text, unfinished) {
    Object.assign(this, { text, unfinished });
  }

  read() {
    for (let found; (found = this.match(MARK, false)); ) {
      this.views.push(this.text.slice(this.position, found.index));
      this.position = found.index + found[0].length;
      this.take(found[0], found.index);
    }
    this.views.push(this.text.slice(this.position));
    while (this.unfinished && this.open.length) {
      const { mark } = this.open.at(-1);
      if (mark.endsWith("[")) this.open.pop();
      else this.close(this.open.length - 1, mark.length);
    }
    return joined(this.views);
  }

  match(pattern, consume = true) {
    pattern.lastIndex = this.position;
    const found = pattern.exec(this.text);
    if (found && consume) this.position = pattern.lastIndex;
    return found;
  }

  take(mark, start) {
    if (mark === "\n") this.views.push(h("br"));
    else if (TEX_ENDS.has(mark)) this.formula(mark);
    else if (mark[0] === "\\") this.views.push(mark[1] === "\n" ? h("br") : mark.replace(/\\(?=[!-/:-@[-`{-~])/, ""));
    else if (mark[0] === "`") this.code(mark);
    else if (mark.endsWith("[")) this.wait(mark);
    else if (mark === "]") this.bracket();
    else if (mark === "<") this.address(this.match(ANGLED_URL)?.[1], mark);
    else if (mark[0] === "h") this.bareAddress(mark);
    else this.emphasis(mark, this.text[start - 1] ?? " ", this.text[this.position] ?? " ");
  }

  // TeX is shown as it was written, or its stars and backslashes would be read as Markdown.
  formula(mark) {
    const closing = TEX_ENDS.get(mark);
    const end = this.absent.has(closing) ? -1 : this.text.indexOf(closing, this.position);
    if (end < 0) {
      this.absent.add(closing);
      return this.views.push(mark);
    }
    this.views.push(h("span", { class: "formula" }, mark + this.text.slice(this.position, end) + closing));
    this.position = end + closing.length;
  }

  code(mark) {
    const [start, runs] = [this.position, /`+/g];
    let end = null;
    while (!this.absent.has(mark) && (end = this.match(runs)) && end[0] !== mark);
    if (!end && !this.unfinished) {
      this.absent.add(mark);
      this.position = start;
      return this.views.push(mark);
    }
    const code = this.text.slice(start, end?.index).replaceAll("\n", " ");
    if (!end) this.position = this.text.length;
    if (code) this.views.push(h("code", {}, code.replace(/^ (.+) $/, "$1")));
  }

  bareAddress(scheme) {
    const rest = this.match(BARE_URL);
    this.address(rest && scheme + rest[0], scheme);
  }

  address(url, otherwise) {
    this.views.push(url ? link(url, [url]) : otherwise);
  }

  wait(mark) {
    if (this.open.length === MOST_OPEN_MARKS) this.open.shift();
    this.open.push({ mark, place: this.views.push(mark) - 1 });
  }

  // An image becomes a link, since loading it would tell its host what the model chose to tell.
  bracket() {
    const index = this.open.findLastIndex(({ mark }) => mark.endsWith("["));
    const target = index >= 0 && (this.match(TARGET) ?? (this.unfinished && this.match(UNFINISHED_TARGET)));
    if (!target) {
      if (index >= 0) this.open.splice(index, 1);
      return this.views.push("]");
    }
    const [{ mark, place }] = this.open.splice(index);
    const address = target[1] ?? target[2] ?? "";
    const label = withoutLinks(this.views.splice(place).slice(1).filter(Boolean));
    this.views.push(link(address, joined([mark === "![" && "Image: ", ...(label.length ? label : [address])])));
  }

  emphasis(mark, before, after) {
    // The mark may be half written. Whatever is open is closed at the end anyway.
    if (this.unfinished && this.position === this.text.length) return;
    const sign = mark[0];
    if (sign === "~" ? mark.length !== 2 : mark.length > 3) return this.views.push(mark);
    // A name such as max_new_tokens, or a product such as 2*3*4, has no emphasis in it.
    const isProduct = /[\w)]/.test(before) && /[\d(]/.test(after);
    const faces = (inside, outside) => !isProduct && /\S/.test(inside)
      && (WORD_EDGE.test(outside) || (sign !== "_" && !PUNCTUATION.test(inside)));
    let left = mark.length;
    while (left && faces(before, after)) {
      const fits = (open) => open.mark[0] === sign && !(faces(after, before) && open.mark.length + left === 3);
      const index = this.open.findLastIndex(fits);
      if (index < 0) break;
      left -= this.close(index, left);
    }
    if (left && faces(after, before)) this.wait(sign.repeat(left));
    else this.views.push(sign.repeat(left));
  }

  // Wraps what follows an open mark, and says how many of the mark's signs that used.
  close(index, signs) {
    const [{ mark, place }] = this.open.splice(index);
    const used = Math.min(2, signs, mark.length);
    const children = joined(this.views.splice(place).slice(1));
    if (mark.length > used) this.wait(mark.slice(used));
    this.views.push(h(mark[0] === "~" ? "del" : used === 2 ? "strong" : "em", {}, children));
    return used;
  }
}
