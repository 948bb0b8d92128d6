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
  const [kind, url] = await Promise.all([kindOf(file), dataUrl(file)]).catch(() => {
    throw new Error(`${file.name} cannot be read.`);
  });
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const part = {
    image: { type: "image_url", image_url: { url } },
    clip: { type: "video_url", video_url: { url } },
  }[kind] ?? { type: "file", file: { filename: file.name, file_data: url } };
  return { kind, part, name: file.name, size: file.size, preview: URL.createObjectURL(file) };
}

function sizeOf(bytes) {
  return bytes < MIB ? `${Math.ceil(bytes / 1024)} KiB` : `${Number((bytes / MIB).toFixed(1))} MiB`;
}

// The server reads formats that a browser cannot show, such as HEIC. Those get a label, as documents do.
function figureOf({ kind, name, size, preview }, isSent, extra) {
  const label = element("div", { className: "file" },
    element("b", { title: name }, name), element("span", {}, `${kind[0].toUpperCase()}${kind.slice(1)} · ${sizeOf(size)}`));
  const source = { src: preview, title: name, onerror: ({ target }) => target.replaceWith(label) };
  const shown = kind === "image" ? element("img", { ...source, alt: name })
    : kind === "clip" && isSent ? element("video", { ...source, ariaLabel: name, controls: true, muted: true, playsInline: true })
    : label;
  return element("figure", {}, shown, extra);
}

// The server lists the tokens of each image, clip and drawn page in order. This gives each
// attachment's share, or nothing when it is unclear whose they are.
function costsOf(attachments, mediaTokens) {
  const count = (...kinds) => attachments.filter(({ kind }) => kinds.includes(kind)).length;
  const pages = mediaTokens.length - count("image", "clip");
  if (pages < 0 || (pages > 0 && count("PDF", "document") !== 1)) return [];
  const left = [...mediaTokens];
  return attachments.map(({ kind }) => {
    const own = left.splice(0, { image: 1, clip: 1, PDF: pages, document: pages, file: 0 }[kind]);
    const tokens = counted(own.reduce((sum, each) => sum + each, 0), "token");
    if (!own.length) return "read as text";
    if (kind === "document") return `${counted(own.length, "image")}, ${tokens}`;
    return kind === "PDF" ? `${counted(own.length, "page")}, ${tokens} as images` : tokens;
  });
}
