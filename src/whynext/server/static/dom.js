// Elements are built, never parsed, so that text from the data stays text.

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const renderEmptyState = (text) => h("p", { class: "state empty", role: "status" }, text);
export const renderError = (error, ...children) =>
  h("p", { class: "state error", role: "alert" }, error.message, children);
export const renderCard = (title, ...body) => h("section", { class: "card" }, title && h("h2", {}, title), body);
export const renderHint = (...text) => h("p", { class: "hint" }, text);
export const renderHeading = (title, lead) =>
  h("div", { class: "heading" }, h("h1", {}, title), lead && renderHint(lead));
export const renderNotes = (texts) => texts.map((text) => h("p", { class: "state note" }, text));
export const renderField = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);
export const renderButton = (label, onclick, attributes) =>
  h("button", { type: "button", onclick, ...attributes }, label);

// A container that shows a loading state, and then the result of `build` or its error.
export function renderAsync(build) {
  const container = h("div", { class: "later" });
  async function load() {
    container.replaceChildren(h("p", { class: "state loading", role: "status" }, "Loading…"));
    try {
      container.replaceChildren(...h("div", {}, await build()).childNodes);
    } catch (error) {
      const isRetryable = !error.status || error.status >= 500;
      container.replaceChildren(renderError(error, isRetryable && renderButton("Try again", load)));
    }
    container.dispatchEvent(new Event("filled", { bubbles: true }));
  }
  load();
  return container;
}

export function renderForm(submit, attributes, ...children) {
  function onsubmit(event) {
    event.preventDefault();
    submit(Object.fromEntries(new FormData(event.target)));
  }
  return h("form", { onsubmit, ...attributes }, children);
}

export function renderChip(text, remove) {
  return h("li", { class: "chip" }, h("bdi", {}, text), renderButton("×", remove, { "aria-label": `Remove ${text}` }));
}

// `start` and `size` are fractions of the track.
export function renderBar(start, size, className) {
  const content = h("span", { class: className });
  Object.assign(content.style, { marginLeft: `${100 * start}%`, width: `${100 * size}%` });
  return h("span", { class: "bar", "aria-hidden": "true" }, content);
}

export function renderTable(headings, rows) {
  const head = h(
    "tr",
    {},
    headings.map((text) => h("th", { scope: "col" }, text)),
  );
  const renderRow = ([first, ...rest]) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, first),
      rest.map((cell) => h("td", {}, cell)),
    );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(renderRow)));
}
