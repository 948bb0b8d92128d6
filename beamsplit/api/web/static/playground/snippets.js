// Writes a chat request as a command or a program. Each reads the key from the environment.

// JSON leaves these as they are, but a terminal or an editor would act on them.
const UNPRINTABLE = /[\u007f-\u009f\u2028\u2029]/g;

function json(value, indent) {
  const escaped = (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0");
  return JSON.stringify(value, null, indent).replace(UNPRINTABLE, escaped);
}

// A quoted here-document expands nothing, and holds a photo that no argument could.
function asCurl(baseUrl, body) {
  return `curl -N '${baseUrl.replaceAll("'", "%27")}/chat/completions' \\
  -H "Authorization: Bearer $BEAMSPLIT_API_KEY" \\
  -H 'Content-Type: application/json' \\
  --data-binary @- <<'JSON'
${json(body, 2)}
JSON
`;
}

function asPython(baseUrl, body) {
  const fields = Object.entries(body).map(([key, value]) => `    ${key}=${literal(value, 1)},\n`);
  return `import os

from openai import OpenAI

client = OpenAI(
    base_url=${json(baseUrl)},
    api_key=os.environ.get("BEAMSPLIT_API_KEY", "unused"),
)
stream = client.chat.completions.create(
${fields.join("")})
for chunk in stream:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)
        for call in choice.delta.tool_calls or []:
            print(call.function.name or "", call.function.arguments or "", sep="", end="")
print()
`;
}

function literal(value, depth) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return json(value);
  const isList = Array.isArray(value);
  const indent = "    ".repeat(depth);
  const lines = Object.entries(value).map(
    ([key, item]) => `${indent}    ${isList ? "" : json(key) + ": "}${literal(item, depth + 1)},\n`,
  );
  const [open, close] = isList ? "[]" : "{}";
  return `${open}\n${lines.join("")}${indent}${close}`;
}
