// Validates job options and handler settings, and converts them to protocol fields.

import { inspect } from "node:util";

import { type Duration, parseDuration, parseTime, type Time } from "./time.js";

export type Message = Record<string, unknown>;

/** The flags of `shiftboss dispatch`. */
export interface Options {
  queue?: string;
  priority?: number;
  delay?: Duration;
  at?: Time;
  expires?: Duration | Time;
  maxAttempts?: number;
  timeout?: Duration;
  backoff?: Duration | Duration[];
  idempotencyKey?: string;
  uniqueKey?: string;
  key?: string;
  cost?: number;
}

export interface NewJob extends Options {
  handler: string;
  payload?: unknown;
}

/** A handler's settings, which the config file and a job can override. */
export interface Settings {
  queue?: string;
  maxAttempts?: number;
  backoff?: Duration | Duration[];
  timeout?: Duration;
  atMostOnce?: boolean;
  limit?: string;
  cost?: number;
  onDisconnect?: "stop" | "continue";
  onBuried?: string;
  /** The error types that bury the job without a retry. */
  permanentErrors?: string[];
}

export interface Rule<T = unknown> {
  /** The text that follows "must be" in the error message. */
  expected: string;
  /** Returns the protocol representation of `value`, or `undefined` if it is invalid. */
  convertValue: (value: unknown) => T | undefined;
}

export const NAME: Rule<string> = {
  expected: "a name of 1 to 200 bytes, with no comma, control character or outer white space",
  convertValue: (value) =>
    isText(value, 200) && !/[,\p{Cc}]|^\s|\s$/u.test(value) ? value : undefined,
};
export const DURATION: Rule<number> = {
  expected: 'a duration from 0 to 100 years, such as 90, "500ms" or "1h30m"',
  convertValue: parseDuration,
};
const TIME: Rule<string> = {
  expected: 'a Date, or a time such as "2025-03-01 14:30:00" or "2025-03-01T14:30:00Z"',
  convertValue: parseTime,
};
const TIMEOUT: Rule = {
  expected: `"none", or ${DURATION.expected}, but not 0`,
  convertValue(value) {
    const timeout = value === "none" ? value : parseDuration(value);
    return timeout === 0 ? undefined : timeout;
  },
};
const BACKOFF: Rule = {
  expected: `"exponential", or ${DURATION.expected}, or a list of durations`,
  convertValue(value) {
    if (value === "exponential") return value;
    const steps = Array.from(
      typeof value === "string" ? value.split(",") : [value].flat(),
      parseDuration,
    );
    return steps.length === 0 || steps.includes(undefined) ? undefined : steps;
  },
};
export const POSITIVE_INTEGER = createIntegerRule(1, 2 ** 31 - 1);
export const IDEMPOTENCY_KEY = createKeyRule("a string that is not empty", Infinity);
const KEY = createKeyRule("a string of 1 to 4096 bytes", 4096);

const OPTION_RULES: Record<keyof Options, Rule> = {
  queue: NAME,
  priority: createIntegerRule(-32_768, 32_767),
  delay: DURATION,
  at: TIME,
  expires: {
    expected: `${DURATION.expected}, or ${TIME.expected}`,
    convertValue: (value) => parseDuration(value) ?? parseTime(value),
  },
  maxAttempts: POSITIVE_INTEGER,
  timeout: TIMEOUT,
  backoff: BACKOFF,
  idempotencyKey: IDEMPOTENCY_KEY,
  uniqueKey: KEY,
  key: KEY,
  cost: POSITIVE_INTEGER,
};

export const SETTING_RULES: Record<keyof Settings, Rule> = {
  queue: NAME,
  maxAttempts: POSITIVE_INTEGER,
  backoff: BACKOFF,
  timeout: TIMEOUT,
  atMostOnce: createChoiceRule(true, false),
  limit: NAME,
  cost: POSITIVE_INTEGER,
  onDisconnect: createChoiceRule("stop", "continue"),
  onBuried: NAME,
  permanentErrors: {
    expected: "a list of error type names",
    convertValue: (value) =>
      Array.isArray(value) && value.every((item) => typeof item === "string") ? value : undefined,
  },
};

function isText(value: unknown, maxBytes: number): value is string {
  if (typeof value !== "string" || value === "" || !value.isWellFormed()) return false;
  return value.length * 3 <= maxBytes || Buffer.byteLength(value) <= maxBytes;
}

function createIntegerRule(min: number, max: number): Rule<number> {
  return {
    expected: `an integer from ${String(min)} to ${String(max)}`,
    convertValue(value) {
      const number = typeof value === "string" && /^-?\d+$/.test(value) ? Number(value) : value;
      const isInteger = typeof number === "number" && Number.isInteger(number);
      return isInteger && number >= min && number <= max ? number : undefined;
    },
  };
}

/** The rule also accepts an integer, since keys are often row ids. */
function createKeyRule(expected: string, maxBytes: number): Rule<string> {
  return {
    expected,
    convertValue(value) {
      if (Number.isSafeInteger(value) || typeof value === "bigint") return String(value);
      return isText(value, maxBytes) ? value : undefined;
    },
  };
}

function createChoiceRule(...choices: unknown[]): Rule {
  return {
    expected: choices.map((choice) => JSON.stringify(choice)).join(" or "),
    convertValue: (value) => (choices.includes(value) ? value : undefined),
  };
}

/** Converts the value of the parameter `name` by `rule`. Throws a TypeError if it is invalid. */
export function convertValue<T>(name: string, value: unknown, rule: Rule<T>): T {
  const converted = rule.convertValue(value);
  if (converted !== undefined) return converted;
  const actual = inspect(value, { depth: Array.isArray(value) ? 0 : -1, maxStringLength: 100 });
  throw new TypeError(`\`${name}\` must be ${rule.expected}; got ${actual}`);
}

/** Converts each defined option by its entry in `rules`, and its name to snake case. */
export function convertOptions(options: unknown, rules: Record<string, Rule>): Message {
  if (typeof options !== "object") {
    throw new TypeError(`the options must be an object; got ${inspect(options)}`);
  }
  const fields: Message = {};
  for (const [name, value] of Object.entries(options ?? {})) {
    const rule = Object.hasOwn(rules, name) ? rules[name] : undefined;
    if (!rule) {
      throw new TypeError(
        `"${name}" is not an option; choose from ${Object.keys(rules).join(", ")}`,
      );
    }
    if (value === undefined || value === null) continue;
    const field = name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
    fields[field] = convertValue(name, value, rule);
  }
  return fields;
}

/** Returns a job's protocol and API fields, except `payload`. */
export function convertJobFields(handler: string, options: Options): Message {
  const fields = convertOptions(options, OPTION_RULES);
  fields.handler = convertValue("handler", handler, NAME);
  if (fields.at !== undefined) {
    if (fields.delay) throw new TypeError("give `at` or `delay`, not both");
    delete fields.delay;
  }
  if (typeof fields.expires === "string") {
    fields.expires_at = fields.expires;
    delete fields.expires;
  }
  return fields;
}

/** Returns a job's protocol and API representation. */
export function convertJob({ handler, payload, ...options }: NewJob): Message {
  return { ...convertJobFields(handler, options), payload };
}
