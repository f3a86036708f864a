import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/", "src/server/page/vendor/"] },
  js.configs.recommended,
  { files: ["**/*.cjs"], languageOptions: { globals: globals.node } },
  {
    languageOptions: { globals: globals.browser },
    rules: {
      // Text must never become markup.
      "no-restricted-syntax": ["error", "AssignmentExpression[left.property.name=/^(inner|outer)HTML$/]"],
    },
  },
];
