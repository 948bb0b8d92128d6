// The playground's conversation, its draft and its controls.

const WEATHER_TOOL = {
  name: "get_weather",
  description: "Get a city's weather.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

let messages = [];
let attached = []; // The draft's attachments.
let captioned = []; // The conversation's attachments, each with the caption that shows its cost.
let reading = Promise.resolve(); // Settles when the files that were chosen have been read.
let unanswered = []; // The last reply's calls, each with the input that holds its result.
let lastRequest = null;
let running = null; // An AbortController, while a reply streams.

function reporting(action) {
  return async (event) => {
    ui.error.textContent = "";
    try {
      await action(event);
    } catch (error) {
      ui.error.textContent = error.message;
      if (error instanceof KeyRefused) askForKey();
    }
  };
}

function askForKey() {
  ui.error.append(" Enter one under Settings.");
  ui.settings.open = true;
  ui.key.focus();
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
  const parts = attached.map(({ part }) => part);
  if (!text.trim() && !parts.length) return results;
  return [...results, { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text }];
}

function request(added) {
  const system = ui.system.value ? [{ role: "system", content: ui.system.value }] : [];
  const body = { model: ui.model.value, messages: [...system, ...messages, ...added] };
  if (ui.temperature.value) body.temperature = Number(ui.temperature.value);
  if (ui.limit.value) body.max_tokens = Number(ui.limit.value);
  if (ui.choice.value !== "none") {
    body.tools = [toolDefinitions()].flat().map((tool) => ({ type: "function", function: tool?.function ?? tool }));
    // After a result the model must be free to answer in words.
    body.tool_choice = added.at(-1).role === "tool" ? "auto" : ui.choice.value;
  }
  return { ...body, stream: true, stream_options: { include_usage: true } };
}

// One function or a list of them, bare or as a request holds them.
function toolDefinitions() {
  try {
    return JSON.parse(ui.tool.value);
  } catch (error) {
    throw new Error(`The tool's definition is not JSON: ${error.message}`);
  }
}

// The conversation

function userTurn(text, attachments) {
  const figures = attachments.map((each) => figureOf(each, true, each.caption));
  return element("article", { className: "user" },
    element("div", { className: "attachments" }, ...figures), element("div", { className: "text", dir: "auto" }, text));
}

function setDraft(text, attachments) {
  ui.text.value = text;
  attached = attachments;
  ui.attached.replaceChildren(...attachments.map((each, index) => figureOf(each, false, element("button", {
    type: "button",
    ariaLabel: `Remove ${each.kind} ${index + 1}, ${each.name}`,
    onclick() {
      URL.revokeObjectURL(each.preview);
      setDraft(ui.text.value, attached.toSpliced(index, 1));
      ui.text.focus();
    },
  }, "×"))));
}

async function send() {
  await reading;
  const added = draft();
  if (running || !added.length) return;
  const body = (lastRequest = request(added));
  const [text, reply] = [ui.text.value, new Reply()];
  const attachments = attached.map((each) => ({ ...each, caption: element("figcaption") }));
  const shown = [...(added.at(-1).role === "user" ? [userTurn(text, attachments)] : []), reply.node];
  ui.log.append(...shown);
  setDraft("", []);
  ui.log.scrollTop = ui.log.scrollHeight;
  try {
    await stream(body, reply);
  } finally {
    if (reply.node.isConnected && reply.first) remember(added, attachments, reply);
    else if (reply.node.isConnected) takeBack(shown, text, attachments);
  }
  if (reply.node.isConnected && attachments.length) await showCosts({ ...body, model: reply.model });
}

async function stream(body, reply) {
  running = new AbortController();
  ui.send.textContent = "Stop";
  try {
    const response = await api("v1/chat/completions", body, running.signal);
    for await (const chunk of chunks(response)) reply.add(chunk);
  } catch (error) {
    if (!running.signal.aborted) throw error;
  } finally {
    running = null;
    ui.send.textContent = "Send";
  }
}

function remember(added, attachments, reply) {
  captioned = [...captioned, ...attachments];
  following(() => messages.push(...added, reply.end()));
  for (const { input } of unanswered) input.disabled = true;
  unanswered = reply.calls;
  (unanswered[0]?.input ?? ui.text).focus();
}

// A turn that got no reply returns to the draft, so that it cannot spoil the turns after it.
function takeBack(shown, text, attachments) {
  for (const node of shown) node.remove();
  setDraft(text + ui.text.value, [...attachments, ...attached]);
}

// Asked for after the reply, so that it adds nothing to the time to the first token.
async function showCosts(body) {
  const attachments = captioned;
  const { media_tokens } = await (await api("tokenize", body)).json();
  following(() => costsOf(attachments, media_tokens).forEach((cost, index) => {
    attachments[index].caption.textContent = cost;
  }));
}

// One file that cannot be read does not keep the others out.
async function attach(files) {
  const reads = Promise.allSettled([...files].map(attachment));
  const adding = reading.then(async () => {
    const results = await reads;
    setDraft(ui.text.value, [...attached, ...results.flatMap(({ value }) => value ?? [])]);
    return results.flatMap(({ reason }) => reason?.message ?? []);
  });
  reading = adding;
  ui.error.textContent = (await adding).join(" ");
  ui.text.focus();
}

// The draft if there is one, or else the request that was last sent.
async function copy(write) {
  const added = ui.text.value.trim() || attached.length ? draft() : null;
  const body = added ? request(added) : lastRequest ?? request([{ role: "user", content: "Hello!" }]);
  ui.snippet.value = write(new URL("v1", location).href, body);
  const copied = await toClipboard(ui.snippet.value);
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
  for (const { preview } of captioned) URL.revokeObjectURL(preview);
  [messages, captioned, unanswered, lastRequest] = [[], [], [], null];
  ui.log.replaceChildren();
  ui.text.focus();
});
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = (event) => {
  attachFrom(event, ui.files);
  ui.files.value = "";
};
ui.key.oninput = () => setKey(ui.key.value);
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

ui.key.value = apiKey;
ui.tool.value = JSON.stringify(WEATHER_TOOL, null, 2);
ui.settings.open = matchMedia("(min-width: 48rem)").matches;
reporting(listModels)();
