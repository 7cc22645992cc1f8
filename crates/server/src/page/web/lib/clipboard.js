// The button that copies.

import { icon, iconButton } from "./icons.js";

const CONFIRMED_MS = 1500;

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that came over plain HTTP from another machine has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    const isCopied = await copy(text());
    button.replaceChildren(icon(isCopied ? "check" : "close"));
    button.ariaLabel = isCopied ? "Copied" : "The browser did not allow the copy";
    setTimeout(() => {
      button.replaceChildren(icon("copy"));
      button.ariaLabel = label;
    }, CONFIRMED_MS);
  });
  return button;
}
