// JSON encoding and decoding that represents unsafe integers as BigInt.

// TypeScript's library does not declare source text access.
const { parse: parseWithSource, rawJSON } = JSON as unknown as {
  parse: (text: string, reviver: typeof reviveBigInt) => unknown;
  rawJSON: (text: string) => unknown;
};

/** The supervisor's limit on a payload, a result or an artifact. */
const MAX_BYTES = 8 << 20;
const UNSAFE_DIGIT_COUNT = String(Number.MAX_SAFE_INTEGER).length;

export function parseJson(text: string): unknown {
  // A reviver makes parsing several times slower.
  return mayContainUnsafeInteger(text) ? parseWithSource(text, reviveBigInt) : JSON.parse(text);
}

/** Searches for 16 consecutive digits, which every unsafe integer has, with a stride of 16. */
function mayContainUnsafeInteger(text: string): boolean {
  for (let index = UNSAFE_DIGIT_COUNT - 1; index < text.length; index += UNSAFE_DIGIT_COUNT) {
    if (!isDigitAt(text, index)) continue;
    let start = index;
    while (isDigitAt(text, start - 1)) start--;
    while (isDigitAt(text, index + 1)) index++;
    if (index - start + 1 >= UNSAFE_DIGIT_COUNT) return true;
  }
  return false;
}

function isDigitAt(text: string, index: number): boolean {
  const code = index >= 0 && index < text.length ? text.charCodeAt(index) : 0;
  return code >= 0x30 && code <= 0x39;
}

function reviveBigInt(_key: string, value: unknown, { source = "" }: { source?: string }): unknown {
  const isUnsafe = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return isUnsafe && !/[.eE]/.test(source) ? BigInt(source) : value;
}

/** Also encodes BigInt, Map, Set and Error. Throws if `value` has no JSON representation. */
export function stringifyJson(value: unknown): string {
  let text: string | undefined;
  try {
    text = JSON.stringify(value);
  } catch {
    // If the cause is not a BigInt, the second pass throws too.
  }
  // A replacer is slow, so it is used only after `{}`, which a Map, a Set or a Promise produces.
  if (text === undefined || text.includes("{}")) text = JSON.stringify(value, replaceValue);
  if ((text as string | undefined) === undefined) {
    throw new TypeError(`a value of type ${typeof value} cannot be encoded as JSON`);
  }
  return text;
}

function replaceValue(_key: string, value: unknown): unknown {
  if (typeof value === "bigint") return rawJSON(String(value));
  if (typeof value !== "object" || value === null) return value;
  if (value instanceof Set) return [...(value as Set<unknown>)];
  if (value instanceof Map) return convertMap(value as Map<unknown, unknown>);
  if (Error.isError(value)) return { name: value.name, message: value.message };
  const tag = Object.prototype.toString.call(value).slice("[object ".length, -1);
  if (!ENCODABLE_TAGS.includes(tag) && Object.keys(value).length === 0) {
    throw new TypeError(`a value of type ${tag} cannot be encoded as JSON`);
  }
  return value;
}

const ENCODABLE_TAGS = ["Object", "Array", "Number", "String", "Boolean"];

function convertMap(map: Map<unknown, unknown>): object {
  const object = Object.fromEntries(map) as object;
  const hasObjectKey = map.keys().some((key) => Object(key) === key);
  if (hasObjectKey || Object.keys(object).length !== map.size) {
    throw new TypeError("a Map cannot be encoded as JSON unless its keys are distinct as strings");
  }
  return object;
}

/** Like `stringifyJson`, but throws above `MAX_BYTES`. `name` identifies `value` in the error. */
export function stringifyBoundedJson(value: unknown, name: string): string {
  const text = stringifyJson(value);
  // A UTF-16 code unit takes at most 3 bytes.
  const byteCount = text.length * 3 > MAX_BYTES ? Buffer.byteLength(text) : 0;
  if (byteCount > MAX_BYTES) {
    throw new RangeError(`${name} is ${String(byteCount)} bytes of JSON, over the limit of 8 MiB`);
  }
  return text;
}

/** Returns `value` after a JSON round trip. `name` identifies it in errors. */
export function cloneAsJson(value: unknown, name: string): unknown {
  return value === undefined ? undefined : parseJson(stringifyBoundedJson(value, name));
}
