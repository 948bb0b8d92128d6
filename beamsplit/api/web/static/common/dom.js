// Builds the page from nodes. No string is ever parsed as markup, so text stays text.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const SVG_TAGS = new Set(["svg", "path"]);
const drawn = new WeakMap(); // The view that each element shows.

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A view describes an element, for `patch` to draw. Its children are views and strings.
function h(tag, { key, ...attributes } = {}, ...children) {
  return { tag, key, attributes, children: children.flat(Infinity).filter(Boolean) };
}

// Changes only what differs, so that focus, selection and scrolling outlast an update.
// Views that may change places among their siblings need a `key`.
function patch(parent, views) {
  const wanted = new Set(views.map((view) => view.key));
  const keyed = new Map();
  for (const child of [...parent.children]) {
    const key = drawn.get(child)?.key;
    if (key && wanted.has(key)) keyed.set(key, child);
    else if (key) child.remove();
  }
  let next = parent.firstChild;
  for (const view of views) {
    const old = view.key ? keyed.get(view.key) : next;
    const node = canShow(old, view) ? old : blank(view);
    keyed.delete(view.key);
    redraw(node, view);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  while (next && next !== parent.lastChild) parent.lastChild.remove();
  next?.remove();
}

function canShow(node, view) {
  if (typeof view === "string") return node instanceof Text;
  return drawn.get(node)?.tag === view.tag && drawn.get(node).key === view.key;
}

function blank(view) {
  if (typeof view === "string") return new Text();
  if (SVG_TAGS.has(view.tag)) return document.createElementNS("http://www.w3.org/2000/svg", view.tag);
  return document.createElement(view.tag);
}

function redraw(node, view) {
  if (typeof view === "string") {
    if (!view.startsWith(node.data)) node.data = view;
    else if (view.length > node.length) node.appendData(view.slice(node.length));
    return;
  }
  if (drawn.get(node) === view) return;
  const old = drawn.get(node)?.attributes ?? {};
  for (const name of Object.keys({ ...old, ...view.attributes })) {
    const value = view.attributes[name];
    if (value === old[name]) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (value === undefined || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  drawn.set(node, view);
  patch(node, view.children);
}

// A page that came over plain HTTP from another machine has no clipboard.
async function toClipboard(text) {
  return navigator.clipboard?.writeText(text).then(() => true, () => false);
}

// `shown` holds the text. It is selected when it cannot be copied.
async function copyWith(button, text, shown) {
  const copied = await toClipboard(text);
  if (!copied) getSelection().selectAllChildren(shown);
  button.dataset.done = copied ? "Copied" : "Selected";
  setTimeout(() => delete button.dataset.done, 1500);
}

function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
