// Descriptions of a bucket in the top tables.

import { formatCount, formatDuration } from "./format.js";

/** @import { BucketRow } from "./types.js" */

/** A name that a rule reported: its limit's name, the caller's key parts, and any plan. */
const RULE_NAME = /^([\w.-]+) ([^\s=]+=.+?)(?: plan=([\w.-]+))?$/;

/**
 * Splits a row into the text that identifies its caller, and a line of context.
 * @param {BucketRow} row
 */
export function describeRow(row) {
  const [, limitName, caller, plan] = row.name?.match(RULE_NAME) ?? [];
  const context = [
    limitName,
    plan && `plan ${plan}`,
    row.lockout && `lockout ${formatDuration(row.lockout.duration_ms)}`,
    row.label,
    row.name === null && "name not reported",
  ];
  return { caller: caller ?? formatRowName(row), context: context.filter(Boolean).join(" · ") };
}

/** @param {BucketRow} row */
export function formatRowName(row) {
  return row.name ?? `Bucket ${row.id.slice(0, 12)}`;
}

/** @param {BucketRow} row */
export function formatRowLimit({ kind, limit, window_ms }) {
  const scope = {
    sliding: `/ ${formatDuration(window_ms)}`,
    period: "/ period",
    lease: "at once",
  }[kind];
  return `${formatCount(limit)} ${scope}`;
}
