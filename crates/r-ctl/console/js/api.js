// Calls to the console process, and the token that authorizes them.

const TOKEN_KEY = "token";
const REQUEST_TIMEOUT_MS = 15_000;

/** The console rejected the token. */
export class UnauthorizedError extends Error {}

/**
 * Moves the token from the URL's fragment to session storage, which survives a reload and, unlike
 * a cookie, is not shared with other ports.
 */
export function storeUrlToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get(TOKEN_KEY);
  if (token === null) return;
  sessionStorage.setItem(TOKEN_KEY, token);
  history.replaceState(null, "", location.pathname);
}

/**
 * Calls `/api/{endpoint}`: with POST if there is a `body`, and otherwise with GET.
 * @template Result
 * @param {string} endpoint
 * @param {object} [body]
 * @returns {Promise<Result>}
 */
export async function callApi(endpoint, body) {
  const token = encodeURIComponent(sessionStorage.getItem(TOKEN_KEY) ?? "");
  const response = await fetch(`/api/${endpoint}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${token}` },
    body: body ? JSON.stringify(body) : null,
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  }).catch((cause) => {
    throw new Error("`r-ctl console` does not respond.", { cause });
  });

  const result = await response.json();
  if (response.status === 401) throw new UnauthorizedError(result.error);
  if (!response.ok) throw new Error(result.error);
  return result;
}

/** @param {unknown} error */
export function getErrorMessage(error) {
  return error instanceof Error ? error.message : String(error);
}
