// One card with a rate's current value and its chart.

import { createElement, setChildren, setTone } from "./dom.js";
import { formatCompact, formatRate, formatTime } from "./format.js";

/** @import { Tone } from "./dom.js" */

const AXIS_FONT = "11px Inter, system-ui, sans-serif";
const TIME_TICK_INTERVALS_S = [15, 20, 30, 60, 120, 300, 600];

export class RateChart {
  #container = createElement("div", "plot");
  #value = createElement("span", "chart-value");
  #note = createElement("span", "detail");
  #summary = "";
  /** @type {[start: number, end: number]} */
  #timeRange = [0, 1];
  #plot;

  /**
   * @param {HTMLElement} parent
   * @param {{id: string, title: string, unit: string, tone: Tone}} options
   */
  constructor(parent, { id, title, unit, tone }) {
    const card = createElement(
      "article",
      "card chart-card",
      createElement("header", "chart-header", createElement("h3", "", title), this.#note),
      createElement("p", "", this.#value, createElement("span", "detail", unit)),
      this.#container,
    );
    card.id = `${id}-chart`;
    parent.append(setTone(card, tone));
    this.#container.ariaHidden = "true";

    this.#plot = new uPlot(this.#createOptions(), [[], []], this.#container);
    new ResizeObserver(() => this.#plot.setSize(this.#getSize())).observe(this.#container);
    this.#renderValue();
  }

  /**
   * @param {number[]} times Unix times in seconds.
   * @param {(number | null)[]} rates The rate at each time, or null for a gap.
   * @param {[start: number, end: number]} timeRange
   */
  setData(times, rates, timeRange) {
    const knownRates = rates.filter((rate) => rate !== null);
    this.#summary = knownRates.length ? `Peak ${formatRate(Math.max(...knownRates))}` : "No data";
    this.#timeRange = timeRange;
    this.#plot.setData([times, rates]);
    this.#renderValue();
  }

  /** Repaints the canvas in the current theme's colours. */
  repaint() {
    this.#plot.redraw(false);
  }

  /** Shows the rate under the cursor, or else the latest. */
  #renderValue() {
    const [times, rates] = this.#plot.data;
    const cursorIndex = this.#plot.cursor.idx ?? null;
    const cursorTime = cursorIndex === null ? undefined : times[cursorIndex];
    setChildren(this.#value, formatRate(rates?.[cursorIndex ?? times.length - 1]));
    setChildren(this.#note, cursorTime ? formatTime(cursorTime * 1000) : this.#summary);
  }

  #getSize() {
    return { width: this.#container.clientWidth, height: this.#container.clientHeight };
  }

  /** @returns {uPlot.Options} */
  #createOptions() {
    const style = getComputedStyle(this.#container);
    const axis = { font: AXIS_FONT, stroke: () => style.outlineColor, ticks: { show: false } };
    return {
      ...this.#getSize(),
      padding: [10, 2, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, sync: { key: "traffic" } },
      hooks: { setCursor: [() => this.#renderValue()] },
      scales: {
        x: { time: false, range: () => this.#timeRange },
        y: { range: (_plot, _min, max) => [0, Math.max((max ?? 0) * 1.15, 2)] },
      },
      axes: [
        {
          ...axis,
          size: 26,
          space: 84,
          incrs: TIME_TICK_INTERVALS_S,
          grid: { show: false },
          values: (plot, times) => times.map((time) => formatTimeTick(plot, time)),
        },
        {
          ...axis,
          size: 36,
          space: 26,
          grid: { stroke: () => style.borderTopColor, width: 1 },
          values: (_plot, rates) => rates.map(formatCompact),
        },
      ],
      series: [
        {},
        {
          width: 1.75,
          points: { show: false },
          stroke: () => style.color,
          fill: (plot) => createGradient(plot, style.color),
        },
      ],
    };
  }
}

/**
 * Returns the label of a tick, or nothing if the chart's right edge would clip it.
 * @param {uPlot} plot
 * @param {number} time
 */
function formatTimeTick(plot, time) {
  const halfLabelWidth = 24;
  const distanceToEdge = plot.bbox.width / uPlot.pxRatio - plot.valToPos(time, "x");
  return distanceToEdge < halfLabelWidth ? "" : formatTime(time * 1000);
}

/**
 * @param {uPlot} plot
 * @param {string} color A computed colour, in the form `rgb(r, g, b)`.
 */
function createGradient({ ctx, bbox }, color) {
  const gradient = ctx.createLinearGradient(0, bbox.top, 0, bbox.top + bbox.height);
  gradient.addColorStop(0, color.replace(")", ", 0.24)"));
  gradient.addColorStop(1, color.replace(")", ", 0.02)"));
  return gradient;
}
