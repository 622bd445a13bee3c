// DOM construction and in-place patching. Strings always become text nodes, never HTML.

const SVG_TAGS = new Set(["svg", "path", "rect", "line", "g", "title"]);
const HANDLERS = ["onclick", "onsubmit", "onchange"];

/** Hyperscript element factory. `tag` may have classes (`td.number`). Skips null and false children. */
export function createElement(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = SVG_TAGS.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.length > 0) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) element[key] = value;
    else if (value !== false && value != null)
      element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const bindTag = (tag) =>
  new Proxy((...children) => createElement(tag, ...children), {
    get: (target, className) => bindTag(`${tag}.${className}`),
  });

/** Element factories by tag and class: `tags.p.muted(text)` is `createElement("p.muted", text)`. */
export const tags = new Proxy({}, { get: (target, name) => bindTag(name) });

/** Applies only the differences from `next`, which preserves focus, selection, scroll and input. */
export function patchNode(current, next) {
  const getKey = (node) => `${node.nodeName} ${node.dataset?.key}`;
  if (getKey(current) !== getKey(next)) return current.replaceWith(next);
  if (current.nodeType === Node.TEXT_NODE) {
    if (current.data !== next.data) current.data = next.data;
    return;
  }
  for (const name of new Set([...current.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  for (const name of HANDLERS) current[name] = next[name];
  const [currentChildren, nextChildren] = [[...current.childNodes], [...next.childNodes]];
  currentChildren.slice(nextChildren.length).forEach((child) => child.remove());
  nextChildren.forEach((child, index) =>
    currentChildren[index] ? patchNode(currentChildren[index], child) : current.append(child),
  );
}
