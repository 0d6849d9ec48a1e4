// Shows one file in a dialog: an image through <img>, and anything else as plain text.

import { openDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { button } from "./widgets.js";
import { imageType } from "./workspace.js";

const MAX_TEXT_BYTES = 200_000;

export async function previewFile(workspace, path) {
  const content = await contentOf(workspace, path);
  const download = button([icon("download"), "Download"], () => workspace.download(path));
  const parts = (close) => [
    h("div.preview", { tabindex: 0 }, content),
    h("div.actions", null, download, button("Close", close, "primary")),
  ];
  openDialog(path, parts, "large");
}

async function contentOf(workspace, path) {
  if (imageType(path)) return h("img", { src: await workspace.imageUrl(path), alt: path });
  const { blob, whole } = await workspace.read(path, MAX_TEXT_BYTES);
  const text = await blob.text();
  if (text.includes("\0")) return h("p.hint", null, "This file is not text. Download it to open it.");
  return [
    h("pre", null, text),
    !whole && h("p.hint", null, "This is only the start. Download the file for the rest."),
  ];
}
