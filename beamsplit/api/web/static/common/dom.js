// Builds the page from nodes. No string is ever parsed as markup, so text stays text.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A view describes an element, for `patch` to draw. Of its children, a 0 is left out, as false is.
const h = (tag, attributes, ...children) => preact.h(tag, attributes, ...children.flat(Infinity).filter(Boolean));
// Changes only what differs, so that focus, selection and scrolling outlast an update.
const patch = (parent, views) => preact.render(views, parent);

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
