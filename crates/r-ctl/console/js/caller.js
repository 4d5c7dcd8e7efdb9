// The drawer that shows one caller or bucket, and resets it after a confirmation.

import { callApi, getErrorMessage } from "./api.js";
import { formatRowLimit, formatRowName } from "./bucket-row.js";
import { createBucketCard, createMatchesCard, createRowCard } from "./caller-cards.js";
import { confirmReset } from "./confirm.js";
import { createBanner, createElement, createName, getElement } from "./dom.js";
import { createExplanationCards, createVerdict, listResettableLimits } from "./explanation.js";
import { formatCount, formatTime } from "./format.js";

/** @import { BucketRow, Details, ResetAction } from "./types.js" */
/** @typedef {{search: string, row?: undefined} | {row: BucketRow}} Target */

const dialog = /** @type {HTMLDialogElement} */ (getElement("#caller-dialog"));
const title = getElement("#caller-title");
const message = getElement("#caller-message");
const cards = getElement("#caller-details");
const closeButton = getElement("#close-caller");
const refreshButton = getElement("#refresh-caller");
const resetAllButton = getElement("#reset-all");

/** @type {Target | undefined} */
let currentTarget;

closeButton.addEventListener("click", () => dialog.close());
refreshButton.addEventListener("click", () => currentTarget && loadDetails(currentTarget));

/** @param {Target} target */
export function openCaller(target) {
  currentTarget = target;
  title.replaceChildren(createName(target.row ? formatRowName(target.row) : target.search));
  message.replaceChildren();
  cards.replaceChildren(createElement("div", "placeholder"));
  getElement("#caller-time").replaceChildren();
  resetAllButton.hidden = true;
  dialog.showModal();
  closeButton.focus();
  loadDetails(target);
}

/**
 * @param {Target} target
 * @param {HTMLElement[]} banners Shown above the details.
 */
async function loadDetails(target, ...banners) {
  const selector = target.row ? { row_id: target.row.id } : { search: target.search };
  /** @type {Details | Error} */
  const result = await callApi("caller", selector).catch(
    (error) => new Error(getErrorMessage(error)),
  );
  if (target !== currentTarget) return;

  // The focused button may be about to be removed.
  if (cards.contains(document.activeElement) || document.activeElement === resetAllButton) {
    refreshButton.focus();
  }
  resetAllButton.hidden = true;
  if (result instanceof Error) {
    banners.push(createBanner("danger", "The usage cannot be read", result.message));
    cards.replaceChildren();
  } else {
    if (result.explanation) banners.push(createVerdict(result.explanation));
    if (result.search) title.replaceChildren(createName(result.search));
    cards.replaceChildren(...createCards(target, result));
    getElement("#caller-time").replaceChildren(`Read at ${formatTime(Date.now())}`);
  }
  message.replaceChildren(...banners);
}

/**
 * Returns the cards for `details`, and offers the reset of all limits if it applies.
 * @param {Target} target
 * @param {Details} details
 */
function createCards(target, { search, explanation, bucket, matching_rows, hint }) {
  const elements = [];
  if (explanation && search) {
    const limits = listResettableLimits(explanation.rules);
    resetAllButton.hidden = limits.length === 0;
    resetAllButton.onclick = () =>
      requestReset(target, { selector: { search }, subject: search, limits });
    const ruleCards = createExplanationCards(explanation, (rule) =>
      createResetButton(target, rule.name, {
        selector: { search, rule: rule.name },
        subject: search,
        limits: listResettableLimits([rule]),
      }),
    );
    elements.push(...ruleCards);
  }

  if (target.row) {
    const { row } = target;
    const limit =
      formatRowLimit(row) + (row.kind === "lease" ? ": every holder loses its slot" : "");
    const action = { selector: { row_id: row.id }, subject: formatRowName(row), limits: [limit] };
    elements.push(createRowCard(row, createResetButton(target, "this bucket", action)));
  } else if (bucket) {
    const action = { selector: { search: target.search }, subject: target.search, limits: [] };
    elements.push(createBucketCard(bucket, createResetButton(target, "this bucket", action)));
  }

  if (matching_rows.length)
    elements.push(createMatchesCard(matching_rows, (row) => openCaller({ row })));
  if (hint) {
    const hasResult = elements.length > 0;
    elements.push(createBanner("neutral", hasResult ? "More details" : "Nothing found", hint));
  }
  return elements;
}

/**
 * @param {Target} target
 * @param {string} name What the button resets, for screen readers.
 * @param {ResetAction} action
 */
function createResetButton(target, name, action) {
  const button = createElement("button", "button reset-button", "Reset…");
  button.ariaLabel = `Reset ${name}`;
  button.addEventListener("click", () => requestReset(target, action));
  return button;
}

/**
 * @param {Target} target
 * @param {ResetAction} action
 */
function requestReset(target, { selector, subject, limits }) {
  confirmReset([subject, ...limits], () => resetUsage(target, selector));
}

/**
 * @param {Target} target
 * @param {ResetAction["selector"]} selector
 */
async function resetUsage(target, selector) {
  let banner;
  try {
    /** @type {{freed_tokens: number}} */
    const { freed_tokens } = await callApi("reset", selector);
    banner = createBanner(
      "accent",
      "The usage was reset",
      `Tokens freed: ${formatCount(freed_tokens)}.`,
    );
  } catch (error) {
    banner = createBanner("danger", "The reset was not confirmed", getErrorMessage(error));
  }
  await loadDetails(target, banner);
}
