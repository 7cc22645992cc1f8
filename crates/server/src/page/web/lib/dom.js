// Makes elements. A string only ever becomes a text node or a property, never markup.

export const byId = (id) => document.getElementById(id);

// Children that are false, null or empty are left out.
export function element(tag, { dataset, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.dataset, dataset);
  made.append(...children.filter(Boolean));
  return made;
}

// Text that has not changed keeps its selection, and is not announced again.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

// The focus goes to the new element with the old one's `data-key`.
export function replaceKeepingFocus(parent, children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...children);
  if (key) focusKey(parent, key);
}

export function focusKey(parent, key) {
  parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

// A phone's keyboard has no Shift+Enter, so there Enter starts a line. Safari marks the Enter that ends a composed
// word only by its key code.
export function isSubmitKey(event) {
  const isComposing = event.isComposing || event.keyCode === 229;
  return event.key === "Enter" && !event.shiftKey && !isComposing && !matchMedia("(pointer: coarse)").matches;
}

// A hidden copy of the text gives a text area in `.growing` its height.
export function fitHeight(textarea) {
  textarea.parentElement.dataset.text = textarea.value.slice(0, 5000);
}
