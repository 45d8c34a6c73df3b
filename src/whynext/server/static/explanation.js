// Why one target is on the list: the parts of its score, and its paths through the graph.

import { buildNodeUrl } from "./routing.js";
import { post } from "./api.js";
import { renderBar, h, renderHint, renderAsync, renderNotes, renderTable } from "./dom.js";
import { capitalize, formatTerm } from "./formatting.js";

const MIN_DISPLAYED_CONTRIBUTION = 0.005;
const MIN_IMAGE_SCALE = 0.62;

const formatSigned = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;

function renderContributions(row) {
  const contributions = row.parts
    .filter(({ value }) => Math.abs(value) >= MIN_DISPLAYED_CONTRIBUTION)
    .sort((a, b) => b.value - a.value);
  const values = contributions.map(({ value }) => value);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const renderContributionBar = (value) =>
    renderBar((Math.min(0, value) - low) / (high - low), Math.abs(value) / (high - low), value < 0 ? "down" : "up");
  return renderTable(
    ["Part", "Points", "Lowers or raises the score"],
    [
      ...contributions.map(({ signal, value }) => [
        capitalize(formatTerm(signal)),
        formatSigned(value),
        renderContributionBar(value),
      ]),
      ["An average candidate", formatSigned(row.base), ""],
      [h("strong", {}, "Score"), h("strong", {}, formatSigned(row.score)), ""],
    ],
  );
}

// As an image, the drawing can run nothing.
function renderDiagram(svg, description) {
  const image = h("img", { src: URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" })), alt: description });
  image.addEventListener("load", () => {
    image.style.minWidth = `${image.naturalWidth * MIN_IMAGE_SCALE}px`;
    URL.revokeObjectURL(image.src);
  });
  return [
    h("figure", { tabindex: 0, role: "group", "aria-label": "The paths, which scroll sideways" }, image),
    h("p", { class: "hint narrow" }, "Swipe the picture sideways to see all of it."),
  ];
}

function renderSharedAttributes(row) {
  const entries = [
    ["Goods in common", row.shared_keywords],
    ["Like your customers", row.similar_customers],
  ];
  return h(
    "dl",
    {},
    entries.filter(([, text]) => text).map(([term, text]) => [h("dt", {}, term), h("dd", {}, text)]),
  );
}

// `request` has the list's query and filters. `listNotes` are already shown above the list.
export function renderExplanation(about, request, row, listNotes) {
  const renderPaths = () =>
    renderAsync(async () => {
      const response = await post("v1/explain", { ...request, target: row.target, picture: true });
      const pathDescriptions = row.paths.map(({ nodes }) => nodes.map(({ name }) => name).join(" to ")).join("; ");
      const newNotes = response.notes.filter((note) => !listNotes.includes(note));
      return [renderNotes(newNotes), renderDiagram(response.picture, `Paths: ${pathDescriptions}`)];
    });
  return h(
    "div",
    { class: "explanation" },
    renderSharedAttributes(row),
    h("h3", {}, "How it is connected"),
    row.paths.length ? renderPaths() : renderHint("The graph has no path that can be shown for this one."),
    h("h3", {}, "Parts of the score"),
    renderContributions(row),
    renderHint("The score only puts this list in order. It is not a chance of a sale."),
    !about.supplier &&
      h("a", { href: buildNodeUrl({ type: about.target_type, id: row.target }) }, "Explore it in the graph"),
  );
}
