// node chromium.js calls INSTALLED CALLS: make the calls in a page, with the package in that folder.
// node chromium.js example URL: use the example's page, and print what it shows.

import { readFile, writeFile } from "node:fs/promises";

import { chromium } from "playwright-core";

const [task, place, calls] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
const page = await browser.newPage();

async function inPage() {
  // No server: this process answers each request with the file of that path.
  await page.route("**/*", async (route) => {
    const path = decodeURIComponent(new URL(route.request().url()).pathname);
    const imports = {
      "ort-optim": `${place}/node_modules/ort-optim/src/trainer.js`,
      "onnxruntime-web": `${place}/node_modules/onnxruntime-web/dist/ort.wasm.min.mjs`,
    };
    const body = `<script type="importmap">${JSON.stringify({ imports })}</script>`;
    if (path === "/") return route.fulfill({ body, contentType: "text/html" });
    const contentType = path.endsWith("js") ? "text/javascript" : undefined;
    return route.fulfill({ path, contentType }).catch(() => route.fulfill({ status: 404 }));
  });
  await page.exposeFunction("write", (path, bytes) => writeFile(path, Uint8Array.from(bytes)));
  await page.goto("http://localhost/");
  return page.evaluate(
    async ([folder, text]) => {
      const { Trainer } = await import("ort-optim");
      const { replay } = await import(`${folder}/replay.js`);
      const results = await replay(JSON.parse(text), {
        open: (path) => Trainer.open(path),
        read: async (path) => (await fetch(path)).arrayBuffer(),
        write: (path, bytes) => window.write(path, [...bytes]),
      });
      return JSON.stringify(results);
    },
    [place, await readFile(calls, "utf8")],
  );
}

async function inExample() {
  const [requests, errors] = [[], []];
  page.context().on("request", (request) => requests.push([request.method(), request.url()]));
  page.on("pageerror", (error) => errors.push(error.message));
  async function shown() {
    await page.waitForSelector("body[data-state=ready]");
    return {
      rated: await page.locator("#rated .title").allTextContents(),
      recommended: await page.locator("#recommended .title").allTextContents(),
      losses: JSON.parse(await page.locator("#curve").getAttribute("data-losses")),
    };
  }
  await page.goto(place);
  const before = await shown();
  for (const [title, stars] of JSON.parse(calls)) {
    await page.fill("#search", title);
    await page
      .locator("#found li")
      .first()
      .getByRole("button")
      .nth(stars - 1)
      .click();
    await shown();
  }
  const after = await shown();
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });
  await page.reload();
  const [reloaded, workers] = [await shown(), page.workers().length];
  const markup = await page.locator(".title *").count();
  return JSON.stringify({ before, after, reloaded, workers, markup, requests, errors });
}

try {
  console.log(await (task === "calls" ? inPage() : inExample()));
} finally {
  await browser.close();
}
