// Colours comments, strings, numbers and keywords. Unknown languages stay plain.

const LONGEST_COLOURED = 50_000;
// Whatever opens may stay unclosed, so no pattern backtracks and a half-written one has its colour.
const QUOTED = String.raw`"(?:[^"\\\n]|\\.)*"?|(?<![\w&<])'(?:[^'\\\n]|\\.)*'?`;
const HASH_COMMENT = String.raw`(?<![^\s])#.*`;
const BLOCK_COMMENT = String.raw`/\*[^]*?(?:\*/|$)`;
const SYNTAXES = [
  {
    names: "python py python3",
    comment: "#.*",
    string: String.raw`(?:\b[rbf]{1,2})?(?:"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|'(?:[^'\\\n]|\\.)*'?|${QUOTED})`,
    keywords: `and as assert async await break class continue def del elif else except False finally for
      from global if import in is lambda None nonlocal not or pass raise return True try while with yield`,
  },
  {
    names: "javascript js jsx typescript ts tsx c h cpp c++ csharp cs c# java kotlin go rust rs swift scala php",
    comment: `//.*|${BLOCK_COMMENT}`,
    string: `${QUOTED}|\`[^\`]*\`?`,
    keywords: `async await bool break case catch char class const continue default defer do double else enum
      export extends false finally float fn for from fun func function if impl implements import in int
      interface let long match mut namespace new nil null of package private protected pub public range
      return static struct switch this throw trait true try type typeof undefined use using val var void while`,
  },
  {
    names: "sh bash zsh shell console dockerfile",
    comment: HASH_COMMENT,
    keywords: "case do done elif else esac export fi for function if in local return then until while",
  },
  { names: "json jsonc jsonl", comment: "//.*", keywords: "true false null" },
  { names: "yaml yml toml ini", comment: HASH_COMMENT, keywords: "true false null" },
  {
    names: "sql",
    comment: `--.*|${BLOCK_COMMENT}`,
    anyCase: true,
    keywords: `and as asc by case create delete desc distinct else end from group having in inner insert into
      is join left limit not null on or order select set table then union update values when where with`,
  },
];
const LANGUAGES = new Map(SYNTAXES.flatMap(({ names, comment, string = QUOTED, keywords, anyCase }) => {
  const keyword = keywords.split(/\s+/).join("|");
  const pattern = new RegExp(
    String.raw`(?<comment>${comment})|(?<string>${string})|(?<number>\b\d[\w.]*)|(?<keyword>\b(?:${keyword})\b)`,
    anyCase ? "gi" : "g",
  );
  return names.split(" ").map((name) => [name, pattern]);
}));

function highlighted(code, language) {
  const pattern = LANGUAGES.get(language.toLowerCase());
  if (!pattern) return [code];
  const views = [];
  let end = 0;
  for (const { 0: text, index, groups } of code.slice(0, LONGEST_COLOURED).matchAll(pattern)) {
    const kind = Object.keys(groups).find((name) => groups[name]);
    views.push(code.slice(end, index), h("span", { class: kind }, text));
    end = index + text.length;
  }
  return [...views, code.slice(end)].filter(Boolean);
}
