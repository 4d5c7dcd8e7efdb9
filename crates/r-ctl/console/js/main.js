// The entry point: polls the console's state, and passes it to each panel.

import { UnauthorizedError, callApi, storeUrlToken } from "./api.js";
import { renderDoctor } from "./doctor.js";
import { getElement } from "./dom.js";
import { renderGuards } from "./guards.js";
import { renderDisconnected, renderHealth, renderUnauthorized } from "./health.js";
import { renderNodes } from "./nodes.js";
import { renderSearch } from "./search.js";
import { initTheme } from "./theme.js";
import { renderTop } from "./top.js";
import { renderTraffic, repaintCharts } from "./traffic.js";

/** @import { State } from "./types.js" */

const POLL_INTERVAL_MS = 1000;
const PANELS = [
  renderHealth,
  renderSearch,
  renderTraffic,
  renderTop,
  renderNodes,
  renderGuards,
  renderDoctor,
];

/** @param {"connected" | "disconnected" | "unauthorized"} connectionState */
function setConnectionState(connectionState) {
  const isUnauthorized = connectionState === "unauthorized";
  document.body.dataset.state = connectionState;
  getElement("#unauthorized").hidden = !isUnauthorized;
  getElement("#dashboard").hidden = isUnauthorized;
  getElement("#search-form").hidden = isUnauthorized;
}

async function pollState() {
  /** @type {State} */
  let state;
  try {
    state = await callApi("state");
  } catch (error) {
    if (error instanceof UnauthorizedError) {
      setConnectionState("unauthorized");
      renderUnauthorized();
    } else {
      setConnectionState("disconnected");
      renderDisconnected();
      setTimeout(pollState, POLL_INTERVAL_MS);
    }
    return;
  }

  setTimeout(pollState, POLL_INTERVAL_MS);
  setConnectionState("connected");
  for (const renderPanel of PANELS) renderPanel(state);
}

// Opening a URL that differs only in its token does not load the page again.
addEventListener("hashchange", () => location.reload());

storeUrlToken();
initTheme(repaintCharts);
pollState();
