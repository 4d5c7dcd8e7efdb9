// The tables of the most refused and the busiest buckets.

import { describeRow, formatRowLimit } from "./bucket-row.js";
import { openCaller } from "./caller.js";
import {
  UNAVAILABLE_PLACEHOLDER,
  createElement,
  createMeter,
  createName,
  getElement,
  setChildren,
  setPlaceholder,
} from "./dom.js";
import { formatApproximateDuration, formatCompact, formatCount, formatQuantity } from "./format.js";
import { updateKeyedList } from "./keyed-list.js";

/** @import { Tone } from "./dom.js" */
/** @import { BucketRow, State } from "./types.js" */

/** The digits of a larger count do not fit its column on a narrow screen. */
const MIN_COMPACT_COUNT = 100_000;

const TABLES = /** @type {const} */ ([
  {
    id: "refused",
    tone: "danger",
    total: "refusals",
    noun: "refusal",
    empty: { title: "Nobody is being throttled", message: "Refused callers appear here." },
  },
  {
    id: "busiest",
    tone: "accent",
    total: "checks",
    noun: "request",
    empty: { title: "No traffic yet", message: "Try `r-ctl check demo=5/1m` in a terminal." },
  },
]);

for (const { id } of TABLES) getElement(`#${id} tbody`).addEventListener("keydown", handleArrowKey);

/** @param {State} state */
export function renderTop({ top }) {
  if (!top) return;
  for (const table of TABLES) {
    const card = getElement(`#${table.id}`);
    const rows = top.value?.[table.id] ?? [];
    const body = getElement("tbody", card);
    updateKeyedList(body, rows, {
      create: createRow,
      update: (element, row) => updateRow(element, row, table.tone, rows[0]?.count ?? 0),
      focusFallback: card,
    });
    setTabStop(body.querySelector(":focus") ?? body.querySelector("button"));

    const emptyPlaceholder = top.error ? UNAVAILABLE_PLACEHOLDER : table.empty;
    setPlaceholder(card, rows.length ? null : emptyPlaceholder);
    const note = top.value
      ? `${formatQuantity(top.value.totals[table.total], table.noun)} in ${formatApproximateDuration(top.value.window_ms)}`
      : "";
    setChildren(getElement(".card-note", card), note);
  }
}

function createRow() {
  const button = createElement("button", "row-button truncated");
  button.tabIndex = -1;
  button.ariaHasPopup = "dialog";
  return createElement(
    "tr",
    "",
    createElement("td", "", button, createElement("span", "row-detail detail truncated")),
    createElement("td", "row-limit muted"),
    createElement("td", "row-count numeric"),
  );
}

/**
 * @param {HTMLElement} element
 * @param {BucketRow} row
 * @param {Tone} tone
 * @param {number} maxCount
 */
function updateRow(element, row, tone, maxCount) {
  const button = getElement("button", element);
  const { caller, context } = describeRow(row);
  setChildren(button, createName(caller));
  setChildren(getElement(".row-detail", element), createName(context));
  setChildren(getElement(".row-limit", element), formatRowLimit(row));
  setChildren(
    getElement(".row-count", element),
    createElement("span", "detail wide-only", `${Math.round(row.share * 100) || "<1"}%`),
    createElement(
      "span",
      "count",
      (row.count < MIN_COMPACT_COUNT ? formatCount : formatCompact)(row.count),
    ),
    createMeter(tone, row.count / maxCount),
  );
  element.onclick = () => {
    button.focus();
    openCaller({ row });
  };
}

/**
 * Makes `button` the only tab stop of its table. The arrow keys reach the other rows.
 * @param {Element | null | undefined} button
 */
function setTabStop(button) {
  for (const other of button?.closest("tbody")?.querySelectorAll("button") ?? []) {
    other.tabIndex = other === button ? 0 : -1;
  }
}

/** @param {KeyboardEvent} event */
function handleArrowKey(event) {
  const buttons = [.../** @type {Element} */ (event.currentTarget).querySelectorAll("button")];
  const index = buttons.findIndex((button) => button === event.target);
  const nextIndex = { ArrowUp: index - 1, ArrowDown: index + 1, Home: 0, End: buttons.length - 1 }[
    event.key
  ];
  if (nextIndex === undefined) return;

  event.preventDefault();
  buttons[nextIndex]?.focus();
  setTabStop(buttons[nextIndex]);
}
