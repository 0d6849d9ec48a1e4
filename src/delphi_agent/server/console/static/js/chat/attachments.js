// The images that will go with the next message.

import { fill, h } from "../dom.js";
import { iconButton } from "../widgets.js";
import { dataUrl } from "../workspace.js";

const MAX_BYTES = 8 << 20; // as base64 they then fit the server's limit on a request

export class Attachments {
  element = h("div.attachments");
  #images = [];

  get forRequest() {
    return this.#images.map(({ file, url }) => ({ mediaType: file.type, data: url.split(",")[1] }));
  }

  async add(files) {
    for (const file of files) {
      if (!file.type.startsWith("image/"))
        throw new Error(`${file.name} is not an image. Upload it under Files.`);
      if (this.#images.reduce((size, image) => size + image.file.size, file.size) > MAX_BYTES) {
        throw new Error(`With ${file.name} the images would be over 8 MiB. Upload it under Files.`);
      }
      const url = await dataUrl(file);
      this.#set([...this.#images, { file, url }]);
    }
  }

  clear() {
    this.#set([]);
  }

  #set(images) {
    this.#images = images;
    const thumbnail = (image) => {
      const remove = () => this.#set(images.filter((other) => other !== image));
      const { name } = image.file;
      return h(
        "div",
        null,
        h("img", { src: image.url, alt: name }),
        iconButton("close", `Remove ${name}`, remove),
      );
    };
    fill(this.element, images.map(thumbnail));
  }
}
