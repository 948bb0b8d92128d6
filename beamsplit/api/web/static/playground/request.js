// Turns the conversation and the settings on screen into a request, and its errors into advice.

const WEATHER_TOOL = {
  name: "get_weather",
  description: "Get a city's weather.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};
const CITY_SCHEMA = {
  type: "object",
  properties: { city: { type: "string" }, population: { type: "integer" } },
  required: ["city", "population"],
};
const REMEDIES = {
  context_length_exceeded: "Start a new chat, remove an attachment, or lower Max tokens.",
  model_failed: "Choose another model, or see why in the console.",
  429: "Wait a moment, and send it again.",
  503: "Wait a moment and send it again, or see why in the console.",
};

// A turn is { text, attachments, answer }. One that only gives the results of calls has no text or files.
const isSpoken = ({ text, attachments }) => Boolean(text.trim() || attachments.length);
const openCalls = (turn) => (turn?.answer?.finish === "tool_calls" ? turn.answer.calls : []);

async function userMessage({ text, attachments }) {
  const parts = await Promise.all(attachments.map(partOf));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

// The request for the last turn's answer. `owners` holds the attachments of each of its messages.
async function requestFor(turns) {
  const messages = ui.system.value ? [{ role: "system", content: ui.system.value }] : [];
  const owners = [];
  for (const [index, turn] of turns.entries()) {
    const earlier = turns[index - 1];
    if (earlier) messages.push(messageOf(earlier.answer));
    messages.push(...openCalls(earlier).map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result })));
    if (isSpoken(turn)) owners[messages.push(await userMessage(turn)) - 1] = turn.attachments;
  }
  const body = { model: ui.model.value, messages };
  if (ui.temperature.value) body.temperature = Number(ui.temperature.value);
  if (ui.limit.value) body.max_tokens = Number(ui.limit.value);
  if (ui.choice.value !== "none") {
    // One function or a list of them, bare or as a request holds them.
    const tools = [jsonIn(ui.tool, "The tool's definition")].flat();
    body.tools = tools.map((tool) => ({ type: "function", function: tool?.function ?? tool }));
    // After a result the model must be free to answer in words.
    body.tool_choice = messages.at(-1).role === "tool" ? "auto" : ui.choice.value;
  }
  if (ui.format.value === "schema") {
    const given = jsonIn(ui.schema, "The schema");
    const json_schema = given?.json_schema ?? (given?.schema ? given : { schema: given });
    body.response_format = { type: "json_schema", json_schema: { name: "reply", ...json_schema } };
  }
  return { body: { ...body, stream: true, stream_options: { include_usage: true } }, owners };
}

function jsonIn(box, what) {
  try {
    return JSON.parse(box.value);
  } catch (error) {
    throw new Error(`${what} is not JSON: ${error.message}. Mend it under Settings.`);
  }
}

// The server names a field by its path. A person knows it as a file, or by its label on this page.
function explain(error, owners) {
  if (!(error instanceof Refusal)) return error;
  const path = /messages\[(\d+)\]\.content\[(\d+)\](?:\.\w+)*/g;
  const nameAt = (found, message, part) => owners[message]?.[part]?.file.name ?? found;
  const [inParam] = (error.param ?? "").matchAll(path);
  const name = inParam && owners[inParam[1]]?.[inParam[2]]?.file.name;
  let text = error.message.replace(path, nameAt).replace(/\bmax_tokens\b/g, "Max tokens").replace(/(?<=\w)$/, ".");
  if (name && !text.includes(name)) text = `${name}: ${text}`;
  const remedy = REMEDIES[error.code] ?? REMEDIES[error.status] ?? (name && "Remove that file, or choose another model.");
  return new Error([text, remedy].filter(Boolean).join(" "));
}
