// One node with its neighbours around it. The lists beside the drawing offer the same steps by keyboard.

import { buildNodeUrl } from "./routing.js";
import { h } from "./dom.js";
import { getNodeName, formatTerm, truncate } from "./formatting.js";

const MAX_LABEL_LENGTH = 42;
const MIN_WIDTH_FOR_EDGE_LABELS = 480; // Here, labels on the edges would cover the names.
const NODE_COLORS = ["#2563a8", "#c98a12", "#1d7a4d", "#8a63c4", "#c2513a", "#2a9198", "#b04a86", "#66758a"];

const STYLE = [
  {
    selector: "node",
    style: {
      label: "data(label)",
      "background-color": "data(tint)",
      width: 20,
      height: 20,
      color: "#1c2430",
      "font-size": 13,
      "font-family": getComputedStyle(document.body).fontFamily,
      "text-valign": "bottom",
      "text-margin-y": 4,
      "text-wrap": "wrap",
      "text-max-width": 112,
      "text-outline-color": "#fff",
      "text-outline-width": 2,
      "text-events": "yes",
    },
  },
  {
    selector: "node.centre",
    style: { width: 40, height: 40, "font-size": 15, "font-weight": "bold", "text-max-width": 150 },
  },
  {
    selector: "edge",
    style: {
      label: "data(label)",
      width: 1.5,
      "line-color": "#c5cfdb",
      "curve-style": "bezier",
      "font-size": 11,
      color: "#566070",
      "text-rotation": "autorotate",
      "text-background-color": "#fff",
      "text-background-opacity": 1,
      "text-background-padding": 2,
    },
  },
];

// Many neighbours take turns on two rings, which leaves room for their names.
function computePosition(index, count, { clientWidth, clientHeight }) {
  const angle = (2 * Math.PI * index) / count - Math.PI / 2;
  const radiusFactor = count > 10 && index % 2 ? 0.72 : 1;
  const [radiusX, radiusY] = [Math.max(clientWidth / 2 - 70, 150), clientHeight / 2 - 30];
  return { x: radiusX * radiusFactor * Math.cos(angle), y: radiusY * radiusFactor * Math.sin(angle) };
}

function buildElements(center, links, getColor, container) {
  const getKey = ({ type, id }) => JSON.stringify([type, id]);
  const getNodeData = (node) => ({
    id: getKey(node),
    label: truncate(getNodeName(node), MAX_LABEL_LENGTH),
    tint: getColor(node.type),
    link: buildNodeUrl(node),
  });
  const neighbors = [...new Map(links.toReversed().map((link) => [getKey(link), link])).values()]
    .reverse()
    .filter((node) => getKey(node) !== getKey(center));
  return [
    { data: getNodeData(center), position: { x: 0, y: 0 }, classes: "centre" },
    ...neighbors.map((node, index) => ({
      data: getNodeData(node),
      position: computePosition(index, neighbors.length, container),
    })),
    ...neighbors.map((link) => ({
      data: {
        source: getKey(center),
        target: getKey(link),
        label: container.clientWidth < MIN_WIDTH_FOR_EDGE_LABELS ? "" : link.words.toLowerCase(),
      },
    })),
  ];
}

function renderLegend(types, getColor) {
  return h(
    "ul",
    { class: "legend" },
    types.map((type) => {
      const dot = h("span");
      dot.style.background = getColor(type);
      return h("li", {}, dot, formatTerm(type));
    }),
  );
}

let activeGraph = null;

export async function renderNeighborhood(center, links, allTypes) {
  const { default: cytoscape } = await import("./vendor/cytoscape-3.35.1.js");
  const getColor = (type) => NODE_COLORS[allTypes.indexOf(type) % NODE_COLORS.length];
  const container = h("div", { class: "drawing", role: "img", "aria-label": `${center.name} and its neighbours` });
  // Cytoscape measures its container, so it must wait until that is on the page.
  const observer = new ResizeObserver(() => {
    if (!container.clientWidth) return;
    observer.disconnect();
    activeGraph?.destroy();
    const layout = { name: "preset", padding: 16 };
    const graphElements = buildElements(center, links, getColor, container);
    activeGraph = cytoscape({
      container,
      elements: graphElements,
      style: STYLE,
      layout,
      maxZoom: 1.2,
      userZoomingEnabled: false,
    });
    activeGraph.on("tap", "node", ({ target }) => (location.hash = target.data("link")));
    activeGraph.on("mouseover mouseout", "node", ({ type }) =>
      container.classList.toggle("pointing", type === "mouseover"),
    );
    activeGraph.on("resize", ({ cy }) => cy.fit(undefined, layout.padding));
  });
  observer.observe(container);
  const types = [...new Set([center, ...links].map(({ type }) => type))];
  return [container, renderLegend(types, getColor)];
}
