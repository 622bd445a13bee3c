import { createRequire } from "node:module";

// The ESLint packages are installed in worker/node/node_modules.
const require = createRequire(new URL("worker/node/", import.meta.url));
const [js, ts] = [require("@eslint/js"), require("typescript-eslint")];
const { defineConfig } = require("eslint/config");

const declareGlobals = (names) =>
  Object.fromEntries(names.split(/\s+/).map((name) => [name, false]));
const globals = declareGlobals("Buffer console fetch performance process require Temporal URL");
const browserGlobals =
  declareGlobals(`addEventListener clearTimeout dispatchEvent document Event FormData
  getComputedStyle localStorage location Node scrollTo setTimeout URLSearchParams`);

export default defineConfig(
  { ignores: ["target", "worker/node/dist"] },
  { extends: [js.configs.recommended], languageOptions: { globals } },
  { files: ["supervisor/dashboard/**/*.js"], languageOptions: { globals: browserGlobals } },
  {
    files: ["worker/node/src/*.ts"],
    extends: [ts.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
);
