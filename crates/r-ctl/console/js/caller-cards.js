// The building blocks of the drawer's cards, and the cards for a single bucket.

import { formatRowLimit, formatRowName } from "./bucket-row.js";
import { createBadge, createElement, createMeter, createName } from "./dom.js";
import { formatApproximateDuration, formatCount, formatDuration } from "./format.js";

/** @import { BucketRow, BucketUsage } from "./types.js" */
/** @typedef {[term: string, value: string | null | false]} Fact */

/**
 * @param {string} title
 * @param {(Node | string)[]} accessories Badges and buttons that follow the title.
 * @param {Node[]} contents
 */
export function createCard(title, accessories, ...contents) {
  const heading = createElement("h3", "", createName(title));
  const header = createElement("header", "", heading, ...accessories);
  return createElement("section", "card limit-card", header, ...contents);
}

/**
 * Lists the `facts` that have a value.
 * @param {Fact[]} facts
 */
export function createFacts(facts) {
  const items = facts.flatMap(([term, value]) =>
    value
      ? createElement(
          "div",
          "",
          createElement("dt", "", term),
          createElement("dd", "", createName(value)),
        )
      : [],
  );
  return createElement("dl", "facts", ...items);
}

/**
 * @param {BucketRow} row
 * @param {HTMLElement} resetButton
 */
export function createRowCard(row, resetButton) {
  const facts = createFacts([
    ["Limit", formatRowLimit(row)],
    ["Label", row.label],
    ["Lockout", row.lockout && formatDuration(row.lockout.duration_ms)],
  ]);
  return createCard(
    "Selected bucket",
    [resetButton],
    facts,
    createElement("p", "detail name", `ID ${row.id}`),
  );
}

/**
 * @param {BucketUsage} bucket
 * @param {HTMLElement} resetButton
 */
export function createBucketCard(
  { limit, window_ms, used, remaining, empty_after_ms },
  resetButton,
) {
  const badge = remaining
    ? createBadge("success", "Within limit")
    : createBadge("danger", "Throttled");
  return createCard(
    `${formatCount(limit)} / ${formatDuration(window_ms)}`,
    [badge, resetButton],
    createMeter(remaining ? "accent" : "danger", used / limit),
    createFacts([
      ["Used", formatCount(used)],
      ["Left", formatCount(remaining)],
      ["Debt", used > limit && formatCount(used - limit)],
      ["All back in", empty_after_ms > 0 && formatApproximateDuration(empty_after_ms)],
    ]),
  );
}

/**
 * @param {BucketRow[]} rows
 * @param {(row: BucketRow) => void} onSelect
 */
export function createMatchesCard(rows, onSelect) {
  const buttons = rows.map((row) => {
    const name = createElement("span", "truncated", createName(formatRowName(row)));
    const button = createElement(
      "button",
      "button match-button",
      name,
      createElement("span", "detail", formatRowLimit(row)),
    );
    button.addEventListener("click", () => onSelect(row));
    return button;
  });
  return createCard("Matches in the top tables", [], ...buttons);
}
