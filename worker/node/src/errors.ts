// Describes a thrown value by its name, message, stack and causes only. Other properties can
// contain secrets, such as the request headers in an HTTP client's error.

export interface ErrorDescription {
  type: string;
  message: string;
  trace?: string;
}

/** Keeps a response under the protocol's line limit. The supervisor truncates it further. */
const MAX_TEXT_LENGTH = 1 << 19;
const MAX_CAUSE_COUNT = 32;

export function describeError(thrown: unknown): ErrorDescription {
  const type = getErrorType(thrown).slice(0, MAX_TEXT_LENGTH);
  const message = getErrorMessage(thrown).slice(0, MAX_TEXT_LENGTH);
  const hasTrace = readText(thrown, "stack") !== undefined || listCauses(thrown).length > 0;
  return { type, message, trace: hasTrace ? formatError(thrown) : undefined };
}

/** Returns the stack of `thrown`, and then those of its causes. */
export function formatError(thrown: unknown): string {
  // Iteration over a Set also visits the items that the loop adds, once each.
  const errors = new Set([thrown]);
  for (const error of errors) {
    for (const cause of listCauses(error)) if (errors.size <= MAX_CAUSE_COUNT) errors.add(cause);
  }
  return Array.from(errors, formatStack).join("\ncaused by: ").slice(0, MAX_TEXT_LENGTH);
}

function formatStack(error: unknown): string {
  const message = getErrorMessage(error);
  const stack = readText(error, "stack");
  if (stack?.includes(message)) return stack;
  return `${getErrorType(error)}: ${message}${stack ? `\n${stack}` : ""}`;
}

/** Returns `cause`, and the errors nested in an AggregateError or a SuppressedError. */
function listCauses(error: unknown): unknown[] {
  const causes = [readProperty(error, "cause")];
  const name = readText(error, "name");
  const errors = name === "AggregateError" ? readProperty(error, "errors") : undefined;
  if (Array.isArray(errors)) causes.push(...(errors as unknown[]).slice(0, MAX_CAUSE_COUNT));
  if (name === "SuppressedError") {
    causes.push(readProperty(error, "error"), readProperty(error, "suppressed"));
  }
  return causes.filter((cause) => cause !== undefined && cause !== null);
}

/** Returns the class name if `name` is "Error", because subclasses rarely set `name`. */
function getErrorType(error: unknown): string {
  const name = readText(error, "name");
  if (name !== "Error") return name ?? "Error";
  const className = readText(readProperty(error, "constructor"), "name");
  return className === undefined || className === "Object" ? name : className;
}

function getErrorMessage(error: unknown): string {
  if (Object(error) !== error) return String(error);
  const fallback = Error.isError(error) ? "" : "an object with no `message` was thrown";
  return readText(error, "message") ?? fallback;
}

/** Returns `value[key]` if it is a non-empty string. */
function readText(value: unknown, key: string): string | undefined {
  const property = readProperty(value, key);
  return typeof property === "string" && property !== "" ? property : undefined;
}

/** Returns `undefined` if a getter or a proxy throws. */
function readProperty(value: unknown, key: string): unknown {
  try {
    return (value as Record<string, unknown> | undefined)?.[key];
  } catch {
    return undefined;
  }
}
