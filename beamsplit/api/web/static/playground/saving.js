// Keeps the chat, the draft and the settings through a reload, or a visit to another page.
// Text goes in the tab's storage. Files are too large for that, and go in IndexedDB under the tab's id.

const SAVED_NAME = `beamsplit chat ${location.pathname}`;
const SAVED_CONTROLS = ["model", "system", "temperature", "limit", "choice", "tool", "format", "schema", "text"];
// No tab says that it has closed, so a file that no tab has used for this long is erased.
const KEPT_MS = 24 * 3600 * 1000;

const whenDone = (request) => new Promise((resolve, reject) => {
  Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) });
});
let database = null;

// Where the browser blocks storage, the page works all the same, and keeps nothing.
async function withFiles(use) {
  try {
    database ??= whenDone(Object.assign(indexedDB.open("beamsplit"), {
      onupgradeneeded: ({ target }) => target.result.createObjectStore("files").createIndex("used", "used"),
    }));
    return await whenDone(use((await database).transaction("files", "readwrite").objectStore("files")));
  } catch {
    return undefined;
  }
}

const saveFile = ({ id, file }) => withFiles((files) => files.put({ file, used: Date.now() }, id));

function eraseFile({ id, preview }) {
  URL.revokeObjectURL(preview);
  withFiles((files) => files.delete(id));
}

function saveChat() {
  const controls = Object.fromEntries(SAVED_CONTROLS.map((id) => [id, ui[id].value]));
  const withoutFiles = (key, value) => (["file", "preview"].includes(key) ? undefined : value);
  try {
    sessionStorage.setItem(SAVED_NAME, JSON.stringify({ controls, turns, attached }, withoutFiles));
  } catch {}
}

async function loadAttachments(saved) {
  const loaded = await Promise.all(saved.map(async (each) => {
    const { file } = (await withFiles((files) => files.get(each.id))) ?? {};
    if (!file) return [];
    await saveFile({ ...each, file });
    return { ...each, file, preview: URL.createObjectURL(file) };
  }));
  if (loaded.flat().length < saved.length) ui.error.textContent = "Some of this chat's files are no longer kept. Attach them again.";
  return loaded.flat();
}

// Sets the controls at once, and gives the turns and the draft's attachments when their files are read.
async function loadChat() {
  let saved = null;
  try {
    saved = JSON.parse(sessionStorage.getItem(SAVED_NAME));
  } catch {}
  const { controls = {}, turns = [], attached = [] } = saved ?? {};
  if (controls.model && controls.model !== "auto") ui.model.append(new Option(controls.model));
  for (const [id, value] of Object.entries(controls)) ui[id].value = value;
  for (const turn of turns) turn.attachments = await loadAttachments(turn.attachments);
  const loaded = { turns, attached: await loadAttachments(attached) };
  withFiles((files) => files.index("used").getAllKeys(IDBKeyRange.upperBound(Date.now() - KEPT_MS)))
    .then((ids = []) => ids.forEach((id) => eraseFile({ id })));
  return loaded;
}
