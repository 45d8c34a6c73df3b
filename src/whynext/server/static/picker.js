// A search box that suggests nodes by name: the ARIA combobox.

import { get } from "./api.js";
import { h } from "./dom.js";
import { formatTerm } from "./formatting.js";

const DEBOUNCE_MS = 120;

export function renderPicker({ id, label, type, placeholder, choose }) {
  let suggestions = [];
  let activeIndex = 0;
  let pendingSearch = Promise.resolve();
  let searchCount = 0;
  const list = h("ul", { id: `${id}-options`, role: "listbox", "aria-label": label, hidden: true, tabindex: -1 });
  const status = h("p", { class: "picker-status", role: "status" });
  const input = h("input", {
    id,
    placeholder,
    type: "text",
    maxlength: 200,
    autocomplete: "off",
    spellcheck: "false",
    role: "combobox",
    "aria-controls": list.id,
    "aria-expanded": "false",
    "aria-autocomplete": "list",
    oninput: suggest,
    onclick: suggest,
    onkeydown,
    onblur: close,
  });

  function renderOption(node, index) {
    const detail = [!type && formatTerm(node.type), node.id !== node.name && node.id].filter(Boolean).join(" · ");
    // On mousedown, since a click would come after the box has lost the focus and closed its list.
    const onmousedown = (event) => (event.preventDefault(), pick(node));
    const attributes = {
      id: `${id}-${index}`,
      role: "option",
      "aria-selected": String(index === activeIndex),
      onmousedown,
    };
    return h("li", attributes, h("bdi", {}, node.name), h("small", {}, detail));
  }

  function renderSuggestions(message = "") {
    list.replaceChildren(...suggestions.map(renderOption));
    list.hidden = !suggestions.length;
    status.textContent = message;
    input.setAttribute("aria-expanded", String(!list.hidden));
    input.setAttribute("aria-activedescendant", list.children[activeIndex]?.id ?? "");
    list.children[activeIndex]?.scrollIntoView({ block: "nearest" });
  }

  async function search(searchId) {
    await new Promise((resume) => setTimeout(resume, DEBOUNCE_MS));
    if (searchId !== searchCount) return;
    const response = await get("v1/search", { q: input.value, type, k: 8 }).catch((error) => ({ nodes: [], error }));
    if (searchId !== searchCount) return;
    [suggestions, activeIndex] = [response.nodes, 0];
    renderSuggestions(
      response.error?.message ??
        (suggestions.length ? "" : ["Nothing has that name. Try fewer letters.", ...response.notes].join(" ")),
    );
  }

  function suggest() {
    if (!suggestions.length) renderSuggestions("Searching…");
    pendingSearch = search(++searchCount);
  }

  function close() {
    searchCount++;
    suggestions = [];
    renderSuggestions();
  }

  function pick(node) {
    input.value = "";
    close();
    choose(node);
  }

  async function onkeydown(event) {
    // While a Korean syllable is being composed, these keys belong to the input method.
    if (event.isComposing) return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") return close();
    if (!step && event.key !== "Enter") return;
    event.preventDefault();
    await pendingSearch;
    if (!suggestions.length) return suggest();
    if (!step) return pick(suggestions[activeIndex]);
    activeIndex = (activeIndex + step + suggestions.length) % suggestions.length;
    renderSuggestions();
  }

  return h("div", { class: "picker field" }, h("label", { for: id }, label), input, list, status);
}
