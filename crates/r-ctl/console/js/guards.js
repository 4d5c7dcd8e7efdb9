// The list of latency guards.

import {
  UNAVAILABLE_PLACEHOLDER,
  createBadge,
  createElement,
  createMeter,
  createName,
  getElement,
  setChildren,
  setPlaceholder,
} from "./dom.js";
import { formatCount } from "./format.js";

/** @import { GuardRow, State } from "./types.js" */

const EMPTY_PLACEHOLDER = {
  title: "No guards in use",
  message: "A guard refuses requests while a dependency is slow.",
};

const card = getElement("#guards");

/** @param {State} state */
export function renderGuards({ top }) {
  if (!top) return;
  const guards = top.value?.guards ?? [];
  const placeholder = top.error ? UNAVAILABLE_PLACEHOLDER : EMPTY_PLACEHOLDER;
  setPlaceholder(card, guards.length ? null : placeholder);
  setChildren(getElement("ul", card), ...guards.map(createGuard));
}

/** @param {GuardRow} guard */
function createGuard(guard) {
  const isTripped = guard.latency_ms >= guard.threshold_ms;
  const tone = isTripped ? "danger" : "success";
  const name = createName(guard.name ?? `Tracker ${guard.id.slice(0, 12)}`);
  const counts = `${formatCount(guard.refusals)} of ${formatCount(guard.checks)} refused`;
  const detail = createName([counts, guard.label].filter(Boolean).join(" · "));
  return createElement(
    "li",
    "",
    createElement(
      "div",
      "",
      createElement("span", "row-name truncated", name),
      createElement("span", "detail truncated", detail),
    ),
    createElement(
      "span",
      "numeric",
      formatCount(guard.latency_ms),
      createElement("span", "muted", ` / ${formatCount(guard.threshold_ms)} ms`),
    ),
    createBadge(tone, isTripped ? "Tripped" : "Passing"),
    createMeter(tone, guard.latency_ms / guard.threshold_ms),
  );
}
