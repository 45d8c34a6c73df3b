// A shopper's basket: what it is for, what tends to follow, and the next products.

import { navigate, buildChangedUrl, buildNodeUrl } from "../routing.js";
import { get, post } from "../api.js";
import {
  renderButton,
  renderCard,
  renderEmptyState,
  renderField,
  renderForm,
  h,
  renderHeading,
  renderHint,
  renderAsync,
  renderNotes,
  renderChip,
} from "../dom.js";
import { renderPicker } from "../picker.js";
import { renderResults } from "../results.js";
import { renderSuggestedNodes } from "../suggestions.js";
import { formatCount, truncate } from "../formatting.js";

const RELATED_INTENTION_HEADINGS = {
  "comes after it": "Next, shoppers tend to want",
  "happens because of it": "It leads them to want",
  "goes with it": "It often goes with wanting",
};

const renderIntentionLink = (name) => h("a", { href: buildNodeUrl({ type: "intention", id: name }) }, name);

function renderBasketItems(items) {
  if (!items.length) return renderEmptyState("The basket is empty. Add a product to begin.");
  return renderAsync(async () => {
    const { nodes } = await get("v1/nodes", { type: "item", id: items });
    const names = new Map(nodes.map(({ id, name }) => [id, name]));
    const remove = (index) => () => navigate({ item: items.filter((_, other) => other !== index) });
    const chips = items.map((id, index) => renderChip(truncate(names.get(id) ?? `${id} (unknown)`, 80), remove(index)));
    return h("ol", { class: "chips", "aria-label": "In the basket" }, chips);
  });
}

function renderRelatedIntentions(related) {
  const groups = Object.entries(RELATED_INTENTION_HEADINGS).map(([relation, heading]) => {
    const others = related.filter((row) => row.relation === relation).slice(0, 3);
    return (
      others.length > 0 && [
        h("h4", {}, heading),
        h(
          "ul",
          {},
          others.map(({ other }) => h("li", {}, renderIntentionLink(other))),
        ),
      ]
    );
  });
  return groups.some(Boolean) ? groups : renderHint("Nothing is known to follow it.");
}

function renderIntentions(items) {
  return renderCard(
    "What they may want",
    renderAsync(async () => {
      const { intentions: matches, related, notes: messages } = await post("v1/intentions/session", { items });
      if (!matches.length) return renderEmptyState([...messages, "Add another product."].join(" "));
      const sections = matches.map(({ intention, sessions }) =>
        h(
          "div",
          { class: "intention" },
          h("h3", {}, renderIntentionLink(intention)),
          h("small", {}, `Seen in ${formatCount(sessions, "session")}`),
          renderRelatedIntentions(related.filter((row) => row.intention === intention)),
        ),
      );
      return [renderNotes(messages), sections];
    }),
  );
}

function renderProductSearch(text, renderAddButton) {
  const input = h("input", { id: "wish", name: "wish", value: text, placeholder: "do what?", maxlength: 1000 });
  const renderProducts = () =>
    renderAsync(async () => {
      const { products: matches, notes: messages } = await post("v1/intentions/products", { text, k: 6 });
      const lines = matches.map(({ item, name }) =>
        h("li", {}, h("bdi", { title: name }, truncate(name, 80)), renderAddButton({ target: item, name })),
      );
      return [
        renderNotes(messages),
        matches.length ? h("ul", { class: "products" }, lines) : renderEmptyState("No product suits that."),
      ];
    });
  return renderCard(
    "Products for a purpose",
    renderForm(
      (formData) => navigate({ wish: formData.wish || null }),
      { class: "row" },
      renderField("The shopper wants to", input),
      h("button", {}, "Find"),
    ),
    text && renderProducts(),
  );
}

export function renderBasketView(about, parameters) {
  const items = parameters.getAll("item");
  const withItem = (id) => ({ item: [...items, id] });
  const renderAddButton = ({ target, name }) =>
    renderButton("Add", () => navigate(withItem(target)), { "aria-label": `Add ${name}`, class: "add" });
  const choose = ({ id }) => navigate(withItem(id));
  return [
    renderHeading("What they will want next", "Fill a basket as a shopper would, and see what to offer and why."),
    h(
      "div",
      { class: "columns" },
      h(
        "div",
        {},
        renderCard(
          "Basket",
          renderPicker({
            id: "find",
            label: "Add a product",
            type: "item",
            placeholder: "Type a name or an id",
            choose,
          }),
          renderBasketItems(items),
        ),
        about.intentions && [
          items.length > 0 && renderIntentions(items),
          renderProductSearch(parameters.get("wish"), renderAddButton),
        ],
      ),
      items.length
        ? renderResults({ about, query: { items }, parameters, title: () => "Next products", action: renderAddButton })
        : renderSuggestedNodes("Start with a popular product", "item", ({ id }) => buildChangedUrl(withItem(id))),
    ),
  ];
}
