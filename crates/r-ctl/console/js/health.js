// The summary of the fleet's health in the app bar, and the banners that explain it.

import { createBanner, createName, getElement, setChildren, setTone } from "./dom.js";

/** @import { Tone } from "./dom.js" */
/** @import { State } from "./types.js" */

const badge = getElement("#health");
const banners = getElement("#banners");

/** @param {State} state */
export function renderHealth(state) {
  const { tone, summary, banner } = assessFleet(state);
  const tenant = state.fleet?.value?.tenant;
  setHealth(tone, summary, [
    banner,
    tenant?.grants_all &&
      createBanner(
        "warning",
        "Limits are not enforced",
        "This tenant has `grant_all` set, so every request is granted.",
      ),
    state.rules_error &&
      createBanner(
        "warning",
        "The rules file is invalid, so its previous version is in use",
        state.rules_error,
      ),
  ]);
  if (tenant) setChildren(getElement("#tenant-name"), createName(tenant.name));
}

export function renderDisconnected() {
  const message =
    "`r-ctl console` has stopped, or its tunnel is closed, so the data below is out of date. After a restart, open the new URL that it prints.";
  setHealth("neutral", "Disconnected", [
    createBanner("danger", "The console does not respond", message),
  ]);
}

export function renderUnauthorized() {
  setHealth("neutral", "No access", []);
}

/**
 * @param {Tone} tone
 * @param {string} summary
 * @param {unknown[]} optionalBanners
 */
function setHealth(tone, summary, optionalBanners) {
  setChildren(setTone(badge, tone), summary);
  setChildren(banners, ...optionalBanners.filter((banner) => banner instanceof Node));
}

/**
 * Combines what the nodes' HTTP ports and their UDP ports show.
 * @param {State} state
 * @returns {{tone: Tone, summary: string, banner?: HTMLElement}}
 */
function assessFleet({ fleet, top }) {
  if (!fleet || !top) return { tone: "neutral", summary: "Connecting" };

  const nodes = fleet.value?.nodes ?? [];
  const servingCount = nodes.filter((node) => node.state === "serving").length;
  const summary = `${servingCount} of ${nodes.length} serving`;
  const hasStatus = nodes.some((node) => node.error === null);
  const statusError = fleet.error ?? nodes[0]?.error;

  if (!hasStatus && top.error) {
    const message = `No node replies over UDP, and none can be read over HTTP: ${statusError}. The console keeps trying. See Doctor below for the remedy.`;
    return {
      tone: "danger",
      summary: "Fleet down",
      banner: createBanner("danger", "The fleet is unreachable", message),
    };
  }
  if (!hasStatus) {
    const message = `The fleet replies over UDP, so the top tables and search work. Charts and node states need each node's \`--http\` port: ${statusError}.`;
    return {
      tone: "warning",
      summary: "No node status",
      banner: createBanner("warning", "The nodes' HTTP ports are unreachable", message),
    };
  }
  if (top.error && !fleet.value?.tenant) {
    const message = "Check `RATELIMITLY_AUTH_KEY` and the nodes' keys file.";
    return {
      tone: "danger",
      summary,
      banner: createBanner("danger", "No node knows this key", message),
    };
  }
  if (top.error) {
    const message = `Charts and node states still work, over HTTP. The top tables, guards and search use UDP: ${top.error}.`;
    return {
      tone: "warning",
      summary,
      banner: createBanner("warning", "The top tables cannot be read", message),
    };
  }
  return { tone: servingCount === nodes.length ? "success" : "warning", summary };
}
