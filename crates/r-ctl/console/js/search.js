// The search field in the app bar.

import { openCaller } from "./caller.js";
import { getElement } from "./dom.js";

/** @import { State } from "./types.js" */

const input = /** @type {HTMLInputElement} */ (getElement("#search-input"));

getElement("#search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  openCaller({ search: input.value.trim() });
});

// The focus also returns here when the drawer closes. Typing then starts a new search.
input.addEventListener("focus", () => input.select());

addEventListener("keydown", (event) => {
  const hasModifier = event.ctrlKey || event.metaKey;
  if (event.key !== "/" || hasModifier || event.target === input) return;
  event.preventDefault();
  input.focus();
});

/** @param {State} state */
export function renderSearch({ has_rules }) {
  input.placeholder = has_rules
    ? "Find a caller, such as identity=42"
    : "Find a bucket, such as login:alice=5/15m";
}
