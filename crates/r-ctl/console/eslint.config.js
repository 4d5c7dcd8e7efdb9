import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

const HTML_SINKS = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe"];

export default defineConfig(globalIgnores(["vendor"]), js.configs.recommended, {
  languageOptions: { globals: { ...globals.browser, uPlot: "readonly" } },
  rules: {
    eqeqeq: "error",
    "prefer-const": "error",
    "no-restricted-properties": [
      "error",
      ...HTML_SINKS.map((property) => ({ property, message: "Names are untrusted text." })),
    ],
  },
});
