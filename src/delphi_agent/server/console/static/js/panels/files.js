// The workspace as a list, with upload, preview, download and delete.

import { confirmDeletion } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { bytes } from "../format.js";
import { icon } from "../icons.js";
import { previewFile } from "../preview.js";
import { acceptDrops, button, emptyState, filePicker, iconButton, toast } from "../widgets.js";
import { imageType } from "../workspace.js";

const PAGE = 500;

export class FilesPanel {
  #list = h("ul.files", { "aria-label": "Files" });
  #empty = emptyState(
    "folder",
    "No files yet",
    "Drop files here for the agent. What it writes shows up here too.",
  );
  #more = button("Show more files", () => this.#showMore());
  #archive = button([icon("download"), "Download all"], () => this.workspace.downloadAll());
  #pages = 1;
  #shown = "";

  constructor(workspace, onChange) {
    this.workspace = workspace;
    this.onChange = onChange;
    const upload = (files) => this.#upload(files);
    this.picker = filePicker((open) => button([icon("upload"), "Upload"], open), {}, upload);
    const body = h("div.panel-body", null, this.#list, this.#empty, this.#more);
    this.element = h("div.panel", null, body, h("footer.actions", null, this.picker, this.#archive));
    this.#more.hidden = this.#archive.hidden = true;
    acceptDrops(this.element, upload);
  }

  async refresh() {
    let [files, cursor] = [[], null];
    for (let page = 0; page < this.#pages && (cursor || !page); page++) {
      const { items, next } = await this.workspace.list(PAGE, cursor);
      [files, cursor] = [files.concat(items), next];
    }
    this.#more.hidden = !cursor;
    this.#empty.hidden = files.length > 0;
    this.#archive.hidden = !files.length;
    const listing = JSON.stringify(files);
    if (listing === this.#shown) return; // the focus stays where it is
    this.#shown = listing;
    fill(
      this.#list,
      files.map((file) => this.#row(file)),
    );
  }

  #showMore() {
    this.#pages++;
    return this.refresh();
  }

  #row({ path, type, size }) {
    const isFile = type === "file";
    const label = [
      icon(type === "directory" ? "folder" : imageType(path) ? "image" : "file"),
      h("span.subject", { title: path }, path),
      isFile && h("span.hint", null, bytes(size)),
    ];
    return h(
      "li",
      null,
      isFile ? button(label, () => previewFile(this.workspace, path), "row") : h("span.row", null, label),
      isFile && iconButton("download", `Download ${path}`, () => this.workspace.download(path)),
      iconButton("trash", `Delete ${path}`, () => this.#remove(path)),
    );
  }

  async #upload(files) {
    for (const file of files) {
      toast(`Uploading ${file.name}…`);
      await this.workspace.upload(file.name, file);
      toast(`Uploaded ${file.name}.`);
      this.onChange();
    }
  }

  async #remove(path) {
    if (!(await confirmDeletion(`Delete ${path}?`, "Going back in the tree brings it back."))) return;
    await this.workspace.remove(path);
    this.picker[0].focus();
    this.onChange();
  }
}
