// Parses durations and times, in the formats that `shiftboss dispatch` accepts.

/** Seconds, text such as `"500ms"` or `"1h30m"`, or a `Temporal.Duration`. */
export type Duration = number | string | { readonly [Symbol.toStringTag]: "Temporal.Duration" };

type TemporalTime = `Temporal.${"Instant" | "ZonedDateTime" | "PlainDateTime" | "PlainDate"}`;

/** A `Date`, a Temporal time, or text such as `"2025-03-01 14:30:00"`. It is local unless zoned. */
export type Time = Date | string | { readonly [Symbol.toStringTag]: TemporalTime };

const MAX_SECONDS = 100 * 365 * 86_400;

/** In descending order, which is also the required order in a duration. */
const UNITS: [labels: string, seconds: number][] = [
  ["weeks?|wks?|w", 604_800],
  ["days?|d", 86_400],
  ["hours?|hrs?|h", 3600],
  ["minutes?|mins?|m", 60],
  ["seconds?|secs?|s", 1],
  ["milliseconds?|millis?|msecs?|ms", 1e-3],
  ["microseconds?|micros?|[uµ]secs?|[uµ]s", 1e-6],
  ["nanoseconds?|nanos?|nsecs?|ns", 1e-9],
];

/** One group per entry of `UNITS`. Only the last amount may be fractional, at hours or below. */
const UNIT_LIST = new RegExp(
  `^\\+?(?=\\d)${UNITS.map(([labels, seconds]) => {
    const fraction = seconds <= 3600 ? "(?:[.,]\\d+(?=\\D*$))?" : "";
    return `(?:(\\d+${fraction})\\s*(?:${labels})(?:,\\s+|\\s*))?`;
  }).join("")}$`,
);
const CLOCK_SUFFIX = /(?<![\d.])(\d+):(\d\d):(\d\d(?:[.,]\d+)?)$/;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

/** Returns the seconds in `value`, or `undefined` if it is not a duration from 0 to 100 years. */
export function parseDuration(value: unknown): number | undefined {
  const seconds = typeof value === "number" ? value : parseDurationText(getText(value).trim());
  return seconds >= 0 && seconds <= MAX_SECONDS ? seconds : undefined;
}

/** Returns NaN for invalid text. */
function parseDurationText(text: string): number {
  if (DECIMAL.test(text)) return Number(text);
  if (/^\+?P/i.test(text)) return parseIsoDuration(text);
  const amounts = UNIT_LIST.exec(text.replace(CLOCK_SUFFIX, "$1h$2m$3s"));
  if (!amounts) return NaN;
  const getAmount = (index: number) => Number(amounts[index + 1]?.replace(",", ".") ?? 0);
  return UNITS.reduce((sum, [, seconds], index) => sum + getAmount(index) * seconds, 0);
}

function parseIsoDuration(text: string): number {
  try {
    const duration = Temporal.Duration.from(text);
    // `total` throws for months and years, which have no fixed length, and for weeks.
    return duration.with({ weeks: 0, days: duration.weeks * 7 + duration.days }).total("seconds");
  } catch {
    return NaN;
  }
}

/** Returns `value` in RFC 3339 and UTC, or `undefined` if it is not a time in the years 0 to 9999. */
export function parseTime(value: unknown): string | undefined {
  try {
    const text = value instanceof Date ? value.toISOString() : parseTimeText(getText(value));
    return /^\d{4}-/.test(text) ? text : undefined;
  } catch {
    return undefined;
  }
}

function parseTimeText(text: string): string {
  try {
    return Temporal.Instant.from(text).toString();
  } catch {
    // `Date` is unsuitable: it parses a date without a time as UTC, and accepts February 30.
    const time = text.includes("[")
      ? Temporal.ZonedDateTime.from(text)
      : Temporal.PlainDateTime.from(text).toZonedDateTime(Temporal.Now.timeZoneId());
    return time.toInstant().toString();
  }
}

/** Returns the text of a string or a Temporal object, and "" for any other value. */
function getText(value: unknown): string {
  const isTemporal = Object.prototype.toString.call(value).startsWith("[object Temporal.");
  return typeof value === "string" || isTemporal ? String(value) : "";
}
