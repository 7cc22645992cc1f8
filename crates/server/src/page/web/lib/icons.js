// Line drawings on a grid of 24.

import { element } from "./dom.js";

const PATHS = {
  box: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  check: "M5 13l4 4 10-10",
  clip: "M17 8v8a5 5 0 0 1-10 0V6.5a3.25 3.25 0 0 1 6.5 0V15.5a1.5 1.5 0 0 1-3 0V8",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  down: "M12 5v14M6 13l6 6 6-6",
  download: "M12 4v11M7 10l5 5 5-5M5 20h14",
  edit: "M4 20l1-5L16 4l4 4L9 19zM13 7l4 4",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  left: "M14 7l-5 5 5 5",
  logo: "M5 18h4.5v-6h5V6H19",
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  retry: "M19.5 14a7.75 7.75 0 1 1-1.5-7l2 2.5M20 4v5.5h-5.5",
  right: "M10 7l5 5-5 5",
  search: "M4 10.5a6.5 6.5 0 1 0 13 0 6.5 6.5 0 1 0-13 0M15.5 15.5L20 20",
  sliders: "M4 8h9M17 8h3M4 16h3M11 16h9M13 8a2 2 0 1 0 4 0 2 2 0 1 0-4 0M7 16a2 2 0 1 0 4 0 2 2 0 1 0-4 0",
  stop: "M7.5 7.5h9v9h-9z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  up: "M12 19V5M6 11l6-6 6 6",
  upload: "M12 15V4M7 9l5-5 5 5M5 20h14",
};
const SVG = "http://www.w3.org/2000/svg";

export function icon(name) {
  const drawing = document.createElementNS(SVG, "svg");
  drawing.setAttribute("viewBox", "0 0 24 24");
  drawing.setAttribute("aria-hidden", "true");
  drawing.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return drawing;
}

export function iconButton(name, label, onclick, key = name) {
  const properties = { type: "button", className: "icon", title: label, ariaLabel: label, onclick, dataset: { key } };
  return element("button", properties, icon(name));
}
