// Calls to the server. A failure is an ApiError whose message is fit to show.

export class ApiError extends Error {
  /** `status` is 0 if the server was not reached. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get temporary() {
    return this.status === 0 || this.status >= 500;
  }
}

let identityHeaders = {};
let onSignedOut = () => {};

export function useCredentials({ token, tenant, user }) {
  const headers = { Authorization: token && `Bearer ${token}`, "X-Tenant-Id": tenant, "X-User-Id": user };
  const given = Object.entries(headers).filter(([, value]) => value);
  // The server reads UTF-8, and fetch sends one byte for each character.
  const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
  identityHeaders = Object.fromEntries(given.map(([name, value]) => [name, asBytes(value)]));
}

export function whenSignedOut(listener) {
  onSignedOut = listener;
}

export async function request(path, { method = "GET", query = {}, json, body, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const headers = { ...identityHeaders, ...(json && { "Content-Type": "application/json" }) };
  const options = { method, headers, signal, body: json ? JSON.stringify(json) : body, cache: "no-store" };
  const response = await fetch(search.size ? `${path}?${search}` : path, options).catch((error) => {
    throw signal?.aborted
      ? error
      : new ApiError(0, "The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  const error = new ApiError(response.status, await explain(response));
  if (response.status === 401) onSignedOut(error);
  throw error;
}

async function explain(response) {
  const { message } = await response.json().catch(() => ({})); // a proxy may answer with a page
  if (response.status === 429) return `Too many requests. ${message ?? "Try again in a minute."}`;
  return message ?? `The server answered with status ${response.status}. Try again in a moment.`;
}

export async function get(path, query, signal) {
  return (await request(path, { query, signal })).json();
}

/** One page of a list, and the cursor of the next if there is one. */
export async function getPage(path, query, signal) {
  const response = await request(path, { query, signal });
  return { items: await response.json(), next: response.headers.get("X-Next-Cursor") };
}

/** Sends a prompt or a command. Resolves to the run, or to the data of the `ack`. */
export async function post(json) {
  return (await request("api/runs", { method: "POST", json })).json();
}

export function sessionPath(id) {
  return `api/sessions/${encodeURIComponent(id)}`;
}
