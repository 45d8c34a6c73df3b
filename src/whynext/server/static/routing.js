// A view's whole state is in the URL fragment, so that a link can be shared and the back button works.

import { buildSearchParams } from "./api.js";

export function getRoute() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view, parameters: new URLSearchParams(query) };
}

// Removes a token from the fragment, as in #token=… or #basket?item=1&token=…, and returns it. Null if there is none.
// The history entry is replaced, so that neither the back button nor a copied link brings the token back.
export function takeTokenFromUrl() {
  const { view, parameters } = getRoute();
  const hasView = !view.includes("=");
  const values = hasView ? parameters : new URLSearchParams(view);
  const token = values.get("token");
  if (token === null) return null;
  values.delete("token");
  history.replaceState(null, "", hasView ? `#${view}?${values}` : location.pathname + location.search);
  return token;
}

export const buildUrl = (view, values = {}) => `#${view}?${buildSearchParams(values)}`;
export const buildNodeUrl = ({ type, id }) => buildUrl("graph", { type, id });

// The current URL with some values replaced. Null removes one.
export function buildChangedUrl(values) {
  const { view, parameters } = getRoute();
  const currentValues = Object.fromEntries([...parameters.keys()].map((name) => [name, parameters.getAll(name)]));
  return buildUrl(view, { ...currentValues, open: null, ...values });
}

export function navigate(values) {
  location.hash = buildChangedUrl(values);
}

// Updates the URL without rendering, for a change that the page already shows.
export const replaceUrl = (values) => history.replaceState(null, "", buildChangedUrl(values));
