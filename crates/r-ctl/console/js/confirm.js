// The dialog that confirms a reset.

import { createElement, createName, getElement } from "./dom.js";

const dialog = /** @type {HTMLDialogElement} */ (getElement("#confirm-dialog"));

/**
 * Shows the dialog, and calls `onConfirm` if the user confirms the reset.
 * @param {string[]} lines Whose usage is reset, and then each affected limit.
 * @param {() => void} onConfirm
 */
export function confirmReset(lines, onConfirm) {
  const items = lines.map((line) => createElement("li", "", createName(line)));
  getElement("#confirm-names").replaceChildren(...items);
  // The `close` event is asynchronous, so it can arrive after the dialog has been opened again.
  getElement("#confirm-reset").onclick = onConfirm;
  dialog.showModal();
}
