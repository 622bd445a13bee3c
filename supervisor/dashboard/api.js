// HTTP API client. All URLs are relative, so the dashboard works under any base path.

const ROLES = ["viewer", "submitter", "operator", "admin"];

/** `grant` is the authenticated principal. `time` is the `Date` header of the last response. */
export const session = { grant: null, time: null };

export const hasRole = (role) => ROLES.indexOf(session.grant.role) >= ROLES.indexOf(role);

class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** Returns the significant digits of the numeric literal `number`. */
const getSignificantDigits = (number) => number.replace(/e.*|[-.]/gi, "").replace(/^0+|0+$/g, "");

/** `JSON.parse` reviver that keeps the source text of a number that would lose precision. */
function preservePrecision(key, value, context) {
  if (typeof value !== "number" || !context) return value;
  const isUnsafe = Number.isInteger(value) && !Number.isSafeInteger(value);
  const isRounded =
    isUnsafe || getSignificantDigits(String(value)) !== getSignificantDigits(context.source);
  return isRounded ? JSON.rawJSON(context.source) : value;
}

/** Returns the parsed response, or throws `ApiError`. `body` is an object or JSON text. */
export async function sendRequest(method, url, body) {
  const text = typeof body === "string" ? body : JSON.stringify(body);
  const headers = { "content-type": "application/json" };
  const response = await fetch(url, { method, headers, body: text }).catch(() => {
    throw new ApiError(0, "The server is unreachable");
  });
  session.time = new Date(response.headers.get("date") ?? Date.now());
  const responseText = await response.text();
  if (response.ok) return JSON.parse(responseText, preservePrecision);
  const isProblem = response.headers.get("content-type") === "application/problem+json";
  const detail = isProblem ? JSON.parse(responseText).detail : response.statusText;
  throw new ApiError(response.status, detail);
}

/** Template tag that URL-encodes each of `values` as one path segment. */
export const encodePath = (parts, ...values) =>
  String.raw(parts, ...values.map(encodeURIComponent));

/** Omits empty values, except for `error_type`: the empty string selects errors without a type. */
export function buildQuery(fields = {}) {
  const entries = Object.entries(fields).filter(
    ([name, value]) => value != null && (value !== "" || name === "error_type"),
  );
  return entries.length > 0 ? `?${new URLSearchParams(entries)}` : "";
}

export const getJson = (url, fields) => sendRequest("GET", `v1${url}${buildQuery(fields)}`);
export const postJson = (url, body = {}) => sendRequest("POST", `v1${url}`, body);
export const deleteResource = (url) => sendRequest("DELETE", `v1${url}`);

/** Requests a cluster-wide resource. Returns `null` if the token is scoped to specific queues. */
export const getClusterResource = (url, fields) =>
  session.grant.queues.length > 0 ? null : getJson(url, fields);
