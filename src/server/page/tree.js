// Plain descriptions of elements, and the least change that takes the page from one to the next. What did not change
// keeps its nodes, so a growing reply keeps its layout, the reader's selection and the buttons under the pointer.

import { element } from "./dom.js";

// A child is a tree or a string. Neighbouring strings become one text node.
export function tree(tag, parts = [], properties = {}) {
  const children = [];
  for (const part of parts) {
    if (typeof part === "string" && typeof children.at(-1) === "string") children[children.length - 1] += part;
    else if (part !== "") children.push(part);
  }
  return { tag, properties, children };
}

function build(child) {
  if (typeof child === "string") return new Text(child);
  const node = element(child.tag, child.properties);
  patch(node, [], child.children);
  return node;
}

// Trees with the same tag always set the same properties, though maybe to other values.
function alike(a, b) {
  return a.tag && a.tag === b.tag && Object.keys(a.properties).every((name) => a.properties[name] === b.properties[name]);
}

function update(node, before, after) {
  if (before === after) return;
  if (alike(before, after)) patch(node, before.children, after.children);
  else if (!before.tag && !after.tag && after.startsWith(before)) node.appendData(after.slice(before.length));
  else node.replaceWith(build(after));
}

// The parent's nodes must be those that `before` describes.
export function patch(parent, before, after) {
  const nodes = before.length ? [...parent.childNodes] : [];
  after.forEach((child, i) => (i < nodes.length ? update(nodes[i], before[i], child) : parent.append(build(child))));
  for (const node of nodes.slice(after.length)) node.remove();
}
