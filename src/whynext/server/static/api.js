// Calls to the service. The token stays in this tab, and never in a link.

const TOKEN_STORAGE_KEY = "whynext token";

export const hasToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY) !== null;
export const storeToken = (token) => sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
export const clearToken = () => sessionStorage.removeItem(TOKEN_STORAGE_KEY);

// An array repeats its parameter, and a null value is omitted.
export function buildSearchParams(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) =>
    [value ?? []].flat().map((element) => [name, element]),
  );
  return new URLSearchParams(pairs);
}

let viewRequests = new AbortController();

// Closes the requests of a view that is being replaced, so that the server drops their work.
export function abortRequests() {
  viewRequests.abort();
  viewRequests = new AbortController();
}

async function sendRequest(path, body, signal) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_STORAGE_KEY)}` } : {};
  const bodyOptions = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, {
    ...bodyOptions,
    signal,
    headers: { ...headers, "Content-Type": "application/json" },
  }).catch(() => {
    throw new Error("The server cannot be reached. Check that whynext is still running.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  // The service ends some messages with advice for the command line, which is of no use here.
  const message = detail?.replace(/ To list them: whynext .*/s, "") ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = async (path, values = {}) =>
  (await sendRequest(`${path}?${buildSearchParams(values)}`, null, viewRequests.signal)).json();
export const post = async (path, body) => (await sendRequest(path, body, viewRequests.signal)).json();
// A download continues when the view changes.
export const postForFile = async (path, body) => (await sendRequest(path, body)).blob();
