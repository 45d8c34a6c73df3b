// The graph's terms, as a salesperson or a merchandiser would say them.

// From a relation's head, and from its tail.
const RELATION_LABELS = {
  sells_to: ["Sells to", "Buys from"],
  credited: ["Gave credit notes to", "Had credit notes from"],
  same_firm: ["The same firm as a buyer", "The same firm as a supplier"],
  bought_keyword: ["Buys", "Bought by"],
  sells_keyword: ["Sells", "Sold by"],
  in_industry: ["Is in the industry", "Buyers in it"],
  sells_in_industry: ["Is in the industry", "Suppliers in it"],
  buys_from_industry: ["Buys from the industry", "Its customers"],
  part_of: ["Is part of", "Includes"],
  in_session: ["Chosen in", "Products chosen"],
  has_intention: ["Wants", "Wanted in"],
  has_concept: ["Is about", "Topic of"],
  serves: ["Helps", "Products for it"],
  before: ["Comes before", "Comes after"],
  causes: ["Leads to", "Follows from"],
  simultaneous: ["Goes with", "Also goes with"],
  similar_to: ["Is like", "Others like it"],
  has_brand: ["Brand", "Its products"],
  in_category: ["Category", "Its products"],
  interacts_with: ["Chose", "Chosen by"],
};

export const formatTerm = (term) =>
  term
    .replace(/^\S*[./#:](?=\w+$)/, "")
    .replace(/_attribute$/, "")
    .replaceAll("_", " ");
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatNumber = (count) => count.toLocaleString("en");
export const pluralize = (noun) =>
  `${noun.replace(/(?<=[^aeiou])y$/, "ie").replace(/ss$/, "sse")}${/([a-rt-z]|ss)$/.test(noun) ? "s" : ""}`;
export const formatCount = (count, noun) => `${formatNumber(count)} ${count === 1 ? noun : pluralize(noun)}`;
export function truncate(text, maxLength) {
  const characters = [...text];
  return characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : text;
}
// A session's only name is its id, which is often a bare number.
export const getNodeName = ({ type, name }) => (type === "session" ? `Session ${name}` : name);

export function getRelationLabel(relation, direction) {
  const name = capitalize(formatTerm(relation));
  const labels = Object.hasOwn(RELATION_LABELS, relation) ? RELATION_LABELS[relation] : [name, `${name} of`];
  return labels[direction === "out" ? 0 : 1];
}
