// The table of nodes.

import {
  createBadge,
  createElement,
  createName,
  getElement,
  setChildren,
  setPlaceholder,
} from "./dom.js";
import { NO_VALUE, formatApproximateDuration, formatRate } from "./format.js";

/** @import { FleetNode, State } from "./types.js" */

const STATES = /** @type {const} */ ({
  serving: { tone: "success", text: "Serving" },
  cold: { tone: "warning", text: "Cold" },
  catching_up: { tone: "warning", text: "Catching up" },
  loading: { tone: "warning", text: "Loading" },
  rejected: { tone: "danger", text: "Rejected" },
  unreachable: { tone: "danger", text: "Unreachable" },
  unknown: { tone: "neutral", text: "No status" },
});

const card = getElement("#nodes");

/** @param {State} state */
export function renderNodes({ fleet, top }) {
  if (!fleet) return;
  const nodes = fleet.value?.nodes ?? [];
  const isOnlyUdpReachable = Boolean(top?.value) && nodes.every((node) => node.error !== null);
  const rows = nodes.map((node) => createRow(node, isOnlyUdpReachable ? "unknown" : node.state));
  setPlaceholder(
    card,
    fleet.error
      ? { title: "No nodes found", message: "DNS lists none, or cannot be queried." }
      : null,
  );
  setChildren(getElement("tbody", card), ...rows);
}

/**
 * @param {FleetNode} node
 * @param {keyof typeof STATES} state
 */
function createRow(node, state) {
  const name = createElement("span", "row-name truncated", `Node ${node.server_id ?? "?"}`);
  const location = [node.address, node.version && `v${node.version}`].filter(Boolean).join(" · ");
  const detail = createElement("span", "detail truncated", createName(location));
  const nameCell = createElement("td", "", name, detail);
  nameCell.title = node.error ?? `${name.textContent}, ${location}`;

  const stateCell = createElement("td", "", createBadge(STATES[state].tone, STATES[state].text));
  if (node.is_oldest) {
    const badge = createBadge("accent", "Oldest");
    badge.title = "Clients use this node's replies";
    stateCell.append(badge);
  }

  const peers = node.peers ? `${node.peers.serving} of ${node.peers.known}` : NO_VALUE;
  const uptime = node.uptime_ms === null ? NO_VALUE : formatApproximateDuration(node.uptime_ms);
  const decisionRate = node.rates && node.rates.granted + node.rates.refused;
  return createElement(
    "tr",
    "",
    nameCell,
    stateCell,
    createElement("td", "numeric wide-only", peers),
    createElement("td", "numeric wide-only", uptime),
    createElement("td", "numeric", formatRate(decisionRate)),
  );
}
