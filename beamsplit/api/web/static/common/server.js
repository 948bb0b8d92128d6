// Calls this server. Every URL is relative, so the pages work under any prefix.

class KeyRefused extends Error {}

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
  if (response.status === 401) throw new KeyRefused("This server needs a valid API key.");
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered ${response.status}.`);
}
