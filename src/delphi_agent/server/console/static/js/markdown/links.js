// Where a link or an image in Markdown may lead: to the web on a click, or into the workspace.

import { h } from "../dom.js";
import { previewFile } from "../preview.js";
import { button } from "../widgets.js";
import { imageType } from "../workspace.js";

const MOST_IMAGES = 50; // of one message

export class Links {
  #images = new Map();

  constructor(workspace) {
    this.workspace = workspace;
  }

  link(target, content) {
    if (/^(https?:\/\/|mailto:)/i.test(target)) {
      return h("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, content);
    }
    const path = workspacePath(target);
    return path ? button(content, () => previewFile(this.workspace, path), "link") : h("span", null, content);
  }

  /** An image from anywhere else becomes a link: loading it would tell its host what the model chose to say. */
  image(target, alt) {
    const path = workspacePath(target);
    const room = this.#images.has(path) || this.#images.size < MOST_IMAGES;
    if (!path || !imageType(path) || !room) return this.link(target, alt || target);
    if (!this.#images.has(path)) this.#images.set(path, this.workspace.imageUrl(path));
    const image = h("img", { alt: alt || path });
    this.#images.get(path).then(
      (url) => (image.src = url),
      (error) => (image.title = error.message),
    );
    return image;
  }
}

function workspacePath(target) {
  let path = target.replace(/^(sandbox:)?\/workspace\//, "");
  if (/^([a-z][a-z0-9+.-]*:|[/\\#])/i.test(path)) return null;
  try {
    path = decodeURIComponent(path);
  } catch {
    // A lone % is part of the name.
  }
  const parts = path.split("/").filter((part) => part && part !== ".");
  return parts.includes("..") ? null : parts.join("/"); // with .. a URL would reach another route
}
