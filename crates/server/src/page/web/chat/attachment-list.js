// Attachments, as the items of a list.

import { element } from "../lib/dom.js";
import { icon, iconButton } from "../lib/icons.js";
import { size } from "../lib/words.js";

// With `onRemove`, each has a button that calls it with the others.
export function attachmentItems(attachments, onRemove) {
  return attachments.map((attachment, index) => {
    const { name, image, text } = attachment;
    const shown = image
      ? [element("img", { src: image, alt: name, title: name })]
      : [icon("file"), element("span", {}, name), element("small", {}, size(text.length))];
    const remove = onRemove && iconButton("close", `Remove ${name}`, () => onRemove(attachments.toSpliced(index, 1)));
    return element("li", { className: image ? "image" : "file" }, ...shown, remove);
  });
}
