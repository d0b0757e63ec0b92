// Describes elements, and brings the document in line with a description. Text only ever becomes text nodes.
// What has not changed is not touched, so a selection, the focus and a screen reader's place all survive a redraw.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked", "selected"]);
const drawn = new WeakMap(); // the description that each element shows

/** `h("p.quiet", {title}, ...children)`. The attributes are optional; `key` tells the items of a list apart. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const given = children[0]?.constructor === Object ? children.shift() : {};
  const { key, ...attributes } = given;
  attributes.class = [...classes, given.class].filter(Boolean).join(" ") || null;
  return new Description(tag, key, attributes, flattened(children));
}

class Description {
  constructor(tag, key, attributes, children) {
    Object.assign(this, { tag, attributes, children, kind: `${tag} ${key ?? attributes.id ?? ""}` });
  }
}

function flattened(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

export function render(parent, ...children) {
  update(parent, flattened(children));
}

function update(parent, children) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), (node) => drawn.get(node)?.kind);
  const nodes = children.map((child) => spare.get(child.kind)?.pop() ?? create(child, parent));
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === place) place = node.nextSibling;
    else parent.insertBefore(node, place);
    if (node instanceof Text) updateText(node, String(children[index]));
    else updateElement(node, children[index]);
  });
}

function create({ tag }, parent) {
  if (!tag) return new Text();
  return tag === "svg" || parent.namespaceURI === SVG
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
}

function updateText(node, text) {
  if (text === node.data) return;
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function updateElement(element, description) {
  const before = drawn.get(element);
  if (before === description) return;
  drawn.set(element, description);
  for (const name of Object.keys({ ...before?.attributes, ...description.attributes })) {
    const value = description.attributes[name];
    if (PROPERTIES.has(name) || value !== before?.attributes[name]) assign(element, name, value);
  }
  update(element, description.children);
  if (!before) description.attributes.mounted?.(element);
}

function assign(element, name, value) {
  if (name === "mounted") return;
  if (name === "style")
    element.style.cssText = value ?? ""; // the security policy forbids the attribute
  else if (name.startsWith("on") || PROPERTIES.has(name)) element[name] === value || (element[name] = value);
  else if (name.startsWith("aria-") ? value == null : !value && value !== 0) element.removeAttribute(name);
  else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}
