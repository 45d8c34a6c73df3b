// New buyers for a supplier. A model of the user's own graph shows its users' items here too.

import { buildUrl } from "../routing.js";
import { renderCard, renderField, renderForm, h, renderHeading, renderNotes } from "../dom.js";
import { renderPicker } from "../picker.js";
import { renderResults } from "../results.js";
import { renderSuggestedNodes } from "../suggestions.js";

const VIEW = "prospects";

function renderNewSupplierForm(about, parameters) {
  function describe({ sells, industry }) {
    location.hash = buildUrl(VIEW, { sells: sells || null, industry: industry || null });
  }
  const input = (name) => h("input", { id: name, name, value: parameters.get(name), maxlength: 1000 });
  const fields = [
    renderField("What it sells", input("sells")),
    about.types.includes("industry") && renderField("Its industry, if you know it", input("industry")),
  ];
  return h(
    "details",
    { class: "aside", open: parameters.has("sells") || parameters.has("industry") },
    h("summary", {}, "Not in the data? Describe a new supplier"),
    renderForm(describe, { class: "row" }, fields, h("button", {}, "Find buyers")),
  );
}

function getQuery(about, parameters) {
  if (about.supplier || parameters.has("for")) return { for: about.supplier?.id ?? parameters.get("for") };
  if (parameters.has("sells") || parameters.has("industry"))
    return { sells: parameters.get("sells"), industry: parameters.get("industry") };
  return null;
}

export function renderProspectsView(about, parameters) {
  const [type, isTrade, query] = [about.query_type, about.job === "prospects", getQuery(about, parameters)];
  const link = (node) => buildUrl(VIEW, { for: node.id });
  const choose = (node) => (location.hash = link(node));
  const noun = isTrade ? "Prospects" : "Recommendations";
  const title = (row) =>
    !query.for ? `${noun} for a new supplier` : row ? `${noun} for ${row.query_name ?? row.query}` : noun;
  return [
    isTrade
      ? renderHeading("Who to call next", "Firms that do not buy from you yet, the most promising first, and why.")
      : renderHeading("What to suggest next", "Items that a user has not chosen yet, the best first, and why."),
    about.supplier &&
      parameters.has("for") &&
      parameters.get("for") !== about.supplier.id &&
      renderNotes(["That link is for another supplier's list. This is your own."]),
    !about.supplier &&
      renderCard(
        null,
        renderPicker({ id: "find", label: `Find a ${type}`, type, placeholder: "Type a name or an id", choose }),
        isTrade && renderNewSupplierForm(about, parameters),
      ),
    query
      ? renderResults({ about, query, parameters, title })
      : renderSuggestedNodes(`Or start with one of these ${type}s`, type, link),
  ];
}
