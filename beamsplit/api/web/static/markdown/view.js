// Shows Markdown as it streams in.

// New text can join the last block to the one before it, but cannot change any earlier one.
const UNSETTLED_BLOCKS = 2;

class MarkdownView {
  text = "";
  settled = []; // The views of blocks that cannot change. They are not read again.
  settledLines = 0;

  constructor(node) {
    this.node = node;
  }

  draw(unfinished) {
    // Some models open with a space, which belongs in the history but not on the page.
    const lines = this.text.trimStart().split(/\r\n|\r|\n/).slice(this.settledLines);
    const found = blocks(lines, unfinished);
    const settling = found.splice(0, found.length - UNSETTLED_BLOCKS);
    for (const { view } of settling) this.settled.push(view);
    if (settling.length) this.settledLines += found[0].start;
    patch(this.node, [...this.settled, ...found.map(({ view }) => view)]);
  }
}
