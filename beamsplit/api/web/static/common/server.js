// Calls this server. Every URL is relative, so the pages work under any prefix.

class KeyRefused extends Error {}

// An error from the server, with its `code`, `param` and `status`.
class Refusal extends Error {
  constructor({ message, ...facts }) {
    super(message);
    Object.assign(this, facts);
  }
}

// The key lasts as long as the tab, across reloads and both pages, unless the browser blocks storage.
const KEY_NAME = `beamsplit key ${location.pathname.replace(/[^/]*$/, "")}`;
let apiKey = "";
try {
  apiKey = sessionStorage.getItem(KEY_NAME) ?? "";
} catch {}

function setKey(key) {
  apiKey = key.trim();
  try {
    sessionStorage.setItem(KEY_NAME, apiKey);
  } catch {}
}

async function api(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares a key's UTF-8.
  if (apiKey) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`;
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyRefused(apiKey ? "The server does not accept that key." : "This server needs an API key.");
  const answer = await response.json().catch(() => null);
  throw new Refusal({ message: `The server answered ${response.status}.`, ...answer?.error, status: response.status });
}

const PHASES = {
  downloading: "A replica is downloading the weights.",
  loading: "A replica is loading the model.",
  waiting_for_resources: "A replica is waiting for resources in the cluster.",
};

// Says why a model is in its state.
function causesOf({ state, phase, detail, last_failure }) {
  const causes = [PHASES[phase], detail];
  if (state === "asleep" && !detail) causes.push("The next request wakes it.");
  if (last_failure && !detail.includes(last_failure)) causes.push(`Its last start failed: ${last_failure}`);
  return causes.filter(Boolean).join(" ");
}
