const SVG = "http://www.w3.org/2000/svg";

/** Strings among the children become text, never markup. */
export function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svgElement(tag, attributes = {}, ...children) {
  return filled(document.createElementNS(SVG, tag), attributes, children);
}

function filled(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(action, ...children) {
  const made = element("button", { type: "button" }, ...children);
  if (action) made.addEventListener("click", action);
  return made;
}

/** Turn what a cell or a heading says into a button, so that the keyboard reaches it. */
export function makePressable(holder) {
  holder.append(button(null, ...holder.childNodes));
}

export function setCurrent(target, isCurrent) {
  if (isCurrent) target.setAttribute("aria-current", "true");
  else target.removeAttribute("aria-current");
}

/** Scroll a list to one of its items, and leave the page around it where it is. */
export function scrollWithin(list, item, headerHeight = 0) {
  const outer = list.getBoundingClientRect();
  const inner = item.getBoundingClientRect();
  const [above, below] = [inner.top - outer.top - headerHeight, inner.bottom - outer.bottom];
  list.scrollTop += Math.min(above, Math.max(below, 0));
}
