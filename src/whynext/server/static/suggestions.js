// Something to click before anything has been searched for.

import { get } from "./api.js";
import { renderCard, h, renderAsync } from "./dom.js";

export function renderSuggestedNodes(title, type, link) {
  const links = renderAsync(async () => {
    const { nodes } = await get("v1/search", { type, k: 12 });
    return h(
      "ul",
      { class: "chips" },
      nodes.map((node) => h("li", {}, h("a", { class: "chip", href: link(node) }, node.name))),
    );
  });
  return renderCard(title, links);
}
