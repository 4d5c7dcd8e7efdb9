// The colour theme: the system's, until the user selects the other one.

import { getElement } from "./dom.js";

const THEME_KEY = "theme";

/** @param {() => void} onChange Called after each change of the theme. */
export function initTheme(onChange) {
  const toggle = getElement("#theme-toggle");
  const darkQuery = matchMedia("(prefers-color-scheme: dark)");
  const getSystemTheme = () => (darkQuery.matches ? "dark" : "light");
  const getTheme = () => localStorage.getItem(THEME_KEY) ?? getSystemTheme();
  const applyTheme = () => {
    document.documentElement.dataset.theme = getTheme();
    toggle.ariaPressed = String(getTheme() === "dark");
    onChange();
  };

  toggle.addEventListener("click", () => {
    const theme = getTheme() === "dark" ? "light" : "dark";
    if (theme === getSystemTheme()) localStorage.removeItem(THEME_KEY);
    else localStorage.setItem(THEME_KEY, theme);
    applyTheme();
  });
  darkQuery.addEventListener("change", applyTheme);
  addEventListener("storage", applyTheme);
  applyTheme();
}
