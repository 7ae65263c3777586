// Everything reaches the document as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Leaves an unchanged text alone, so that a selection stays and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setState(node, state) {
  setText(node, state);
  node.dataset.state = state;
  return node;
}

export const figure = (value, maximumFractionDigits = 0) => value.toLocaleString("en", { maximumFractionDigits });

export const count = (value, noun) => `${figure(value)} ${noun}${value === 1 ? "" : "s"}`;
