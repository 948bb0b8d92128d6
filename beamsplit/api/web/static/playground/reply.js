// One reply: its reasoning, its text and its tool calls, drawn as they stream in.

// Drawing takes at most about a fifth of the time, however long the reply grows.
const REST_PER_DRAW = 4;

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    // Keep-alives are comments, which start with a colon.
    for (const event of events.filter((event) => !event.startsWith(":"))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function following(change) {
  const wasAtEnd = ui.log.scrollHeight - ui.log.scrollTop - ui.log.clientHeight < 60;
  change();
  if (wasAtEnd) ui.log.scrollTop = ui.log.scrollHeight;
}

class Reply {
  heading = element("h2", {}, ui.model.value);
  reasoning = new MarkdownView(element("div", { className: "markdown" }));
  summary = element("summary", {}, "Thinking");
  thoughts = element("details", { className: "reasoning", open: true, hidden: true }, this.summary, this.reasoning.node);
  content = new MarkdownView(element("div", { className: "text markdown" }));
  node = element("article", { className: "assistant", ariaBusy: "true" }, this.heading, this.thoughts, this.content.node);
  calls = [];
  sent = performance.now();
  restUntil = 0;

  add({ model, choices, usage, media_edits }) {
    this.first ??= performance.now();
    this.last = performance.now();
    this.usage = usage;
    this.edits ??= media_edits;
    this.model = model;
    for (const { delta, finish_reason } of choices) {
      this.finish = finish_reason;
      this.reasoning.text += delta.reasoning_content ?? "";
      this.content.text += delta.content ?? "";
      if (delta.content?.trim() || delta.tool_calls) this.answered ??= this.last;
      for (const { index, id, function: { name, arguments: text } } of delta.tool_calls ?? []) {
        this.calls[index] ??= this.openCall(id, name);
        this.calls[index].arguments += text ?? "";
      }
    }
    this.timer ??= setTimeout(() => this.drawSoFar(), Math.max(16, this.restUntil - this.last));
  }

  drawSoFar() {
    const began = performance.now();
    following(() => this.draw(true));
    this.restUntil = performance.now() + (performance.now() - began) * REST_PER_DRAW;
    this.timer = null;
  }

  draw(unfinished) {
    patch(this.heading, [this.model]);
    this.thoughts.hidden = !this.reasoning.text.trim();
    this.reasoning.draw(unfinished && !this.answered);
    // The reasoning folds away once, when the answer starts. With no answer it stays open.
    if (!this.hasThought && (this.answered || !unfinished)) {
      this.hasThought = true;
      this.thoughts.open = !this.answered;
      this.summary.textContent = `Thought for ${(((this.answered ?? this.last) - this.first) / 1000).toFixed(1)} s`;
    }
    this.content.draw(unfinished);
    for (const { name, arguments: text, code, node } of this.calls) {
      patch(code, [h("b", {}, name), " ", ...highlighted(text, "json")]);
      if (!node.parentNode) this.node.append(node);
    }
  }

  openCall(id, name) {
    const code = element("div", { className: "code" });
    const input = element("input", { value: name === WEATHER_TOOL.name ? "Sunny, 21 °C" : "", onkeydown: sendOnEnter });
    const node = element("div", { className: "call" }, element("small", {}, "Tool call"), code);
    return { id, name, arguments: "", code, input, node };
  }

  // Shows how it went, and gives the message to remember. A call that was cut short is left out.
  end() {
    clearTimeout(this.timer);
    this.draw(false);
    if (this.finish !== "tool_calls") {
      for (const { node } of this.calls.splice(0)) node.firstChild.append(", cut short");
    }
    for (const { node, input } of this.calls) {
      node.append(element("label", {}, "Make up its result, then press Enter or Send", input));
    }
    const stats = element("div", { className: "stats" }, ...this.stats().map((text) => element("span", {}, text)));
    const { text: content, node: shown } = this.content;
    const onclick = ({ target }) => copyWith(target, content, shown);
    if (content.trim()) stats.append(element("button", { className: "copy", ariaLabel: "Copy the reply", onclick }, "Copy"));
    this.node.append(stats);
    this.node.ariaBusy = "false";
    const tool_calls = this.calls.map(({ id, name, arguments: text }) => (
      { id, type: "function", function: { name, arguments: text } }
    ));
    const reasoning_content = this.reasoning.text;
    return { role: "assistant", content, ...(reasoning_content && { reasoning_content }), ...(tool_calls.length && { tool_calls }) };
  }

  stats() {
    const { prompt_tokens: read, completion_tokens: written } = this.usage ?? {};
    const { images_shrunk, images_replaced } = this.edits ?? {};
    const seconds = (this.last - this.first) / 1000;
    return [
      `first token ${Math.round(this.first - this.sent).toLocaleString("en")} ms`,
      written > 1 && seconds > 0 && `${((written - 1) / seconds).toFixed(1)} tokens/s`,
      written && `${read.toLocaleString("en")} tokens in, ${written.toLocaleString("en")} out`,
      images_shrunk && `${counted(images_shrunk, "older image")} shrunk`,
      images_replaced && `${counted(images_replaced, "older image")} left out`,
      this.finish === "length" && "cut at the token limit",
      !this.finish && "stopped",
    ].filter(Boolean);
  }
}
