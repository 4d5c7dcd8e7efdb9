// The charts of grants, refusals and shed load, and their time range.

import { RateChart } from "./chart.js";
import { getElement } from "./dom.js";

/** @import { State } from "./types.js" */

const SERIES = /** @type {const} */ ([
  { id: "granted", title: "Granted", unit: "requests/s", tone: "accent" },
  { id: "refused", title: "Refused", unit: "requests/s", tone: "danger" },
  { id: "shed", title: "Shed under overload", unit: "datagrams/s", tone: "warning" },
]);

const rangeSelector = getElement("#time-range");
const charts = SERIES.map((series) => ({
  id: series.id,
  chart: new RateChart(getElement("#charts"), series),
}));

/** @type {State | undefined} */
let lastState;

rangeSelector.addEventListener("change", () => lastState && renderTraffic(lastState));

/** @param {State} state */
export function renderTraffic(state) {
  lastState = state;
  const rangeMs = Number(getElement(":checked", rangeSelector).getAttribute("value")) * 1000;
  const endMs = state.history.at(-1)?.time_ms ?? Date.now();
  const startMs = endMs - rangeMs;

  // One earlier point continues the line to the left edge.
  const firstIndex = state.history.findLastIndex((point) => point.time_ms <= startMs);
  const points = state.history.slice(Math.max(firstIndex, 0));
  const times = points.map((point) => point.time_ms / 1000);
  for (const { id, chart } of charts) {
    const rates = points.map((point) => point.rates?.[id] ?? null);
    chart.setData(times, rates, [startMs / 1000, endMs / 1000]);
  }
}

export function repaintCharts() {
  for (const { chart } of charts) chart.repaint();
}
