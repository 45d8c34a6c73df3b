// Search the graph, and walk from node to node by relation.

import { buildChangedUrl, buildUrl, buildNodeUrl } from "../routing.js";
import { get } from "../api.js";
import { renderCard, renderEmptyState, h, renderHeading, renderAsync, renderNotes } from "../dom.js";
import { renderNeighborhood } from "../neighborhood.js";
import { renderPicker } from "../picker.js";
import { renderSuggestedNodes } from "../suggestions.js";
import { capitalize, getNodeName, formatNumber, formatTerm, getRelationLabel } from "../formatting.js";

const [INITIAL_NEIGHBOR_COUNT, PAGE_SIZE] = [5, 50];
const getMaxDrawnCount = () => (innerWidth < 600 ? 10 : 20);

function groupByRelation(neighbours) {
  const groups = new Map();
  for (const link of neighbours) {
    const key = `${link.direction} ${link.relation}`;
    groups.set(key, [...(groups.get(key) ?? []), { ...link, words: getRelationLabel(link.relation, link.direction) }]);
  }
  return [...groups.values()];
}

function renderRelationGroup(links, nextCount) {
  const { relation, direction, total, words } = links[0];
  const hasMore = links.length < Math.min(total, nextCount);
  return h(
    "div",
    { class: "relation" },
    h("h3", {}, words, h("small", {}, formatNumber(total))),
    h(
      "ul",
      {},
      links.map((link) => h("li", {}, h("a", { href: buildNodeUrl(link) }, h("bdi", {}, getNodeName(link))))),
    ),
    hasMore &&
      h(
        "a",
        {
          id: `more ${direction} ${relation}`,
          class: "more",
          href: buildChangedUrl({ relation, direction, k: nextCount }),
        },
        "Show more",
      ),
  );
}

function renderViewLink(about, node) {
  if (node.type === about.query_type && about.job !== "sessions")
    return h("a", { href: buildUrl("prospects", { for: node.id }) }, "See its list");
  return (
    node.type === "item" &&
    about.job === "sessions" &&
    h("a", { href: buildUrl("basket", { item: node.id }) }, "Start a basket with it")
  );
}

async function renderNode(about, parameters) {
  const [type, id, relation, direction] = ["type", "id", "relation", "direction"].map((name) => parameters.get(name));
  const k = relation ? parseInt(parameters.get("k")) || PAGE_SIZE : INITIAL_NEIGHBOR_COUNT;
  const { node, neighbours, notes: messages } = await get("v1/neighbours", { type, id, relation, direction, k });
  const groups = groupByRelation(neighbours);
  const top = h(
    "div",
    { class: "top" },
    h(
      "h2",
      {},
      h("bdi", {}, node.name),
      h("small", {}, capitalize(formatTerm(node.type)), node.id !== node.name && ` ${node.id}`),
    ),
    relation ? h("a", { href: buildNodeUrl(node) }, "Show every relation") : renderViewLink(about, node),
  );
  if (!groups.length)
    return renderCard(null, top, renderNotes(messages), renderEmptyState("Nothing is connected to it."));
  const drawnLinks = groups.flatMap((links) => links.slice(0, Math.max(1, getMaxDrawnCount() / groups.length)));
  const nextCount = Math.min(relation ? k + PAGE_SIZE : PAGE_SIZE, about.limits.k);
  return h(
    "div",
    { class: "columns wide-first" },
    renderCard(null, top, renderNotes(messages), await renderNeighborhood(node, drawnLinks, about.types)),
    renderCard(
      null,
      groups.map((links) => renderRelationGroup(links, nextCount)),
    ),
  );
}

export function renderGraphView(about, parameters) {
  const choose = (node) => (location.hash = buildNodeUrl(node));
  const type = about.intentions ? "intention" : about.target_type;
  return [
    renderHeading("Explore the graph", "Start anywhere, and follow a link to see what lies behind it."),
    renderCard(null, renderPicker({ id: "find", label: "Search the graph", placeholder: "Type any name", choose })),
    parameters.has("id")
      ? renderAsync(() => renderNode(about, parameters))
      : renderSuggestedNodes(`Or start with one of these ${type}s`, type, buildNodeUrl),
  ];
}
