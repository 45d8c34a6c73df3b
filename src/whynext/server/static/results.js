// A ranked list with reasons, its filters and its spreadsheet. Both jobs show it.

import { buildChangedUrl, replaceUrl } from "./routing.js";
import { post, postForFile } from "./api.js";
import { renderButton, renderEmptyState, renderError, h, renderAsync, renderNotes } from "./dom.js";
import { renderExplanation } from "./explanation.js";
import { renderFilters } from "./filters.js";
import { truncate } from "./formatting.js";

const PAGE_SIZE = 20;
const MAX_NAME_LENGTH = 120;

function renderResultRow(row, parameters, action, explain) {
  const summary = h(
    "summary",
    { id: `rank-${row.rank}` },
    h("span", { class: "rank" }, row.rank),
    h(
      "span",
      { class: "what" },
      h("strong", {}, h("bdi", { title: row.name }, truncate(row.name, MAX_NAME_LENGTH))),
      row.name !== row.target && h("small", {}, row.target),
      h("span", { class: "reason" }, row.reason),
    ),
    h("span", { class: "why" }, "Why"),
  );
  function ontoggle() {
    if (details.open && details.children.length === 1) details.append(explain(row));
    if (details.isConnected) replaceUrl({ open: details.closest("ol").querySelector("[open]")?.dataset.target });
  }
  const open = parameters.get("open") === row.target;
  const details = h("details", { name: "explanation", "data-target": row.target, open, ontoggle }, summary);
  return h("li", {}, details, action?.(row));
}

function renderDownloadButton(listRequest, name, messages) {
  async function download() {
    try {
      const href = URL.createObjectURL(await postForFile("v1/recommend/spreadsheet", listRequest));
      h("a", { href, download: `${name}.xlsx` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      messages.replaceChildren();
    } catch (error) {
      messages.replaceChildren(renderError(error));
    }
  }
  return renderButton("Download spreadsheet", download);
}

// `title` is made from the first row. `action` gives a further control for each row.
export function renderResults({ about, query, parameters, title, action }) {
  const k = Math.min(Math.max(parseInt(parameters.get("k")) || PAGE_SIZE, 1), about.limits.k);
  const getIds = (name) => (parameters.has(name) ? parameters.getAll(name) : null);
  const request = { ...query, where: parameters.getAll("where"), only: getIds("only"), exclude: getIds("exclude") };
  const listRequest = { ...request, k };
  const [top, messages] = [h("div", { class: "top" }, h("h2", {}, title())), h("div")];
  const list = renderAsync(async () => {
    const { recommendations: rows, notes: listNotes } = await post("v1/recommend", listRequest);
    if (!rows.length) return renderEmptyState(listNotes.join(" "));
    top.replaceChildren(h("h2", {}, title(rows[0])), renderDownloadButton(listRequest, title(rows[0]), messages));
    const hasMore = rows.length === k && k < about.limits.k;
    const explain = (row) => renderExplanation(about, request, row, listNotes);
    return [
      renderNotes(listNotes),
      h(
        "ol",
        { class: "results" },
        rows.map((row) => renderResultRow(row, parameters, action, explain)),
      ),
      // With the id of the next row, this link hands it the focus.
      hasMore &&
        h("a", { id: `rank-${k + 1}`, class: "more", href: buildChangedUrl({ k: k + PAGE_SIZE }) }, "Show more"),
    ];
  });
  return h("section", { class: "card" }, top, messages, renderFilters(request), list);
}
