// Calls to /taod/v1. The browser adds the session's cookie.

export class ApiError extends Error {
  /** `status` is 0 when the server could not be reached. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Browsers keep cookies by host and not by port, so the cookie gets a path that only this origin knows. */
export function choosePrivatePath() {
  localStorage.privatePath = crypto.getRandomValues(new Uint32Array(4)).join("-");
}

/** Each segment of `path` is escaped, and empty query values are left out. */
export function address(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  const route = path.split("/").map(encodeURIComponent).join("/");
  return `taod/v1/@${localStorage.privatePath ?? ""}/${route}${String(search) ? `?${search}` : ""}`;
}

export async function request(method, path, { query, body, headers, signal } = {}) {
  let response;
  try {
    response = await fetch(address(path, query), {
      method,
      signal,
      cache: "no-store",
      // Shows the server that this is its own page.
      headers: { "X-Taod-Dashboard": "1", ...headers },
      body: body && JSON.stringify(body),
    });
  } catch {
    throw new ApiError(0, "The server cannot be reached.");
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ApiError(response.status, reply?.error?.message ?? `The server answered ${response.status}.`);
}

export const get = async (path, query) => (await request("GET", path, { query })).json();

export const send = async (method, path, body) => (await request(method, path, { body })).json();
