// The findings of doctor, and the button that runs it again.

import { callApi } from "./api.js";
import {
  createBadge,
  createElement,
  createMessage,
  getElement,
  setChildren,
  setPlaceholder,
} from "./dom.js";
import { formatTime } from "./format.js";

/** @import { Finding, State } from "./types.js" */

const LEVELS = /** @type {const} */ ({
  fault: { rank: 0, tone: "danger", text: "Fault" },
  warning: { rank: 1, tone: "warning", text: "Warning" },
  ok: { rank: 2, tone: "success", text: "OK" },
});

const card = getElement("#doctor");
const button = getElement("#run-doctor");

button.addEventListener("click", () => {
  setRunning(true);
  callApi("doctor", {}).catch(() => setRunning(false));
});

/** @param {State} state */
export function renderDoctor({ doctor, is_doctor_running }) {
  setRunning(is_doctor_running);
  if (!doctor) return;

  setChildren(getElement(".card-note", card), `Checked at ${formatTime(doctor.time_ms)}`);
  setPlaceholder(
    card,
    doctor.error ? { title: "Doctor could not run", message: doctor.error } : null,
  );
  const findings = (doctor.value ?? []).toSorted(
    (left, right) => LEVELS[left.level].rank - LEVELS[right.level].rank,
  );
  setChildren(getElement("ul", card), ...findings.map(createFinding));
}

/** @param {boolean} isRunning */
function setRunning(isRunning) {
  // The `disabled` attribute would remove the focus.
  button.ariaDisabled = String(isRunning);
  setChildren(button, isRunning ? "Checking…" : "Check now");
}

/** @param {Finding} finding */
function createFinding({ level, text, remedy }) {
  const badge = createBadge(LEVELS[level].tone, LEVELS[level].text);
  const item = createElement("li", "", badge, createMessage(text));
  if (remedy) item.append(createElement("p", "remedy", createMessage(remedy)));
  return item;
}
