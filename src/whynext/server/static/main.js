// Signs in where that is needed, and shows the view that the URL names.

import { getRoute, buildUrl, takeTokenFromUrl } from "./routing.js";
import { abortRequests, clearToken, get, hasToken, storeToken } from "./api.js";
import { renderButton, renderCard, renderError, renderField, renderForm, h, renderHeading, renderHint } from "./dom.js";
import { renderBasketView } from "./views/basket.js";
import { renderGraphView } from "./views/graph.js";
import { renderModelView } from "./views/model.js";
import { renderProspectsView } from "./views/prospects.js";

const INVALID_TOKEN = "That token is not valid. A generated token changes whenever the server starts.";

const [main, nav, account] = ["main", "nav", "#account"].map((selector) => document.querySelector(selector));
const lastUrlByView = new Map();
let about = null;
let connectCount = 0;
let pendingFocusId = null;

function listViews() {
  const primaryView = {
    sessions: ["basket", "Basket", renderBasketView],
    prospects: ["prospects", "Prospects", renderProspectsView],
    graph: ["prospects", "Recommendations", renderProspectsView],
  }[about.job];
  return about.supplier
    ? [primaryView]
    : [primaryView, ["graph", "Graph", renderGraphView], ["model", "Model", renderModelView]];
}

// A view is built afresh for each change, so the focus is put back once its control exists again.
function restoreFocus() {
  const control = pendingFocusId && document.activeElement === main && document.getElementById(pendingFocusId);
  if (control) control.focus();
}

function renderCurrentView() {
  if (!about) return;
  abortRequests();
  const [name, label, view] = listViews().find(([name]) => name === getRoute().view) ?? listViews()[0];
  if (name !== getRoute().view) history.replaceState(null, "", buildUrl(name));
  lastUrlByView.set(name, location.hash);
  const hadFocus = document.activeElement !== document.body;
  pendingFocusId = main.contains(document.activeElement) && document.activeElement.id;
  document.title = `${label} · whynext`;
  nav.replaceChildren(
    ...listViews().map(([other, text]) =>
      h("a", { href: lastUrlByView.get(other) ?? buildUrl(other), "aria-current": other === name && "page" }, text),
    ),
  );
  account.replaceChildren(
    about.anonymous
      ? renderButton("Sign in", () => renderSignIn())
      : renderButton("Sign out", () => (clearToken(), reconnect())),
  );
  main.replaceChildren(h("div", {}, view(about, getRoute().parameters)));
  if (hadFocus) main.focus({ preventScroll: true });
  restoreFocus();
}

function renderSignIn(errorMessage) {
  abortRequests();
  const input = h("input", {
    name: "token",
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    autocomplete: "off",
  });
  const signIn = ({ token }) => (storeToken(token.trim()), reconnect());
  main.replaceChildren(
    renderHeading(
      "Sign in",
      "Firms, users and sessions are shown only with a token. It is kept until you close this tab.",
    ),
    renderCard(
      null,
      renderForm(signIn, { class: "row" }, renderField("Token", input), h("button", {}, "Sign in")),
      errorMessage && renderError(new Error(errorMessage)),
      renderHint("Paste the token that you were parameters, or open the URL that the server printed when it started."),
    ),
  );
  if (about) account.replaceChildren(renderButton("Continue without a token", reconnect));
  input.focus();
}

// `tokenError` says why the previous token was dropped. The page then asks for another.
async function connect(tokenError) {
  abortRequests();
  const attempt = ++connectCount;
  about = null;
  for (const element of [nav, account]) element.replaceChildren();
  const response = await get("v1/about").catch((error) => error);
  if (attempt !== connectCount) return;
  if (response instanceof Error) {
    if (![401, 403].includes(response.status))
      return main.replaceChildren(renderError(response, renderButton("Try again", reconnect)));
    if (!hasToken()) return renderSignIn(tokenError);
    clearToken();
    return connect(response.status === 401 ? INVALID_TOKEN : response.message);
  }
  if (response.anonymous && !response.open_types.length) return renderSignIn(tokenError);
  about = response;
  if (tokenError) renderSignIn(tokenError);
  else renderCurrentView();
}

const reconnect = () => connect();

// Returns whether the URL had a token. One that cannot be sent in a header is only removed.
function storeTokenFromUrl() {
  const token = takeTokenFromUrl();
  if (token !== null && /^[!-~]+$/.test(token)) storeToken(token);
  return token !== null;
}

// A token is rejected after a restart that generated a new one. Without a token, this view needs one.
function handleUnauthorized() {
  if (!about) return;
  if (hasToken()) reconnect();
  else renderSignIn();
}

// Opening the printed URL in a tab that already shows the page changes only the fragment.
addEventListener("hashchange", () => (storeTokenFromUrl() ? reconnect() : renderCurrentView()));
addEventListener("signedout", handleUnauthorized);
main.addEventListener("filled", restoreFocus);
storeTokenFromUrl();
reconnect();
