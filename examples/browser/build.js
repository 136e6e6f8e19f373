// Builds the page into target/site, as static files.
import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";
import { here, site } from "./site.js";

const cargo = (...words) => execFileSync("cargo", words, { cwd: here, stdio: ["ignore", "pipe", "inherit"] });
cargo("build", "--locked", "--profile", "browser", "--example", "browser");
const target = JSON.parse(cargo("metadata", "--no-deps", "--format-version=1")).target_directory;
mkdirSync(site, { recursive: true });
copyFileSync(join(target, "wasm32-wasip1/browser/examples/browser.wasm"), join(site, "nnscript.wasm"));

// The repository's own examples, with the files that they read.
const files = {};
for (const folder of ["", "data/", "leaks/", "penguins/"]) {
  for (const name of readdirSync(join(here, "..", folder)).filter((name) => /\.(rhai|csv)$/.test(name))) {
    files[folder + name] = readFileSync(join(here, "..", folder, name), "utf8");
  }
}
writeFileSync(join(site, "files.json"), JSON.stringify(files));

await build({
  entryPoints: ["index.html", "main.js", "worker.js"].map((name) => join(here, "page", name)),
  loader: { ".html": "copy" },
  outdir: site,
  bundle: true,
  minify: true,
  format: "esm",
});
