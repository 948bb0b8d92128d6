// The playground's behaviour. Every URL is relative, and all text reaches the page as text.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const WEATHER_TOOL = {
  name: "get_weather",
  description: "Get a city's weather.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

let messages = [];
let attached = []; // The draft's images, as data URLs.
let unanswered = []; // The last reply's calls, each with the input that holds its result.
let lastRequest = null;
let running = null; // An AbortController, while a reply streams.

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function reporting(action) {
  return async (event) => {
    ui.error.textContent = "";
    try {
      await action(event);
    } catch (error) {
      ui.error.textContent = error.message;
    }
  };
}

// The server

async function api(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (ui.key.value.trim()) headers.Authorization = `Bearer ${ui.key.value.trim()}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) {
    ui.settings.open = true;
    ui.key.focus();
    throw new Error("This server needs a valid API key. Enter one under Settings.");
  }
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered ${response.status}.`);
}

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

async function listModels() {
  const { data } = await (await api("v1/models")).json();
  const chats = data.filter((model) => (model.task ?? "generate") === "generate");
  const names = ["auto", ...chats.map((model) => model.id)];
  const chosen = ui.model.value;
  ui.model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

// The request

function draft() {
  const results = unanswered.map(({ id, input }) => (
    { role: "tool", tool_call_id: id, content: input.value }
  ));
  const text = ui.text.value;
  const parts = attached.map((url) => ({ type: "image_url", image_url: { url } }));
  if (!text.trim() && !parts.length) return results;
  return [...results, { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text }];
}

function request(added) {
  const system = ui.system.value ? [{ role: "system", content: ui.system.value }] : [];
  const body = { model: ui.model.value, messages: [...system, ...messages, ...added] };
  if (ui.temperature.value) body.temperature = Number(ui.temperature.value);
  if (ui.limit.value) body.max_tokens = Number(ui.limit.value);
  if (ui.choice.value !== "none") {
    body.tools = [{ type: "function", function: toolDefinition() }];
    // After a result the model must be free to answer in words.
    body.tool_choice = added.at(-1).role === "tool" ? "auto" : ui.choice.value;
  }
  return { ...body, stream: true, stream_options: { include_usage: true } };
}

function toolDefinition() {
  try {
    return JSON.parse(ui.tool.value);
  } catch (error) {
    throw new Error(`The tool's definition is not JSON: ${error.message}`);
  }
}

// The reply

class Reply {
  heading = element("h2", {}, ui.model.value);
  reasoning = element("div", { className: "reasoning" });
  text = element("div", { className: "text" });
  node = element("article", { className: "assistant", ariaBusy: "true" }, this.heading, this.reasoning, this.text);
  content = "";
  calls = [];
  sent = performance.now();

  add({ model, choices, usage }) {
    this.first ??= performance.now();
    this.last = performance.now();
    this.usage = usage;
    this.model = this.heading.textContent = model;
    for (const { delta, finish_reason } of choices) {
      this.finish = finish_reason;
      if (delta.reasoning_content) this.reasoning.append(delta.reasoning_content);
      if (delta.content) this.say(delta.content);
      for (const call of delta.tool_calls ?? []) {
        this.calls[call.index] ??= this.openCall(call.id, call.function.name);
        this.calls[call.index].arguments.append(call.function.arguments);
      }
    }
  }

  // Some models open with a space, which belongs in the history but not on the page.
  say(text) {
    const shown = this.content.trim() ? text : text.trimStart();
    if (shown) this.text.append(shown);
    this.content += text;
  }

  openCall(id, name) {
    const call = { id, name, arguments: element("span"), input: element("input", { value: "Sunny, 21 °C" }) };
    call.input.onkeydown = sendOnEnter;
    call.node = element("div", { className: "call" }, element("div", { className: "code" }, `${name} `, call.arguments));
    this.node.append(call.node);
    return call;
  }

  // Shows how it went, and gives the message to remember. A call that was cut short is left out.
  end() {
    if (this.finish !== "tool_calls") this.calls = [];
    for (const { node, input } of this.calls) {
      node.append(element("label", {}, "Make up its result, then press Enter or Send", input));
    }
    this.node.append(element("div", { className: "stats" }, ...this.stats().map((text) => element("span", {}, text))));
    this.node.ariaBusy = "false";
    const tool_calls = this.calls.map(({ id, name, arguments: { textContent } }) => (
      { id, type: "function", function: { name, arguments: textContent } }
    ));
    return { role: "assistant", content: this.content, ...(tool_calls.length && { tool_calls }) };
  }

  stats() {
    const { prompt_tokens: read, completion_tokens: written } = this.usage ?? {};
    const seconds = (this.last - this.first) / 1000;
    return [
      `first token ${Math.round(this.first - this.sent).toLocaleString("en")} ms`,
      written > 1 && seconds > 0 && `${((written - 1) / seconds).toFixed(1)} tokens/s`,
      written && `${read.toLocaleString("en")} tokens in, ${written.toLocaleString("en")} out`,
      this.finish === "length" && "cut at the token limit",
      !this.finish && "stopped",
    ].filter(Boolean);
  }
}

// The conversation

function picture(url, extra) {
  return element("figure", {}, element("img", { src: url, alt: "Your image" }), extra);
}

function userTurn(text, images) {
  const figures = images.map((url) => picture(url, element("figcaption")));
  return element("article", { className: "user" },
    element("div", { className: "images" }, ...figures), element("div", { className: "text" }, text));
}

function setDraft(text, images) {
  ui.text.value = text;
  attached = images;
  ui.attached.replaceChildren(...images.map((url, index) => picture(url, element("button", {
    type: "button",
    ariaLabel: `Remove image ${index + 1}`,
    onclick() {
      setDraft(ui.text.value, attached.toSpliced(index, 1));
      ui.text.focus();
    },
  }, "×"))));
}

function following(change) {
  const wasAtEnd = ui.log.scrollHeight - ui.log.scrollTop - ui.log.clientHeight < 60;
  change();
  if (wasAtEnd) ui.log.scrollTop = ui.log.scrollHeight;
}

async function send() {
  const added = draft();
  if (running || !added.length) return;
  const body = (lastRequest = request(added));
  const [text, images, reply] = [ui.text.value, attached, new Reply()];
  const shown = [...(added.at(-1).role === "user" ? [userTurn(text, images)] : []), reply.node];
  ui.log.append(...shown);
  setDraft("", []);
  ui.log.scrollTop = ui.log.scrollHeight;
  try {
    await stream(body, reply);
  } finally {
    if (reply.node.isConnected && reply.first) remember(added, reply);
    else if (reply.node.isConnected) takeBack(shown, text, images);
  }
  if (reply.node.isConnected && images.length) await showCosts({ ...body, model: reply.model });
}

async function stream(body, reply) {
  running = new AbortController();
  ui.send.textContent = "Stop";
  try {
    const response = await api("v1/chat/completions", body, running.signal);
    for await (const chunk of chunks(response)) following(() => reply.add(chunk));
  } catch (error) {
    if (!running.signal.aborted) throw error;
  } finally {
    running = null;
    ui.send.textContent = "Send";
  }
}

function remember(added, reply) {
  following(() => messages.push(...added, reply.end()));
  for (const { input } of unanswered) input.disabled = true;
  unanswered = reply.calls;
  (unanswered[0]?.input ?? ui.text).focus();
}

// A turn that got no reply returns to the draft, so that it cannot spoil the turns after it.
function takeBack(shown, text, images) {
  for (const node of shown) node.remove();
  setDraft(text + ui.text.value, [...images, ...attached]);
}

// Asked for after the reply, so that it adds nothing to the time to the first token.
async function showCosts(body) {
  const captions = ui.log.querySelectorAll("figcaption");
  const { media_tokens } = await (await api("tokenize", body)).json();
  following(() => media_tokens.forEach((tokens, index) => {
    captions[index].textContent = `${tokens.toLocaleString("en")} tokens`;
  }));
}

async function attach(files) {
  for (const file of [...files]) {
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
      reader.readAsDataURL(file);
    });
    setDraft(ui.text.value, [...attached, url]);
  }
}

// The draft if there is one, or else the request that was last sent.
async function copy(write) {
  const added = ui.text.value.trim() || attached.length ? draft() : null;
  const body = added ? request(added) : lastRequest ?? request([{ role: "user", content: "Hello!" }]);
  ui.snippet.value = write(new URL("v1", location).href, body);
  // A page that came over plain HTTP from another machine has no clipboard.
  const copied = await navigator.clipboard?.writeText(ui.snippet.value).then(() => true, () => false);
  ui.copied.textContent = `${copied ? "Copied" : "Copy this"}. Set BEAMSPLIT_API_KEY if the server needs a key.`;
  ui.dialog.showModal();
  ui.snippet.setSelectionRange(0, copied ? 0 : ui.snippet.value.length);
  ui.snippet.scrollTop = 0;
}

// Wiring

function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  reporting(send)();
}

function attachFrom(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  reporting(attach)(files);
}

ui.text.onkeydown = sendOnEnter;
ui.composer.onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else reporting(send)();
};
ui.clear.onclick = reporting(() => {
  running?.abort();
  [messages, unanswered, lastRequest] = [[], [], null];
  ui.log.replaceChildren();
  ui.text.focus();
});
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = (event) => {
  attachFrom(event, ui.files);
  ui.files.value = "";
};
ui.key.onchange = reporting(listModels);
ui.choice.onchange = () => {
  ui.definition.hidden = ui.choice.value === "none";
};
ui.curl.onclick = reporting(() => copy(asCurl));
ui.python.onclick = reporting(() => copy(asPython));
ui.close.onclick = () => ui.dialog.close();
document.onpaste = (event) => attachFrom(event, event.clipboardData);
document.ondrop = (event) => attachFrom(event, event.dataTransfer);
document.ondragover = (event) => event.preventDefault();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !ui.dialog.open) running?.abort();
};

ui.tool.value = JSON.stringify(WEATHER_TOOL, null, 2);
ui.settings.open = matchMedia("(min-width: 48rem)").matches;
reporting(listModels)();
