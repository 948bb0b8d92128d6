// Images, clips and documents: which one a file is, its part in a request, and its preview.

const MIB = 1024 * 1024;
// As base64 it must fit in one JavaScript string. The server has limits of its own.
const LARGEST_FILE = 256 * MIB;
const IMAGE_NAME = /\.(png|jpe?g|gif|webp|avif|bmp|hei[cf])$/i;
// These may have pages or pictures. A TIFF goes as a file, so that all its pages are read.
const DOCUMENT_NAME = /\.(doc[xm]?|ppt[xm]?|xls[xmb]?|od[tps]|rtf|tiff?)$/i;
const CLIP_NAME = /\.(mp4|m4v|mov|webm|mkv|avi|mpe?g|3gp|flv|wmv)$/i;

async function kindOf(file) {
  const start = await file.slice(0, 1024).text();
  if (start.startsWith("%PDF-") || /\.pdf$/i.test(file.name)) return "PDF";
  if (DOCUMENT_NAME.test(file.name) || file.type === "image/tiff") return "document";
  if (IMAGE_NAME.test(file.name) || /^image\/(?!svg)/.test(file.type)) return "image";
  // Browsers take TypeScript's .ts for a video, but no text holds a zero byte.
  if (CLIP_NAME.test(file.name) || (file.type.startsWith("video/") && start.includes("\0"))) return "clip";
  return "file";
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function attachment(file) {
  if (file.size > LARGEST_FILE) {
    throw new Error(`${file.name} is ${sizeOf(file.size)}; this page sends files of up to ${sizeOf(LARGEST_FILE)}.`);
  }
  // A copy in memory stays readable after the file on disk is changed or moved.
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. If it is a folder, attach the files in it.`);
  });
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const copy = new File([bytes], file.name, { type: file.type });
  const made = { id: crypto.getRandomValues(new Uint32Array(4)).join("-"), kind: await kindOf(copy), file: copy };
  await saveFile(made);
  return { ...made, preview: URL.createObjectURL(copy) };
}

const dataUrls = new WeakMap();

async function partOf({ kind, file }) {
  if (!dataUrls.has(file)) dataUrls.set(file, dataUrl(file));
  const url = await dataUrls.get(file);
  return {
    image: { type: "image_url", image_url: { url } },
    clip: { type: "video_url", video_url: { url } },
  }[kind] ?? { type: "file", file: { filename: file.name, file_data: url } };
}

function sizeOf(bytes) {
  return bytes < MIB ? `${Math.ceil(bytes / 1024)} KiB` : `${Number((bytes / MIB).toFixed(1))} MiB`;
}

// The server reads formats that a browser cannot show, such as HEIC. Those get a label, as documents do.
function figureOf({ kind, file: { name, size }, preview }, isSent, extra) {
  const label = element("div", { className: "file" },
    element("b", { title: name }, name), element("span", {}, `${kind[0].toUpperCase()}${kind.slice(1)} · ${sizeOf(size)}`));
  const source = { src: preview, title: name, onerror: ({ target }) => target.replaceWith(label) };
  const shown = kind === "image" ? element("img", { ...source, alt: name })
    : kind === "clip" && isSent ? element("video", { ...source, ariaLabel: name, controls: true, muted: true, playsInline: true })
    : label;
  return element("figure", {}, shown, extra);
}

// Describes what each of the last turn's attachments cost, from the server's own counts.
async function costsOf(attachments, model, turns) {
  const count = async (messages) => (await api("tokenize", { model, messages })).json();
  const countAlone = async (...some) => count([await userMessage({ text: "?", attachments: some })]);
  // Images may be shrunk to fit beside each other, so they are counted in their conversation.
  if (attachments.every(({ kind }) => ["image", "clip"].includes(kind))) {
    const { media_tokens } = await count((await requestFor(turns.slice(0, turns.findLastIndex(
      (turn) => turn.attachments === attachments) + 1))).body.messages);
    if (media_tokens.length >= attachments.length) return media_tokens.slice(-attachments.length).map((each) => counted(each, "token"));
  }
  const [bare, ...each] = await Promise.all([countAlone(), ...attachments.map((one) => countAlone(one))]);
  return attachments.map(({ kind }, index) => {
    const { count: tokens, media_tokens: { length: drawn } } = each[index];
    const form = { PDF: `${counted(drawn, "page")} as images`, document: `with ${counted(drawn, "image")}` }[kind];
    return [counted(tokens - bare.count, "token"), drawn ? form : "read as text"].filter(Boolean).join(", ");
  });
}
