// What the model was fitted on, and its accuracy beside the controls.

import { get } from "../api.js";
import {
  renderBar,
  renderCard,
  renderEmptyState,
  h,
  renderHeading,
  renderHint,
  renderAsync,
  renderNotes,
  renderTable,
} from "../dom.js";
import { capitalize, formatCount, formatNumber, formatTerm, pluralize } from "../formatting.js";

const LIST_LENGTH = 20;

const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const renderWithMargin = (value, margin) => [value, " ", h("small", {}, `±${margin}`)];

function renderAccuracy({ accuracy: metrics, accuracy_source: source }, about) {
  const rows = metrics.filter(({ k }) => k === LIST_LENGTH);
  if (!rows.length) return renderEmptyState("There was too little data to hold any back, so the accuracy is unknown.");
  const best = Math.max(...rows.map(({ ndcg }) => ndcg)) || 1;
  const cells = rows.map((row) => [
    row.method === "whynext" ? h("strong", {}, "This model") : capitalize(row.method),
    renderWithMargin(formatPercent(row.recall), (100 * row.recall_margin).toFixed(1)),
    renderWithMargin(row.ndcg.toFixed(3), row.ndcg_margin.toFixed(3)),
    renderBar(0, row.ndcg / best, row.method === "whynext" ? "own" : "other"),
  ]);
  const hidden = about.job === "prospects" ? "some customers" : "some choices";
  return [
    h(
      "p",
      {},
      `We hid ${hidden} of ${formatCount(rows[0].queries, about.query_type)}, and looked for them in each list's top ${LIST_LENGTH}.`,
    ),
    h(
      "div",
      { class: "scroller", tabindex: 0, role: "group", "aria-label": "Accuracy" },
      renderTable(["Method", "Found (recall)", "Found early (NDCG)", "Compared"], cells),
    ),
    renderHint(`From ${source}. ± is the 95% margin of error. Higher is better.`),
    renderHint("The other rows are controls: simpler methods, or this one with a part taken away."),
    rows.length < 3 &&
      renderHint("For more of them, ask whoever runs this server for: whynext evaluate DIR --out DIR/accuracy.csv"),
  ];
}

function renderCounts(sizes, formatLabel = (name) => name) {
  const renderTile = ([name, count]) =>
    h("li", {}, h("strong", {}, formatNumber(count)), capitalize(formatLabel(formatTerm(name))));
  return h("ul", { class: "tiles" }, Object.entries(sizes).map(renderTile));
}

export function renderModelView(about) {
  return [
    renderHeading("About this model", "What it learned from, and how far to trust it."),
    renderAsync(async () => {
      const [summary, health] = await Promise.all([get("v1/model"), get("healthz")]);
      const method = summary.method === "none" ? "simple signals" : summary.method.toUpperCase();
      return [
        renderNotes(health.problems),
        renderCard("How accurate it is", renderAccuracy(summary, about)),
        renderCard(
          "What it was fitted on",
          renderCounts(summary.nodes, pluralize),
          h("h3", {}, "Links between them"),
          renderCounts(summary.edges, (name) => `“${name}”`),
          renderHint(`Version ${summary.version}. Method: ${method}${summary.ranker ? ", then a ranker" : ""}.`),
        ),
        renderCard(
          "What the fit reported",
          h(
            "ul",
            { class: "report" },
            summary.notes.map((note) => h("li", {}, note)),
          ),
        ),
      ];
    }),
  ];
}
