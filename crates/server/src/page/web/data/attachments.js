// Reads a file as an image or as text.

import { size } from "../lib/words.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_IMAGE_BYTES = 20e6;
const MAX_TEXT_BYTES = 8e6;

async function readImage(file) {
  const picture = await createImageBitmap(file).catch(() => null);
  if (!picture) throw new Error("it is damaged, or not the image that its name says.");
  picture.close();
  const reader = new FileReader();
  await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
  return reader.result;
}

// Windows programs save UTF-16 with a mark, or their own code page.
function decode(bytes) {
  const marked = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()];
  try {
    return new TextDecoder(marked ?? "utf-8", { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

async function readText(file) {
  const bytes = await file.arrayBuffer().catch(() => null);
  if (!bytes) throw new Error("it cannot be read.");
  const text = decode(new Uint8Array(bytes));
  if (text.includes("\0") || text.startsWith("%PDF-")) throw new Error("it is neither text nor a PNG, JPEG, WebP or GIF image.");
  return text.replaceAll("\r\n", "\n");
}

export async function readAttachment(file) {
  const isImage = IMAGE_TYPES.includes(file.type);
  const limit = isImage ? MAX_IMAGE_BYTES : MAX_TEXT_BYTES;
  if (file.size > limit) throw new Error(`it has ${size(file.size)}, and the limit is ${size(limit)}.`);
  return isImage ? { name: file.name, image: await readImage(file) } : { name: file.name, text: await readText(file) };
}
