// The verdict and the rules' cards for one caller: what `r-ctl explain` prints.

import { createCard, createFacts } from "./caller-cards.js";
import {
  createBadge,
  createBanner,
  createElement,
  createMessage,
  createMeter,
  createName,
} from "./dom.js";
import { formatApproximateDuration, formatCount, formatDuration } from "./format.js";

/** @import { Explanation, LimitReport, RuleReport, Throttle, TierReport } from "./types.js" */

/**
 * @param {Explanation} explanation
 * @param {(rule: RuleReport) => HTMLElement} createResetButton
 */
export function createExplanationCards(explanation, createResetButton) {
  const hasLimits = (/** @type {RuleReport} */ rule) =>
    rule.tiers.length > 0 || rule.guard !== null;
  const cards = explanation.rules.filter(hasLimits).map((rule) => {
    const canReset = listResettableLimits([rule]).length > 0;
    return createRuleCard(rule, canReset ? [createResetButton(rule)] : []);
  });

  const otherRules = explanation.rules.filter((rule) => !hasLimits(rule));
  if (otherRules.length) {
    const lines = otherRules.map((rule) =>
      createNote(`${rule.name}: ${rule.reason}. ${formatMissingParts(rule)}`),
    );
    cards.push(createCard("Other rules", [], ...lines));
  }
  return cards;
}

/** @param {Explanation} explanation */
export function createVerdict({ verdict, throttled_by, rules }) {
  const rejections = rules
    .filter((rule) => rule.state === "invalid_request" && !rule.shadow)
    .map((rule) => `Rejected by ${rule.name}: ${rule.reason}.`);
  const causes = [...throttled_by.map(formatThrottle), ...rejections].join(" ");

  if (verdict === "throttled" || rejections.length)
    return createBanner("danger", "Throttled", causes);
  if (verdict === "possibly_throttled")
    return createBanner("warning", "Possibly throttled", causes);
  return createBanner(
    "success",
    "Not throttled",
    "None of the limits below would refuse the next request.",
  );
}

/**
 * Describes each limit of `rules` that has usage and that a reset would empty.
 * @param {RuleReport[]} rules
 */
export function listResettableLimits(rules) {
  return rules
    .flatMap((rule) => rule.tiers.flatMap((tier) => tier.limits))
    .filter(({ scope, kind }) => scope !== "shared" && kind !== "slots")
    .filter(({ usage }) => usage.used > 0 || usage.locked_out_ms !== null)
    .map(
      ({ name, usage, limit }) =>
        `${name}: ${formatCount(usage.used)} of ${formatCount(limit)} used`,
    );
}

/** @param {Throttle} throttle */
function formatThrottle({ rule, limit, retry_after_ms, condition }) {
  const cause = limit ? `\`${limit}\`` : `the latency guard of \`${rule}\``;
  const wait =
    retry_after_ms === null
      ? "a request never fits"
      : `retry in ${formatApproximateDuration(retry_after_ms)}`;
  return `By ${cause}${condition ? ` if ${condition}` : ""}: ${wait}.`;
}

/**
 * @param {RuleReport} rule
 * @param {HTMLElement[]} buttons
 */
function createRuleCard(rule, buttons) {
  /** @type {HTMLElement[]} */
  const contents = rule.tiers.flatMap((tier) => [
    ...(tier.unlimited ? [createNote(`${formatTier(tier)}: unlimited.`)] : []),
    ...tier.limits.map((limit) => createLimit(rule, tier, limit)),
  ]);
  if (rule.guard) {
    const { threshold_ms, usage } = rule.guard;
    const outcome = usage.refuses ? "Tripped" : "Passing";
    contents.push(
      createFacts([
        ["Latency guard", outcome],
        ["Latency", `${formatCount(usage.latency_ms)} / ${formatCount(threshold_ms)} ms`],
      ]),
    );
  }
  if (rule.tiers.length > 1 || rule.unused_plans.length) {
    contents.push(
      createNote("Only the service knows the caller's plan. Add `plan=NAME` to select one."),
    );
  }
  if (rule.missing_parts.length) contents.push(createNote(formatMissingParts(rule)));

  const badges = rule.shadow ? [createBadge("neutral", "Shadow: refuses nothing")] : [];
  return createCard(rule.name, [...badges, ...buttons], ...contents);
}

/**
 * @param {RuleReport} rule
 * @param {TierReport} tier
 * @param {LimitReport} limit
 */
function createLimit(rule, tier, limit) {
  const { used, remaining, debt, refuses, retry_after_ms, empty_after_ms, locked_out_ms } =
    limit.usage;
  const qualifiers = [
    limit.name !== rule.name && limit.name,
    formatTier(tier),
    limit.cost > 1 && `cost ${formatCount(limit.cost)}`,
    limit.route && `on ${limit.route}`,
    { caller: null, address: "for the address", shared: "shared by all callers" }[limit.scope],
  ];
  const description = createElement(
    "p",
    "limit-description",
    createElement("span", "row-name", formatLimit(limit)),
    createElement("span", "detail", createName(qualifiers.filter(Boolean).join(" · "))),
  );

  const isSlots = limit.kind === "slots";
  const nextRequest =
    retry_after_ms === null ? "Never fits" : `in ${formatApproximateDuration(retry_after_ms)}`;
  return createElement(
    "div",
    "limit",
    description,
    createMeter(refuses ? "danger" : "accent", used / limit.limit),
    createFacts([
      [isSlots ? "Held" : "Used", formatCount(used)],
      [isSlots ? "Free" : "Left", formatCount(remaining)],
      ["Debt", debt > 0 && formatCount(debt)],
      ["Locked out for", locked_out_ms !== null && formatApproximateDuration(locked_out_ms)],
      ["Next request", refuses && !isSlots && nextRequest],
      [
        "All back",
        empty_after_ms > 0 && !isSlots && `in ${formatApproximateDuration(empty_after_ms)}`,
      ],
    ]),
  );
}

/** @param {LimitReport} limit */
function formatLimit(limit) {
  const amount = formatCount(limit.limit);
  if (limit.kind === "sliding") return `${amount} / ${formatDuration(limit.window_ms)}`;
  if (limit.kind === "calendar") return `${amount} / ${limit.period}, ${limit.time_zone}`;
  return `${amount} at once`;
}

/** @param {TierReport} tier */
function formatTier({ source, plans }) {
  return {
    rule: plans.length ? `Default, and plan ${plans.join(", ")}` : "Default",
    plan: `Plan ${plans.join(", ")}`,
    override: "Override",
    preflight: "CORS preflights",
  }[source];
}

/** @param {RuleReport} rule */
function formatMissingParts({ missing_parts }) {
  const parts = missing_parts.map((part) => `${part}=VALUE`).join(" ");
  return parts && `Add \`${parts}\` to the search.`;
}

/** @param {string} message */
function createNote(message) {
  return createElement("p", "detail", createMessage(message));
}
