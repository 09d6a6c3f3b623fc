// HTTP requests to the executor. The token is kept in sessionStorage, and is sent only in a header.

const TIMEOUT_MS = { GET: 10_000, POST: 30_000 };

export const session = {
  get token() {
    return sessionStorage.getItem("token") ?? "";
  },
  set token(token) {
    sessionStorage.setItem("token", token);
  },
};

export class ApiError extends Error {
  // `status` is 0 if there was no response.
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  // Whether the request is invalid, so that a retry cannot succeed.
  get isBadRequest() {
    return [400, 404, 414, 431].includes(this.status);
  }

  // Whether the executor may have processed the request despite the error.
  get isInconclusive() {
    return !this.status || this.status >= 500;
  }
}

function describeError(status, error) {
  if (status === 401) return "The token is missing or wrong.";
  if (status === 429) return "The executor is getting too many requests.";
  if (typeof error !== "string") return `A proxy responded with HTTP ${status}; the executor did not respond.`;
  return status >= 500 ? `The executor is unavailable: ${error}.` : `The executor rejected the request: ${error}.`;
}

async function sendRequest(method, path, body, token) {
  // Basic auth carries any text; a Bearer header would fail on a character beyond Latin-1.
  const credentials = btoa(String.fromCharCode(...new TextEncoder().encode(`:${token}`)));
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Basic ${credentials}` }) };
  const signal = AbortSignal.timeout(TIMEOUT_MS[method]);
  const response = await fetch(path, { method, body, headers, signal, cache: "no-store" }).catch(() => null);
  const content = await response?.json().catch(() => null);
  if (response && !response.ok) throw new ApiError(response.status, describeError(response.status, content?.error));
  if (!content) throw new ApiError(0, "The executor does not respond.");
  return content;
}

export const getJson = (path, query = {}, token = session.token) =>
  sendRequest("GET", `${path}?${new URLSearchParams(query)}`, undefined, token);

export const postJson = (path, body = {}) => sendRequest("POST", path, JSON.stringify(body), session.token);

export const ignoreBadRequest = (error) => (error.isBadRequest ? null : Promise.reject(error));

export const buildSettlementPath = (id) => `v1/settlements/${encodeURIComponent(id)}`;

// Returns null if `id` is unknown or invalid.
export const fetchRecord = async (id) =>
  id === "." || id === ".." ? null : getJson(buildSettlementPath(id)).catch(ignoreBadRequest);
