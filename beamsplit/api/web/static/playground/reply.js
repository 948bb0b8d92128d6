// One reply: its reasoning, its text and its tool calls, drawn as they stream in.

// Drawing takes at most about a fifth of the time, however long the reply grows.
const REST_PER_DRAW = 4;
const ENDINGS = { length: "cut at the token limit", stopped: "stopped", broken: "broken off" };

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    // Keep-alives are comments, which start with a colon.
    for (const event of events.filter((event) => !event.startsWith(":"))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended. Send a message to go on.");
}

function following(change) {
  const wasAtEnd = ui.log.scrollHeight - ui.log.scrollTop - ui.log.clientHeight < 60;
  change();
  if (wasAtEnd) ui.log.scrollTop = ui.log.scrollHeight;
}

// What is known of a reply, as plain data that can be saved. Its times count from the request.
function emptyAnswer(model, isJson) {
  return { model, isJson, reasoning: "", content: "", calls: [], finish: "broken" };
}

// A call that was cut short is left out.
function messageOf({ content, reasoning, calls, finish }) {
  const tool_calls = calls.map(({ id, name, text }) => ({ id, type: "function", function: { name, arguments: text } }));
  return { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }), ...(finish === "tool_calls" && { tool_calls }) };
}

function statsOf({ usage, edits, first, last, finish }) {
  const { prompt_tokens: read, completion_tokens: written } = usage ?? {};
  const { images_shrunk, images_replaced } = edits ?? {};
  return [
    `first token ${Math.round(first).toLocaleString("en")} ms`,
    written > 1 && last > first && `${(((written - 1) * 1000) / (last - first)).toFixed(1)} tokens/s`,
    written && `${read.toLocaleString("en")} tokens in, ${written.toLocaleString("en")} out`,
    images_shrunk && `${counted(images_shrunk, "older image")} shrunk`,
    images_replaced && `${counted(images_replaced, "older image")} left out`,
    ENDINGS[finish],
  ].filter(Boolean);
}

class ReplyView {
  heading = element("h2");
  reasoning = new MarkdownView(element("div", { className: "markdown" }));
  summary = element("summary", {}, "Thinking");
  thoughts = element("details", { className: "reasoning", open: true, hidden: true }, this.summary, this.reasoning.node);
  content = new MarkdownView(element("div", { className: "text markdown" }));
  node = element("article", { className: "assistant", ariaBusy: "true" }, this.heading, this.thoughts, this.content.node);
  boxes = []; // One for each call.
  sent = performance.now();
  restUntil = 0;

  constructor(answer) {
    this.answer = answer;
    this.heading.textContent = answer.model;
  }

  add({ model, choices, usage, media_edits }) {
    const { answer } = this;
    Object.assign(answer, { model, usage, last: performance.now() - this.sent });
    answer.first ??= answer.last;
    answer.edits ??= media_edits;
    for (const { delta, finish_reason } of choices) {
      answer.finish = finish_reason ?? answer.finish;
      answer.reasoning += delta.reasoning_content ?? "";
      answer.content += delta.content ?? "";
      if (delta.content?.trim() || delta.tool_calls) answer.answered ??= answer.last;
      for (const { index, id, function: { name, arguments: text } } of delta.tool_calls ?? []) {
        answer.calls[index] ??= { id, name, text: "", result: name === WEATHER_TOOL.name ? "Sunny, 21 °C" : "" };
        answer.calls[index].text += text ?? "";
      }
    }
    this.timer ??= setTimeout(() => this.drawSoFar(), Math.max(16, this.restUntil - performance.now()));
  }

  drawSoFar() {
    const began = performance.now();
    following(() => this.draw(true));
    this.restUntil = performance.now() + (performance.now() - began) * REST_PER_DRAW;
    this.timer = null;
  }

  draw(unfinished) {
    const { model, isJson, reasoning, content, calls, first, last, answered } = this.answer;
    if (this.heading.textContent !== model) this.heading.textContent = model;
    [this.reasoning.text, this.content.text] = [reasoning, content];
    this.thoughts.hidden = !reasoning.trim();
    this.reasoning.draw(unfinished && !answered);
    // The reasoning folds away once, when the answer starts. With no answer it stays open.
    if (!this.hasThought && (answered || !unfinished)) {
      this.hasThought = true;
      this.thoughts.open = !answered;
      this.summary.textContent = `Thought for ${(((answered ?? last) - first) / 1000).toFixed(1)} s`;
    }
    if (isJson && content) patch(this.content.node, listing(content, "json"));
    else this.content.draw(unfinished);
    calls.forEach(({ name, text }, index) => {
      this.boxes[index] ??= this.node.appendChild(
        element("div", { className: "call" }, element("small", {}, "Tool call"), element("div", { className: "code" })));
      patch(this.boxes[index].children[1], [h("b", {}, name), " ", ...highlighted(text, "json")]);
    });
  }

  // Shows how it went, and asks for the results of its calls.
  end() {
    const { calls, content, finish } = this.answer;
    clearTimeout(this.timer);
    this.draw(false);
    calls.forEach((call, index) => {
      const oninput = ({ target }) => {
        call.result = target.value;
        saveChat();
      };
      const input = element("input", { value: call.result, oninput, onkeydown: sendOnEnter });
      if (finish !== "tool_calls") this.boxes[index].firstChild.append(", cut short");
      else this.boxes[index].append(element("label", {}, "Make up its result, then press Enter or Send", input));
    });
    const stats = element("div", { className: "stats" }, ...statsOf(this.answer).map((text) => element("span", {}, text)));
    const onclick = ({ target }) => copyWith(target, content, this.content.node);
    if (content.trim()) stats.append(element("button", { className: "copy", ariaLabel: "Copy the reply", onclick }, "Copy"));
    this.node.append(stats);
    this.node.ariaBusy = "false";
  }
}
