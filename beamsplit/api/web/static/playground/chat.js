// The playground's conversation, its draft and its controls.

// While a reply has not begun, the page asks this often what its model is doing.
const STATUS_MS = 500;
const IS_WIDE = matchMedia("(min-width: 48rem)");

let turns = [];
let attached = []; // The draft's attachments.
let reading = null; // Settles when the saved chat, and the files that were chosen, have been read.
let running = null; // An AbortController, while a reply streams.
const captions = new WeakMap(); // The element that shows each sent attachment's cost.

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
  ui.error.append(apiKey ? " Check it under Settings." : " Enter one under Settings.");
  ui.settings.open = true;
  ui.key.focus();
}

// Models

async function listModels() {
  const { data } = await (await api("v1/models")).json();
  const chats = data.filter((model) => (model.task ?? "generate") === "generate");
  const names = ["auto", ...chats.map((model) => model.id)];
  const chosen = ui.model.value;
  ui.model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  await showState();
}

// Says what keeps the chosen model from answering. `auto` may be waiting for any of them.
async function showState() {
  const { models } = await api("status").then((response) => response.json()).catch(() => ({ models: {} }));
  const names = [...ui.model.options].map(({ value }) => value).filter((name) => models[name]);
  const isWaiting = running && !turns.at(-1)?.answer.first;
  const anyMatters = isWaiting || names.every((name) => models[name].state !== "ready");
  const chosen = names.filter((name) => name === ui.model.value || (ui.model.value === "auto" && anyMatters));
  const notes = chosen.filter((name) => models[name].state !== "ready").map((name) => describeState(name, models[name]));
  if (ui.state.textContent !== notes.join("\n")) ui.state.textContent = notes.join("\n");
}

function describeState(name, model) {
  return `${name} ${model.state === "failed" ? "has failed" : `is ${model.state}`}. ${causesOf(model)}`.trim();
}

// The conversation

function setDraft(text, attachments) {
  ui.text.value = text;
  attached = attachments;
  ui.attached.replaceChildren(...attachments.map((each, index) => figureOf(each, false, element("button", {
    type: "button",
    ariaLabel: `Remove ${each.kind} ${index + 1}, ${each.file.name}`,
    onclick() {
      eraseFile(each);
      setDraft(ui.text.value, attached.toSpliced(index, 1));
      ui.text.focus();
    },
  }, "×"))));
  saveChat();
}

function showTurn(turn) {
  const figures = turn.attachments.map((each) => {
    captions.set(each, element("figcaption", {}, each.cost ?? ""));
    return figureOf(each, true, captions.get(each));
  });
  const question = element("article", { className: "user" },
    element("div", { className: "attachments" }, ...figures), element("div", { className: "text", dir: "auto" }, turn.text));
  const reply = new ReplyView(turn.answer);
  ui.log.append(...(isSpoken(turn) ? [question] : []), reply.node);
  ui.log.scrollTop = ui.log.scrollHeight;
  return { question, reply };
}

// Only the last reply's results can still be changed.
function lockResults() {
  for (const input of ui.log.querySelectorAll("input:not([type])")) input.disabled = !ui.log.lastChild.contains(input);
}

const drafted = () => ({ text: ui.text.value, attachments: attached });
const hasDraft = () => isSpoken(drafted()) || openCalls(turns.at(-1)).length > 0;

async function send() {
  await reading;
  if (running || !hasDraft()) return;
  const turn = { ...drafted(), answer: emptyAnswer(ui.model.value, ui.format.value === "schema") };
  const { signal } = (running = new AbortController());
  try {
    await ask(turn, await requestFor([...turns, turn]), signal);
  } finally {
    running = null;
    ui.send.textContent = "Send";
    saveChat();
  }
  if (turns.includes(turn) && turn.attachments.length) await showCosts(turn);
}

async function ask(turn, { body, owners }, signal) {
  const { question, reply } = showTurn(turn);
  turns.push(turn);
  setDraft(ui.text.value.slice(turn.text.length), attached.slice(turn.attachments.length));
  ui.send.textContent = "Stop";
  const watching = setInterval(() => (!turn.answer.first || ui.state.textContent) && showState(), STATUS_MS);
  try {
    for await (const chunk of chunks(await api("v1/chat/completions", body, signal))) reply.add(chunk);
  } catch (error) {
    if (!signal.aborted) throw explain(error, owners);
    if (turn.answer.finish === "broken") turn.answer.finish = "stopped";
  } finally {
    clearInterval(watching);
    if (ui.state.textContent) showState();
    if (turns.includes(turn)) (turn.answer.first ? keep : takeBack)(reply, question);
  }
}

function keep(reply) {
  following(() => reply.end());
  lockResults();
  // The focus moves only from an empty message box, where nobody is typing.
  const isIdle = [ui.text, ui.send, document.body].includes(document.activeElement) && !ui.text.value;
  if (isIdle) reply.node.querySelector(".call input")?.focus();
}

// A turn that got no reply returns to the draft, so that it cannot spoil the turns after it.
function takeBack(reply, question) {
  const { text, attachments } = turns.pop();
  reply?.node.remove();
  question?.remove();
  setDraft(text + ui.text.value, [...attachments, ...attached]);
}

// Asked for after the reply, so that it adds nothing to the time to the first token.
async function showCosts({ attachments, answer }) {
  const costs = await costsOf(attachments, answer.model, turns);
  following(() => attachments.forEach((each, index) => {
    captions.get(each).textContent = each.cost = costs[index];
  }));
  saveChat();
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
  ui.text.focus();
  ui.error.textContent = (await adding).join(" ");
}

// The draft if there is one, or else the last turn again, with the settings as they now are.
async function copy(write) {
  await reading;
  const asked = isSpoken(drafted()) ? [...turns, drafted()] : turns;
  const { body } = await requestFor(asked.length ? asked : [{ text: "Hello!", attachments: [] }]);
  ui.snippet.value = write(new URL("v1", location).href, body);
  const copied = await toClipboard(ui.snippet.value);
  ui.copied.textContent = `${copied ? "Copied" : "Copy this"}. Set BEAMSPLIT_API_KEY if the server needs a key.`;
  ui.dialog.showModal();
  ui.snippet.setSelectionRange(0, copied ? 0 : ui.snippet.value.length);
  ui.snippet.scrollTop = 0;
}

async function restore() {
  const loading = loadChat();
  showEditors();
  ({ turns, attached } = await loading);
  if (turns.length && !turns.at(-1).answer.first) takeBack();
  for (const turn of turns) following(() => showTurn(turn).reply.end());
  if (turns.length) lockResults();
  setDraft(ui.text.value, attached);
  ui.log.scrollTop = ui.log.scrollHeight;
  document.oninput = window.onpagehide = saveChat;
}

// Wiring

function showEditors() {
  ui.definition.hidden = ui.choice.value === "none";
  ui.shape.hidden = ui.format.value === "text";
}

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
ui.send.onclick = (event) => {
  event.preventDefault();
  // The second click of a double click would land on Stop.
  if (event.detail > 1) return;
  if (running) running.abort();
  else reporting(send)();
};
ui.clear.onclick = reporting(() => {
  running?.abort();
  for (const { attachments } of turns.splice(0)) attachments.forEach(eraseFile);
  ui.log.replaceChildren();
  ui.text.focus();
  saveChat();
});
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = (event) => {
  attachFrom(event, ui.files);
  ui.files.value = "";
};
ui.key.oninput = () => setKey(ui.key.value);
ui.key.onchange = reporting(async () => {
  await listModels();
  if (IS_WIDE.matches) return;
  ui.settings.open = false;
  ui.text.focus();
});
ui.model.onchange = showState;
ui.choice.onchange = ui.format.onchange = showEditors;
ui.curl.onclick = reporting(() => copy(asCurl));
ui.python.onclick = reporting(() => copy(asPython));
ui.close.onclick = () => ui.dialog.close();
document.onpaste = (event) => {
  // Spreadsheets and word processors add a picture of what was copied. The text is what was meant.
  const { types } = event.clipboardData;
  if (!(types.includes("text/html") && event.clipboardData.getData("text/plain").trim())) attachFrom(event, event.clipboardData);
};
document.ondrop = (event) => attachFrom(event, event.dataTransfer);
document.ondragover = (event) => event.preventDefault();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !ui.dialog.open) running?.abort();
};

ui.key.value = apiKey;
ui.tool.value = JSON.stringify(WEATHER_TOOL, null, 2);
ui.schema.value = JSON.stringify(CITY_SCHEMA, null, 2);
ui.settings.open = IS_WIDE.matches;
reporting(listModels)();
reading = restore();
