// The only module that creates elements. A string always becomes a text node, so user input is never parsed as markup.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const $ = (id) => document.getElementById(id);

export const h = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const createButton = (action, name, attributes) =>
  h("button", { "data-action": action, "data-key": action, ...attributes }, name);

// Patches only the differences, so that focus, a selection and a click in progress survive each refresh.
// An element with a `data-key` is never reused for another key. If the focused element is removed,
// the focus moves to the container, where Enter does nothing.
export function render(id, ...children) {
  const container = $(id), hadFocus = container.contains(document.activeElement);
  patchChildren(container, h("div", {}, children));
  if (hadFocus && !container.contains(document.activeElement)) {
    container.tabIndex = -1;
    container.focus({ preventScroll: true });
  }
}

// Children are paired by their tag and key, and by their order among those that share both.
function indexChildren(parent) {
  const counts = new Map();
  return new Map([...parent.childNodes].map((node) => {
    const name = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${counts.get(name)} ${name}`, node];
  }));
}

function patchChildren(current, target) {
  const currentChildren = indexChildren(current), targetChildren = indexChildren(target);
  for (const [identity, node] of currentChildren) targetChildren.has(identity) || node.remove();
  [...targetChildren].forEach(([identity, next], index) => {
    const node = currentChildren.get(identity) ?? next;
    if (current.childNodes[index] !== node) current.insertBefore(node, current.childNodes[index] ?? null);
    if (node.isEqualNode(next)) return;
    if (node.nodeType === Node.TEXT_NODE) return void (node.data = next.data);
    for (const name of node.getAttributeNames()) next.hasAttribute(name) || node.removeAttribute(name);
    for (const { name, value } of next.attributes) node.setAttribute(name, value);
    patchChildren(node, next);
  });
}
