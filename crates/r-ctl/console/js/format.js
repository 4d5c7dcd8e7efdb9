// Formatting of numbers, durations and times.

const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const DECIMAL_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const COMPACT_FORMAT = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const TIME_FORMAT = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** @type {[suffix: string, lengthMs: number][]} */
const DURATION_UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
  ["ms", 1],
];

/** Shown in place of a value that is unknown. */
export const NO_VALUE = "–";

/** @param {number} count */
export function formatCount(count) {
  return INTEGER_FORMAT.format(count);
}

/**
 * @param {number} count
 * @param {string} noun A singular noun whose plural ends in `s`.
 */
export function formatQuantity(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} value */
export function formatCompact(value) {
  return COMPACT_FORMAT.format(value);
}

/** @param {number | null | undefined} rate */
export function formatRate(rate) {
  if (typeof rate !== "number") return NO_VALUE;
  return (rate < 10 ? DECIMAL_FORMAT : INTEGER_FORMAT).format(rate);
}

/** @param {number} unixMs */
export function formatTime(unixMs) {
  return TIME_FORMAT.format(unixMs);
}

/**
 * Formats a duration exactly, in the syntax of the rules file, such as `1h 30m`.
 * @param {number} durationMs
 */
export function formatDuration(durationMs) {
  const parts = [];
  let remainderMs = durationMs;
  for (const [suffix, lengthMs] of DURATION_UNITS) {
    if (remainderMs >= lengthMs) parts.push(`${Math.floor(remainderMs / lengthMs)}${suffix}`);
    remainderMs %= lengthMs;
  }
  return parts.join(" ") || "0ms";
}

/**
 * Formats a duration in whole seconds, rounded up, and with at most two units.
 * @param {number} durationMs
 */
export function formatApproximateDuration(durationMs) {
  return formatDuration(Math.ceil(durationMs / 1000) * 1000)
    .split(" ", 2)
    .join(" ");
}
