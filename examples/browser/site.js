// Where the built page lies, and how to serve it and open it in a browser.
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";
import { context } from "esbuild";
import { chromium, firefox } from "playwright-core";

export const here = fileURLToPath(new URL(".", import.meta.url));
export const downloads = join(here, "../../target/downloads");
export const site = join(here, "../../target/site");

/** Serves the page to this machine alone. Port 0 takes a free one. */
export async function serve(port) {
  const server = await context({});
  const address = await server.serve({ servedir: site, host: "127.0.0.1", port });
  return { url: `http://127.0.0.1:${address.port}/`, close: () => server.dispose() };
}

/** Firefox if $FIREFOX has its path. Otherwise Chromium: the one that $CHROMIUM names, or else that on the PATH. */
function launch() {
  if (process.env.FIREFOX) {
    // It cannot be told one page's theme, so all are dark. Playwright 1.65 and later insist on telling it.
    const firefoxUserPrefs = { "layout.css.prefers-color-scheme.content-override": 0 };
    const executablePath = process.env.FIREFOX;
    return firefox.launch({ channel: "moz-firefox", executablePath, firefoxUserPrefs, downloadsPath: downloads });
  }
  const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
  const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
  if (!executablePath) throw new Error("put chromium on the PATH, or set CHROMIUM to a browser's path");
  return chromium.launch({ executablePath, downloadsPath: downloads });
}

/** The page in a headless browser. */
export async function open() {
  const browser = await launch();
  const server = await serve(0);
  /** Another visitor's page, with none of this one's files. */
  async function visit(options) {
    const page = await browser.newPage({ viewport: { width: 1440, height: 900 }, ...options });
    await page.goto(server.url);
    return page;
  }
  return { page: await visit(), visit, close: () => Promise.all([browser.close(), server.close()]) };
}

/** Types `script` into the editor, in place of what is there. */
export async function type(page, script) {
  await page.getByRole("textbox", { name: "Script" }).focus();
  await page.keyboard.press("ControlOrMeta+a");
  await page.keyboard.press("Backspace");
  await page.keyboard.insertText(script);
}

/** Presses Run and waits. Gives how the run ended, and its output. */
export async function run(page) {
  await page.getByRole("button", { name: "Run", exact: true }).click();
  await page.locator("#status:not([data-state=running])").waitFor({ timeout: 600_000 });
  const state = await page.locator("#status").getAttribute("data-state");
  return { state, output: await page.locator("#output").innerText() };
}
