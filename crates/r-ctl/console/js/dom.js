// DOM helpers. Text is only ever inserted as text nodes.

/** @typedef {"neutral" | "accent" | "success" | "warning" | "danger"} Tone */

/** For a card whose data cannot be read. A banner gives the cause. */
export const UNAVAILABLE_PLACEHOLDER = {
  title: "Unavailable",
  message: "The top tables cannot be read from the fleet.",
};

/** Characters that are invisible or that reorder the text around them. */
const HIDDEN_CHARACTER = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}])/u;

/**
 * Returns the first match of `selector` in `parent`, and throws if there is none.
 * @param {string} selector
 * @param {ParentNode} parent
 */
export function getElement(selector, parent = document) {
  const element = parent.querySelector(selector);
  if (!(element instanceof HTMLElement)) throw new Error(`no element matches ${selector}`);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/**
 * Replaces the children of `element` only if they differ, which preserves a text selection and
 * keeps a live region from being announced again.
 * @param {HTMLElement} element
 * @param {(Node | string)[]} children
 */
export function setChildren(element, ...children) {
  const replacement = /** @type {HTMLElement} */ (element.cloneNode());
  replacement.append(...children);
  if (!replacement.isEqualNode(element)) element.replaceChildren(...replacement.childNodes);
}

/**
 * Renders an untrusted name, with each control or format character as a visible escape.
 * @param {string} name
 */
export function createName(name) {
  const parts = name.split(HIDDEN_CHARACTER).map((part, index) => {
    if (index % 2 === 0) return part;
    return createElement("span", "escape", `\\u{${part.codePointAt(0)?.toString(16)}}`);
  });
  return createElement("span", "name", ...parts);
}

/**
 * Renders a message in which backticks delimit code.
 * @param {string} message
 */
export function createMessage(message) {
  const parts = message
    .split(/`([^`]+)`/)
    .map((part, index) => createElement(index % 2 ? "code" : "span", "", createName(part)));
  return createElement("span", "", ...parts);
}

/**
 * @template {HTMLElement} Element
 * @param {Element} element
 * @param {Tone} tone
 */
export function setTone(element, tone) {
  element.dataset.tone = tone;
  return element;
}

/**
 * @param {Tone} tone
 * @param {string} text
 */
export function createBadge(tone, text) {
  return setTone(createElement("span", "badge", text), tone);
}

/**
 * @param {Tone} tone
 * @param {string} title
 * @param {string} message
 */
export function createBanner(tone, title, message) {
  const heading = createElement("strong", "", title);
  return setTone(createElement("p", "banner", heading, createMessage(message)), tone);
}

/**
 * Creates a bar that is filled to `fraction`. It is decorative: the value must also appear as text.
 * @param {Tone} tone
 * @param {number} fraction
 */
export function createMeter(tone, fraction) {
  const meter = setTone(createElement("div", "meter"), tone);
  meter.style.setProperty("--fraction", Math.min(fraction || 0, 1).toFixed(3));
  return meter;
}

/**
 * Shows the list or table of `card`, or else `placeholder`.
 * @param {HTMLElement} card
 * @param {{title: string, message: string} | null} placeholder
 */
export function setPlaceholder(card, placeholder) {
  const element = getElement(".placeholder", card);
  element.hidden = !placeholder;
  getElement("table, ul", card).hidden = Boolean(placeholder);
  if (placeholder) {
    const title = createElement("strong", "", placeholder.title);
    setChildren(element, title, createMessage(placeholder.message));
  }
}
