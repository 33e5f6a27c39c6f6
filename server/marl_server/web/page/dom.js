// Building the page. Strings only ever become text nodes or attributes, so names stay text.

function builder(namespace) {
  return (spec, attributes = {}, ...children) => {
    const [tag, ...classes] = spec.split(".");
    const element = document.createElementNS(namespace, tag);
    element.classList.add(...classes);
    for (const [name, value] of Object.entries(attributes)) {
      if (present(value)) element.setAttribute(name, value === true ? "" : value);
    }
    element.append(...nodes(children));
    return element;
  };
}

/** As in html("p.note", {title: "why"}, "text"). Whatever is false, null or "" is left out. */
export const html = builder("http://www.w3.org/1999/xhtml");
export const svg = builder("http://www.w3.org/2000/svg");

/** Gives `parent` these children, but changes only what differs, so focus and selection last. */
export function show(parent, ...children) {
  const wanted = nodes(children);
  wanted.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeName !== node.nodeName || node instanceof Text) old.replaceWith(node);
    else {
      for (const name of old.getAttributeNames()) {
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      show(old, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Each column is [heading, cell(row), whether it holds numbers]. */
export function table(columns, rows) {
  const line = (tag, content) =>
    html("tr", {}, columns.map((c) => html(c[2] ? `${tag}.number` : tag, {}, content(c))));
  const head = html("thead", {}, line("th", ([heading]) => heading));
  const body = html("tbody", {}, rows.map((row) => line("td", ([, cell]) => cell(row))));
  return html("div.scroll", {}, html("table", {}, head, body));
}

export const badge = (state) => html("span.badge", { "data-state": state }, state);

const format = (options) => new Intl.NumberFormat("en", options).format;
export const whole = format({ maximumFractionDigits: 0 });
export const short = format({ notation: "compact", maximumSignificantDigits: 3 });
export const rounded = format({ maximumSignificantDigits: 4, signDisplay: "negative" });
export const range = (length) => Array.from({ length }, (_, n) => n);
export const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function present(value) {
  return ![false, null, undefined, ""].includes(value);
}

function nodes(children) {
  const all = children.flat(Infinity).filter(present);
  return all.map((child) => (child instanceof Node ? child : new Text(child)));
}
