// A session's files. They are fetched with the caller's identity, and never opened as pages.

import { getPage, request, sessionPath } from "./api.js";
import { h } from "./dom.js";

const MAX_IMAGE_BYTES = 20 << 20;
const IMAGE_TYPES = new Map(
  Object.entries({
    png: "png",
    jpg: "jpeg",
    jpeg: "jpeg",
    gif: "gif",
    webp: "webp",
    bmp: "bmp",
    svg: "svg+xml",
  }),
);

export function imageType(path) {
  const type = IMAGE_TYPES.get(path.split(".").pop().toLowerCase());
  return type && `image/${type}`;
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export class Workspace {
  /** With `entryId`, files are read as they were at that entry. */
  constructor(sessionId, entryId) {
    this.sessionId = sessionId;
    this.entryId = entryId;
    this.base = sessionPath(sessionId);
  }

  at(entryId) {
    return new Workspace(this.sessionId, entryId);
  }

  list(limit, cursor) {
    return getPage(`${this.base}/files`, { limit, cursor });
  }

  upload(path, body) {
    return this.#file(path, { method: "PUT", body });
  }

  remove(path) {
    return this.#file(path, { method: "DELETE" });
  }

  /** The first `limit` bytes, and whether that is the whole file. */
  async read(path, limit) {
    const reader = (await this.#file(path)).body.getReader();
    const chunks = [];
    for (let size = 0; size <= limit; size += chunks.at(-1).length) {
      const { value, done } = await reader.read();
      if (done) return { blob: new Blob(chunks), whole: true };
      chunks.push(value);
    }
    reader.cancel();
    return { blob: new Blob(chunks).slice(0, limit), whole: false };
  }

  /** A data: URL for an <img>. A blob: URL would give an SVG this page's origin if opened in a tab. */
  async imageUrl(path) {
    const { blob, whole } = await this.read(path, MAX_IMAGE_BYTES);
    if (!whole) throw new Error("This image is too large to show. Download it instead.");
    return dataUrl(new Blob([blob], { type: imageType(path) }));
  }

  async download(path) {
    await save(await this.#file(path), path.split("/").pop());
  }

  async downloadAll() {
    await save(await request(`${this.base}/workspace.tar.gz`), "workspace.tar.gz");
  }

  #file(path, options) {
    const encoded = path.split("/").map(encodeURIComponent).join("/");
    return request(`${this.base}/files/${encoded}`, { query: { entryId: this.entryId }, ...options });
  }
}

async function save(response, name) {
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
